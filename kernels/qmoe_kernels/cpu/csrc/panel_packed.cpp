// Quantized panels. A few tokens multiply weights as they are decoded. With more, the first few also save
// the decoded weights, a chunk that fits the first-level cache at a time, and the others read those.
#include <array>

#include "decoders.h"
#include "panel.h"

namespace qmoe {
namespace {

// As many as leave the sums and one step's weights in registers.
constexpr int kDecodingTokens = kLanes == 4 ? 2 : 4;
constexpr int kReusingTokens = kLanes == 4 ? 3 : kLanes == 8 ? 6 : 8;
constexpr int kSavedBandBytes = 8 << 10;

// A span's headers as floats. A zero point becomes an offset.
struct Terms {
  float scales[kPanel], offsets[kPanel];
};

// A run of whole spans of one panel.
struct Chunk {
  ScaleType scale;
  Shift shift;
  bool has_offsets;
  int64_t scales_bytes, header_bytes, stream_bytes, span_units;
  Terms* terms;
  char* saved;
  const char* packed;
  int64_t units, input_offset;
};

QMOE_INLINE const SpanHeader& header_of(const char* span) { return *reinterpret_cast<const SpanHeader*>(span); }

template <int Bytes>
QMOE_INLINE void prefetch(const char* from) {
  QMOE_UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(from + kPrefetchBytes + line);
}

template <int B>
QMOE_INLINE void decode_offsets(const Chunk& chunk, const char* shifts, const float* scales, float* out) {
  if (chunk.shift == Shift::OFFSET) return decode_scales<B>(chunk.scale, shifts, chunk.stream_bytes, out);
  QMOE_UNROLL for (int row = 0; row < B * kBand; row += kLanes) {
    const i32v zeros = i32v(load_bytes(shifts + row / kBand * chunk.stream_bytes + row % kBand));
    store(out + row, to_floats(-zeros) * load(scales + row));
  }
}

// Scales one span's sums into the running totals.
template <bool Offsets, int M, int V, class Sums>
QMOE_INLINE void finish_span(const Sums (&sums)[M][V], const float* terms, const char* const (&x)[M], int64_t at,
                             float* totals) {
  terms = opaque(terms), at = opaque(at);
  asm volatile("" : "+r"(totals));  // or the compiler moves the totals to the stack, at twice the loads
  f32v scales[V];
  QMOE_UNROLL for (int v = 0; v < V; ++v) scales[v] = load(terms + v * kLanes);
  QMOE_UNROLL for (int m = 0; m < M; ++m) {
    const f32v scale = splat(header_of(x[m] + at).scale), sum = splat(header_of(x[m] + at).sum);
    QMOE_UNROLL for (int v = 0; v < V; ++v) {
      f32v total = fma(sums[m][v].total() * scale, scales[v], load(totals + m * kPanel + v * kLanes));
      if (Offsets) total = fma(load(terms + kPanel + v * kLanes), sum, total);
      store(totals + m * kPanel + v * kLanes, total);
    }
  }
}

// Adds a chunk times M rows to `out`, B bands at a time.
template <class Code, int M, bool Saves = false>
void tile(const Chunk& chunk, const char* const* rows, PanelRow* out) {
  using Saved = Decoded<typename Code::Steps>;
  constexpr bool kReuses = std::is_same_v<Code, Saved>;
  constexpr int B = M == 1 || kBandVectors == 1 ? 2 : 1, V = B * kBandVectors;
  const int64_t stride = kReuses ? kSavedBandBytes : chunk.stream_bytes;
  const bool has_offsets = Code::kMayShift && chunk.has_offsets;
  Code decoders[B];
  const char* x[M];
  QMOE_UNROLL for (int m = 0; m < M; ++m) x[m] = rows[m];

  for (int64_t band = 0; band < 2; band += B) {
    char* saved = chunk.saved + band * kSavedBandBytes;
    const char* unit = kReuses ? saved : chunk.packed + band * stride;
    float* terms = chunk.terms->scales + band * kBand;
    int64_t at = chunk.input_offset;
    for (int64_t left = chunk.units; left > 0; left -= chunk.span_units) {
      if constexpr (!kReuses) {
        decode_scales<B>(chunk.scale, unit, stride, terms);
        if (has_offsets) decode_offsets<B>(chunk, unit + chunk.scales_bytes, terms, terms + kPanel);
        QMOE_UNROLL for (int b = 0; b < B; ++b) prefetch<64>(unit + b * stride);
        unit += chunk.header_bytes;
      }
      const int64_t header_at = at;
      typename Code::Sums sums[M][V];
      QMOE_UNROLL for (int m = 0; m < M; ++m)
        QMOE_UNROLL for (int v = 0; v < V; ++v) sums[m][v].start(header_of(x[m] + at).start);
      at += sizeof(SpanHeader);

      const int64_t stop = at + std::min(left, chunk.span_units) * 4 * Code::kSteps;
      do {
        at = opaque(at), unit = opaque(unit);
        if constexpr (!kReuses)
          QMOE_UNROLL for (int b = 0; b < B; ++b) prefetch<Code::kBytes>(unit + b * stride);
        QMOE_UNROLL for (int step = 0; step < Code::kSteps; ++step) {
          const int position = Code::position(step);
          typename Code::Weights weights[V];
          QMOE_UNROLL for (int v = 0; v < V; ++v) {
            const int b = v / kBandVectors, vector = v % kBandVectors;
            weights[v] = decoders[b].decode(opaque(unit + b * stride), step, vector);
            if (Saves) write(opaque(saved) + b * kSavedBandBytes + Saved::offset(position, vector), weights[v]);
          }
          QMOE_UNROLL for (int m = 0; m < M; ++m) {
            const auto input = read<typename Code::Input>(x[m] + at + 4 * position) - typename Code::Weights{};
            QMOE_UNROLL for (int v = 0; v < V; ++v) sums[m][v].add(weights[v], input);
          }
        }
        unit += Code::kBytes, at += 4 * Code::kSteps, saved += Saves * Saved::kBytes;
      } while (at != stop);

      if (has_offsets) finish_span<true>(sums, terms, x, header_at, *out + band * kBand);
      else finish_span<false>(sums, terms, x, header_at, *out + band * kBand);
      if (kReuses || Saves) terms += 2 * kPanel;
    }
  }
}

template <class Code, int Most>
constexpr auto kTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{&tile<Code, I + 1>...};
}(std::make_integer_sequence<int, Most>{});

template <class Code>
void multiply(const Format& format, const InputLayout& layout, const char* panel, const char* const* rows,
              int count, PanelRow* out) {
  using Saved = Decoded<typename Code::Steps>;
  constexpr int kSavedUnits = kSavedBandBytes / Saved::kBytes;
  alignas(64) char saved[2 * kSavedBandBytes];
  alignas(64) Terms terms[kSavedUnits];
  const int64_t span_units = format.span / kUnit;
  const int64_t spans = count == 1 ? format.spans() : kSavedUnits / span_units;
  const bool has_offsets = format.shift == Shift::OFFSET || format.shift == Shift::ZERO_POINT;
  Chunk chunk{format.scale, format.shift, has_offsets, kBand * format.scale_bytes, format.header_bytes,
              format.stream_bytes(), span_units, terms, saved, panel, 0, 0};
  for (int64_t left = format.units(); left > 0; left -= spans * span_units) {
    chunk.units = std::min(left, spans * span_units);
    if (count <= kDecodingTokens) {
      kTiles<Code, kDecodingTokens>[count - 1](chunk, rows, out);
    } else {
      tile<Code, kDecodingTokens, true>(chunk, rows, out);
      for_even_runs(kDecodingTokens, count, kReusingTokens, [&](int first, int size) {
        kTiles<Saved, kReusingTokens>[size - 1](chunk, rows + first, out + first);
      });
    }
    chunk.packed += spans * format.span_bytes();
    chunk.input_offset += spans * layout.span_bytes;
  }
}

}  // namespace

void multiply_packed(const Format& format, const InputLayout& layout, const char* panel,
                     const char* const* rows, int count, PanelRow* out) {
  std::memset(out, 0, count * sizeof(PanelRow));
  with_code(format, [&](auto element, auto bits) {
    multiply<Decoder<element, bits>>(format, layout, panel, rows, count, out);
  });
}

}  // namespace qmoe

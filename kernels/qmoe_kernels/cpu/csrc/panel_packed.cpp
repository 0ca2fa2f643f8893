// Quantized panels. A few tokens multiply weights as they are decoded. With more, the first few also save
// the decoded weights, a chunk that stays in cache at a time, and the others read those.
#include <array>

#include "decoders.h"
#include "panel.h"

namespace qmoe {
namespace {

// As many as leave the sums and one step's weights in registers.
constexpr int kDecodingTokens = kLanes == 4 ? 2 : 4;
constexpr int kReusingTokens = kLanes == 4 ? 3 : kLanes == 8 ? 6 : 8;
constexpr int kSavedBandBytes = 32 << 10;

// The floats that a span's headers become: 32 scales, then 32 offsets. A zero point becomes an offset.
constexpr int kTerms = 2 * kPanel;

// A run of whole spans of one panel.
struct Chunk {
  const Format format;
  const int64_t stream_bytes, span_units;
  float* const terms;
  char* const saved;
  const char* packed;
  int64_t input_offset = 0, units = 0;
};

QMOE_INLINE const SpanHeader& header_of(const char* span) {
  return *reinterpret_cast<const SpanHeader*>(span);
}

template <int B, int Bytes>
QMOE_INLINE void prefetch(const char* from, int64_t stride) {
  QMOE_UNROLL (b, B) {
    QMOE_UNROLL (line, (Bytes + 63) / 64) __builtin_prefetch(from + b * stride + kPrefetchBytes + line * 64);
  }
}

template <int B>
QMOE_INLINE void decode_offsets(const Format& format, const char* header, int64_t stride, float* terms) {
  const char* shifts = header + kBand * format.scale_bytes;
  if (format.shift == Shift::OFFSET) return decode_scales<B>(format.scale, shifts, stride, terms + kPanel);
  QMOE_UNROLL (v, B * kBandVectors) {
    const i32v zeros = i32v(load_bytes(shifts + v / kBandVectors * stride + v % kBandVectors * kLanes));
    store(terms + kPanel + v * kLanes, to_floats(-zeros) * load(terms + v * kLanes));
  }
}

// Adds one unit of B bands, `stride` bytes apart, times the inputs at `at` of M rows.
template <bool Saves, class Code, int B, int M, int V>
QMOE_INLINE void add_unit(Code (&decoders)[B], const char* unit, int64_t stride, const char* const (&x)[M],
                          int64_t at, char* saved, typename Code::Sums (&sums)[M][V]) {
  using Weights = typename Code::Weights;
  QMOE_UNROLL (step, Code::kSteps) {
    const int position = Code::position(step);
    Weights weights[V];
    QMOE_UNROLL (v, V) {
      const int b = v / kBandVectors, vector = v % kBandVectors;
      weights[v] = decoders[b].decode(opaque(unit + b * stride), step, vector);
      const int place = b * kSavedBandBytes + Decoded<typename Code::Steps>::offset(position, vector);
      if (Saves) write(opaque(saved) + place, weights[v]);
    }
    QMOE_UNROLL (m, M) {
      const Weights input = read<typename Code::Input>(x[m] + at + 4 * position) - Weights{};
      QMOE_UNROLL (v, V) sums[m][v].add(weights[v], input);
    }
  }
}

// Scales one span's sums into the running totals.
template <bool Offsets, int M, int V, class Sums>
QMOE_INLINE void finish_span(const Sums (&sums)[M][V], const float* terms, const char* const (&x)[M],
                             int64_t at, float* totals) {
  terms = opaque(terms), at = opaque(at);
  asm volatile("" : "+r"(totals));  // or the compiler moves the totals to the stack, at twice the loads
  f32v scales[V];
  QMOE_UNROLL (v, V) scales[v] = load(terms + v * kLanes);
  QMOE_UNROLL (m, M) {
    const f32v scale = splat(header_of(x[m] + at).scale), sum = splat(header_of(x[m] + at).sum);
    QMOE_UNROLL (v, V) {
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
  const bool has_offsets = Code::kMayShift && chunk.format.has_offsets();
  Code decoders[B];
  const char* x[M];
  QMOE_UNROLL (m, M) x[m] = rows[m];

  for (int64_t band = 0; band < 2; band += B) {
    char* saved = chunk.saved + band * kSavedBandBytes;
    const char* unit = kReuses ? saved : chunk.packed + band * stride;
    float* terms = chunk.terms + band * kBand;
    int64_t at = chunk.input_offset;
    for (int64_t left = chunk.units; left > 0; left -= chunk.span_units) {
      if constexpr (!kReuses) {
        decode_scales<B>(chunk.format.scale, unit, stride, terms);
        if (has_offsets) decode_offsets<B>(chunk.format, unit, stride, terms);
        prefetch<B, 64>(unit, stride);
        unit += chunk.format.header_bytes;
      }
      const int64_t header_at = at;
      typename Code::Sums sums[M][V];
      QMOE_UNROLL (m, M) {
        QMOE_UNROLL (v, V) sums[m][v].start(header_of(x[m] + at).start);
      }
      at += sizeof(SpanHeader);

      const int64_t stop = at + std::min(left, chunk.span_units) * 4 * Code::kSteps;
      do {
        at = opaque(at), unit = opaque(unit);
        if constexpr (!kReuses) prefetch<B, Code::kBytes>(unit, stride);
        add_unit<Saves>(decoders, unit, stride, x, at, saved, sums);
        unit += Code::kBytes, at += 4 * Code::kSteps, saved += Saves * Saved::kBytes;
      } while (at != stop);

      if (has_offsets) finish_span<true>(sums, terms, x, header_at, *out + band * kBand);
      else finish_span<false>(sums, terms, x, header_at, *out + band * kBand);
      if (kReuses || Saves) terms += kTerms;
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
  alignas(64) float terms[kSavedUnits * kTerms];
  const int64_t span_units = format.span / kUnit;
  // Few tokens wait on memory, and short chunks keep both bands streaming. One token reads both at once.
  const int64_t chunk_units = count > 2 * kDecodingTokens ? kSavedUnits : kSavedUnits / 4;
  const int64_t spans = count == 1 ? format.spans() : chunk_units / span_units;
  Chunk chunk{format, format.stream_bytes(), span_units, terms, saved, panel};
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

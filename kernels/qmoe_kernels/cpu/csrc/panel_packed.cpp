// Quantized panels. A few tokens multiply weights as they are decoded. With more, the first few also save
// the decoded weights, a chunk that fits the first-level cache at a time, and the others read those.
#include <array>

#include "decoders.h"
#include "panel.h"

namespace qmoe {
namespace {

constexpr int kDecodingTokens = 4;
constexpr int kReusingTokens = kLanes == 16 ? 8 : 6;
constexpr int kChunkBytes = 16 << 10;

// A run of whole spans of one panel.
struct Chunk {
  const Format& format;
  const char* packed;
  char* decoded;
  int64_t input_offset;
  int64_t units;
};

// Scales one span's sums into the running totals.
template <int M, int V, class Sums>
QMOE_INLINE void finish_span(const Format& format, const char* header, int row, const Sums (&sums)[M][V],
                             const char* const (&x)[M], int64_t at, PanelRow* out) {
  f32v scale[V], shift[V];
  load_scales(format.scale, header, row, scale);
  const auto each = [&](auto update) QMOE_LAMBDA {
    unroll<M>([&](auto m) QMOE_LAMBDA {
      const auto& input = *reinterpret_cast<const SpanHeader*>(x[m] + at);
      unroll<V>([&](auto v) QMOE_LAMBDA {
        float* total = out[m] + row + v * kLanes;
        store(total, update(sums[m][v].total(), input, v, load(total)));
      });
    });
  };
  const char* shifts = header + kPanel * format.scale_bytes;
  if (std::is_same_v<Sums, PairSums> && format.shift == Shift::OFFSET) {
    load_scales(format.scale, shifts, row, shift);
    each([&](f32v sum, const SpanHeader& input, int v, f32v total) QMOE_LAMBDA {
      return fma(sum * input.scale, scale[v], fma(shift[v], splat(input.scaled_sum), total));
    });
  } else if (std::is_same_v<Sums, PairSums> && format.shift == Shift::ZERO_POINT) {
    unroll<V>([&](auto v) QMOE_LAMBDA { shift[v] = to_floats(-i32v(load_bytes(shifts + row + v * kLanes))); });
    each([&](f32v sum, const SpanHeader& input, int v, f32v total) QMOE_LAMBDA {
      return fma(fma(shift[v], splat(input.sum), sum) * input.scale, scale[v], total);
    });
  } else {
    each([&](f32v sum, const SpanHeader& input, int v, f32v total) QMOE_LAMBDA {
      return fma(sum * input.scale, scale[v], total);
    });
  }
}

// Adds a chunk times M rows to `out`.
template <class Code, int M, bool Saves = false>
void tile(const Chunk& chunk, const char* const* rows, PanelRow* out) {
  using Saved = Decoded<typename Code::Steps>;
  constexpr int V = M == 1 ? std::min(4, kPanel / kLanes) : 2;
  const Format& format = chunk.format;
  const int64_t span_units = format.span / kUnit, span_bytes = format.span_bytes();
  const char* x[M];
  std::copy_n(rows, M, x);

  for (int row = 0; row < kPanel; row += V * kLanes) {
    const char* header = chunk.packed;
    char* decoded = chunk.decoded;
    int64_t at = chunk.input_offset;
    for (int64_t left = chunk.units; left > 0; left -= span_units, header += span_bytes) {
      const int64_t span_at = at;
      at += sizeof(SpanHeader);
      typename Code::Sums sums[M][V];
      unroll<M>([&](auto m) QMOE_LAMBDA {
        const int32_t start = reinterpret_cast<const SpanHeader*>(x[m] + span_at)->start;
        unroll<V>([&](auto v) QMOE_LAMBDA { sums[m][v] = typename Code::Sums(start); });
      });
      const char* unit = std::is_same_v<Code, Saved> ? decoded : header + format.header_bytes;
      int64_t units = std::min(left, span_units);
      do {
        unroll<Code::kSteps>([&](auto step) QMOE_LAMBDA {
          constexpr int kPosition = Code::position(step);
          typename Code::Weights weights[V];
          unroll<V>([&](auto v) QMOE_LAMBDA {
            weights[v] = Code::template weights<step>(unit, row, v);
            if constexpr (Saves) write(decoded + Saved::offset(kPosition, row + v * kLanes), weights[v]);
          });
          unroll<M>([&](auto m) QMOE_LAMBDA {
            const auto input = read<typename Code::Input>(x[m] + at + 4 * kPosition) - typename Code::Weights{};
            unroll<V>([&](auto v) QMOE_LAMBDA { sums[m][v].add(weights[v], input); });
          });
        });
        unit += Code::kBytes, decoded += Saved::kBytes, at += 4 * Code::kSteps;
      } while (--units);
      finish_span(format, header, row, sums, x, span_at, out);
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
  alignas(64) char decoded[kChunkBytes];
  const int64_t span_units = format.span / kUnit, spans = kChunkBytes / Saved::kBytes / span_units;
  Chunk chunk{format, panel, decoded, 0, 0};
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

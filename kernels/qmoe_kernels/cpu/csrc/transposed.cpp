// A lane of the packed layout is a row of weights, and here the sum runs over those rows.
//
// One token keeps a vector of sums for each column, and adds up its lanes at the end. For more, a strip of
// weights is decoded and transposed once. It becomes float32, or stays as int16 codes whose scales move to
// the inputs: those products are rounded to int16, each within 2^-16 of the largest in its run of rows.
// E4M3 codes become bfloat16 in the same way, where the CPU multiplies that and the scales allow it exactly.
#include "transposed.h"

#include "dequantize.h"

namespace qmoe {
namespace {

constexpr int kSteps = 64, kStripColumns = 64, kStripVectors = kStripColumns / kLanes;
constexpr int kTileTokens = 6, kTileVectors = kLanes == 16 ? 4 : 2;

// One call of `multiply`.
struct Call : Transposed {
  int64_t expert, first;
  int width;

  // Past the matrix's end, where the inputs are zero, the last panel stands in.
  const char* span_at(int64_t row, int64_t column) const {
    if (row >= format.panels() * kPanel) row = format.panels() * kPanel - 1;
    return weights + format.band_offset(expert, row) + column / format.span * format.span_bytes();
  }
};

template <Element E, int Bits>
void multiply_one(const Call& call, const float* x, float* out) {
  using Code = ExactDecoder<E, Bits>;
  constexpr int kVectors = 8, kBands = kVectors / kBandVectors;
  static_assert(kBands * kBand <= FloatRows::kPadding);
  const Format format = call.format;
  const int units = ceil_div(call.width, kUnit), span_units = format.span / kUnit;
  const int64_t run_bytes = ceil_div(units, span_units) * format.span_bytes();
  const int64_t lead = std::min<int64_t>(run_bytes, 1024), leap = kBands / 2 * format.band_bytes - run_bytes;
  f32v sums[Transposed::kMaxColumns], shifts[Transposed::kMaxColumns / kUnit];
  std::fill_n(sums, units * kUnit, f32v{}), std::fill_n(shifts, units, f32v{});
  Code decoders[kBands];

  for (int64_t row = 0; row < format.rows; row += kBands * kBand) {
    const char* bands[kBands];
    f32v inputs[kVectors], scaled[kVectors];
    QMOE_UNROLL (b, kBands) bands[b] = call.span_at(row + b * kBand, call.first);
    QMOE_UNROLL (v, kVectors)
      inputs[v] =
          load(x + row + v * kLanes) * load_row_scales(format, call.row_scale, call.expert, row + v * kLanes);
    int64_t at = 0;
    for (int start = 0; start < units; start += span_units) {
      f32v shift{};
      QMOE_UNROLL (v, kVectors) {
        const SpanTerms terms(format, bands[v / kBandVectors] + at, v % kBandVectors);
        scaled[v] = inputs[v] * (terms.scale * constant_factor(format));
        if (E == Element::UINT) shift += fma(inputs[v], terms.offset, -terms.zero * scaled[v]);
        if (E == Element::E2M1) shift = fma(splat(-kE2M1Zero), scaled[v], shift);
      }
      shifts[start] += shift;
      at += format.header_bytes;
      for (int unit = start; unit < std::min(units, start + span_units); ++unit, at += Code::kBytes) {
        const int64_t ahead = at + lead + (at + lead < run_bytes ? 0 : leap);
        QMOE_UNROLL (b, kBands) {
          QMOE_UNROLL (line, (Code::kBytes + 63) / 64) __builtin_prefetch(bands[b] + ahead + line * 64);
        }
        QMOE_UNROLL (step, Code::Sums::kSteps) {
          f32v* sum = sums + unit * kUnit + Code::position(step);
          f32v low = *sum, high = E == Element::E4M3 ? f32v{} : sum[kUnit / 2];
          QMOE_UNROLL (v, kVectors) {
            const int b = v / kBandVectors;
            const i32v codes = decoders[b].decode(bands[b] + opaque(at), step, v % kBandVectors);
            low = fma(E == Element::E4M3 ? f32v(codes) : to_floats(codes & 0xffff), scaled[v], low);
            if (E != Element::E4M3) high = fma(to_floats(codes >> 16), scaled[v], high);
          }
          *sum = low;
          if (E != Element::E4M3) sum[kUnit / 2] = high;
        }
      }
    }
  }

  for (int k = 0; k < units * kUnit; k += kLanes) {
    u32v square[kLanes];
    const f32v shift = shifts[k / kUnit / span_units * span_units];
    QMOE_UNROLL (i, kLanes) square[i] = u32v(sums[k + i] + shift);
    transpose(square);
    f32v total = load(out + k);
    QMOE_UNROLL (i, kLanes) total += f32v(square[i]);
    store(out + k, total);
  }
}

// Transposed weights. A step is four bytes for each column: one row as float32, or two as int16.
using Strip = i32v[kSteps][kStripVectors];

// One token's four bytes for each step. Its results are `factor * sum + shift`.
struct Operand {
  const void* steps;
  float factor, shift;
};

template <class Sums, int M, int V>
void tile(const i32v* strip, const Operand* x, float* const* out, int column) {
  Sums sums[M][V];
  const char* inputs[M];
  QMOE_UNROLL (m, M) {
    inputs[m] = static_cast<const char*>(x[m].steps);
    QMOE_UNROLL (v, V) sums[m][v].start(0);
  }
  for (int step = 0; step < kSteps; ++step, strip += kStripVectors) {
    QMOE_UNROLL (m, M) {
      const i32v input = read<int32_t>(inputs[m] + 4 * step) + i32v{};
      QMOE_UNROLL (v, V) sums[m][v].add(strip[v], input);
    }
  }
  QMOE_UNROLL (m, M) {
    QMOE_UNROLL (v, V) {
      float* total = out[m] + column + v * kLanes;
      store(total, fma(sums[m][v].total(), splat(x[m].factor), load(total) + x[m].shift));
    }
  }
}

// Adds a strip of `width` columns, from `column` of `out`, times `count` <= kTileTokens operands.
template <class Sums>
void add_strip(const Strip& strip, int width, const Operand* x, int count, float* const* out, int column) {
  const int vectors = round_up(width, kUnit) / kLanes;
  unroll<kTileTokens>([&](auto less) {
    if (count != less + 1) return;
    int v = 0;
    unroll<std::bit_width(unsigned(kTileVectors / kBandVectors | 1))>([&](auto halvings) {
      constexpr int V = kTileVectors >> halvings;
      for (; v + V <= vectors; v += V) tile<Sums, less + 1, V>(strip[0] + v, x, out, column + v * kLanes);
    });
  });
}

void decode_floats(const Call& call, int64_t row, int64_t column, int width, Strip& strip) {
  const Format& format = call.format;
  if (row + kSteps > format.rows || width % kUnit) std::memset(strip, 0, sizeof strip);
  const int height = std::min<int64_t>(kSteps, format.rows - row);
  if (format.element == Element::FLOAT)
    return with_float_type(DType(format.scale), [&]<class T>(T) {
      for (int i = 0; i < height; ++i) {
        const int64_t at = call.expert * format.rows + row + i;
        const T* values = reinterpret_cast<const T*>(call.weights) + at * format.columns + column;
        const float scale = call.row_scale ? call.row_scale[at] : 1;
        for (int k = 0; k < width; k += kLanes)
          strip[i][k / kLanes] = i32v(load(values + k, width - k) * scale);
      }
    });
  for (int i = 0; i < height; i += kLanes)
    dequantize_rows(format, call.weights, call.row_scale, call.expert, row + i, column, width,
                    [&](int lane, int k, f32v values)
                        QMOE_LAMBDA { strip[i + lane][k / kLanes] = i32v(values); });
}

void multiply_as_floats(const Call& call, const float* const* x, int count, float* const* out) {
  Strip strip;
  for (int64_t row = 0; row < call.format.rows; row += kSteps)
    for (int column = 0; column < call.width; column += kStripColumns) {
      const int width = std::min(kStripColumns, call.width - column);
      decode_floats(call, row, call.first + column, width, strip);
      for_even_runs(0, count, kTileTokens, [&](int first, int size) {
        Operand operands[kTileTokens];
        for (int m = 0; m < size; ++m) operands[m] = {x[first + m] + row, 1, 0};
        add_strip<Float32Sums>(strip, width, operands, size, out + first, column);
      });
    }
}

// 2 * kSteps rows of columns in one span. A step pairs a row with the same one of its panel's other band.
template <class Sums>
struct CodeStrip {
  static constexpr bool kIsInteger = std::is_same_v<Sums, Int16Sums>;
  static constexpr int kRows = 2 * kSteps, kVectors = kRows / kLanes;
  static_assert(kRows <= FloatRows::kPadding);
  Strip codes;
  f32v scales[kVectors], offsets[kVectors];

  template <Element E, int Bits>
  void decode(const Call& call, int64_t row, int64_t column, int width) {
    using Code = Decoder<Sums, E, Bits>;
    Code decoders[2];
    const Format& format = call.format;
    // Centred codes keep the inputs' rounding from being multiplied by a large mean.
    const float middle = format.shift == Shift::OFFSET ? 1 << (Bits - 1) : 0;
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const int panel = pair / kBandVectors, vector = pair % kBandVectors;
      const char* units[2];
      i32v zeros[2];
      QMOE_UNROLL (b, 2) {
        const int v = (2 * panel + b) * kBandVectors + vector;
        const char* header = call.span_at(row + v * kLanes, column);
        const SpanTerms terms(format, header, vector);
        const f32v row_scale = load_row_scales(format, call.row_scale, call.expert, row + v * kLanes);
        scales[v] = terms.scale * constant_factor(format) * row_scale;
        offsets[v] = fma(splat(middle), terms.scale, terms.offset) * row_scale;
        zeros[b] = __builtin_convertvector(terms.zero + middle, i32v);
        units[b] = header + format.header_bytes + column % format.span / kUnit * Code::kBytes;
      }
      const i16v zero = i16v(zeros[0] | zeros[1] << 16);
      for (int k = 0; k < width; k += kUnit, units[0] += Code::kBytes, units[1] += Code::kBytes) {
        u32v squares[kBandVectors][kLanes];
        QMOE_UNROLL (b, 2) {
          QMOE_UNROLL (line, (Code::kBytes + 63) / 64)
            __builtin_prefetch(units[b] + 8 * Code::kBytes + line * 64, 0, 2);
        }
        QMOE_UNROLL (step, Int16Sums::kSteps) {
          const u32v a = u32v(decoders[0].decode(units[0], step, vector)),
                     b = u32v(decoders[1].decode(units[1], step, vector));
          const int low = kIsInteger ? Code::position(step) : 2 * step,
                    high = low + (kIsInteger ? kUnit / 2 : 1);
          squares[low / kLanes][low % kLanes] = u32v(i16v((a & 0xffff) | b << 16) - zero);
          squares[high / kLanes][high % kLanes] = u32v(i16v(a >> 16 | (b & 0xffff0000)) - zero);
        }
        QMOE_UNROLL (part, kBandVectors) {
          transpose(squares[part]);
          QMOE_UNROLL (i, kLanes) codes[pair * kLanes + i][k / kLanes + part] = i32v(squares[part][i]);
        }
      }
    }
  }

  // Writes kSteps pairs to `steps`. A scale that is no power of two is the same for all the rows.
  QMOE_INLINE Operand round(const float* x, const Format& format, uint32_t* steps) const
      requires(!kIsInteger) {
    const bool is_folded = format.scale == ScaleType::E8M0;
    const auto rounded = [&](int v) QMOE_LAMBDA {
      const f32v value = is_folded ? load(x + v * kLanes) * scales[v] : load(x + v * kLanes);
      return value == value ? u32v(value) + 0x8000 : 0x7fc00000 + u32v{};
    };
    QMOE_UNROLL (pair, kVectors / 2)
      write(steps + pair * kLanes, rounded(2 * pair) >> 16 | (rounded(2 * pair + 1) & 0xffff0000));
    return {steps, is_folded ? 1 : scales[0][0], 0};
  }

  QMOE_INLINE Operand round(const float* x, const Format& format, uint32_t* steps) const requires kIsInteger {
    const bool has_offsets = format.shift == Shift::OFFSET;
    f32v values[kVectors], shift{};
    i32v peaks = i32v(splat(0x1p-111f));  // Magnitudes order as their bits do, with NaN above all.
#pragma GCC unroll 32
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load(x + v * kLanes) * scales[v];
      if (has_offsets) shift = fma(load(x + v * kLanes), offsets[v], shift);
      peaks = peaks > i32v(abs(values[v])) ? peaks : i32v(abs(values[v]));
    }
    const float peak = std::bit_cast<float>(reduce_max(peaks));
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const auto level = [&](int v) QMOE_LAMBDA {
      return u32v(fma(values[v], splat(32767 / peak), splat(0x1.8p23f)));
    };
    QMOE_UNROLL (pair, kVectors / 2) {
      const int v = pair / kBandVectors * 2 * kBandVectors + pair % kBandVectors;
      write(steps + pair * kLanes, (level(v) & 0xffff) | level(v + kBandVectors) << 16);
    }
    return {steps, peak * (1.f / 32767) + (peak - peak), has_offsets ? reduce_sum(shift) : 0};
  }
};

template <class Sums>
void multiply_as_codes(const Call& call, void (CodeStrip<Sums>::*decode)(const Call&, int64_t, int64_t, int),
                       const float* const* x, int count, float* const* out) {
  const Format& format = call.format;
  CodeStrip<Sums> strip;
  for (int64_t row = 0; row < format.rows; row += strip.kRows)
    for (int column = 0, width; column < call.width; column += width) {
      width = std::min<int64_t>({kStripColumns, call.width - column, format.span - column % format.span});
      (strip.*decode)(call, row, call.first + column, width);
      for_even_runs(0, count, 4 * kTileTokens, [&](int start, int tokens) {
        alignas(64) uint32_t steps[4 * kTileTokens][kSteps];
        Operand operands[4 * kTileTokens];
        for (int m = 0; m < tokens; ++m) operands[m] = strip.round(x[start + m] + row, format, steps[m]);
        for_even_runs(0, tokens, kTileTokens, [&](int first, int size) {
          add_strip<Sums>(strip.codes, width, operands + first, size, out + start + first, column);
        });
      });
    }
}

}  // namespace

void Transposed::multiply(int64_t expert, const float* const* x, int count, int64_t first, int width,
                          float* const* out) const {
  const Call call{*this, expert, first, width};
  if (count == 1 && format.element != Element::FLOAT)
    return with_code(format,
                     [&](auto element, auto bits) { multiply_one<element, bits>(call, x[0], out[0]); });
  // In the shortest spans, rounding the inputs would cost what the narrower products save.
  if (format.element == Element::FLOAT || activations == DType::F32 || format.span == kUnit)
    return multiply_as_floats(call, x, count, out);
  with_code(format, [&](auto element, auto bits) {
    if constexpr (element != Element::E4M3)
      return multiply_as_codes(call, &CodeStrip<Int16Sums>::decode<element, bits>, x, count, out);
#if defined(QMOE_BF16)
    using Pairs = CodeStrip<Bfloat16Sums>;
    const bool is_exact = format.scale == ScaleType::E8M0 || format.block_n % Pairs::kRows == 0;
    if (is_exact && !row_scale && activations == DType::BF16)
      return multiply_as_codes(call, &Pairs::decode<Element::E4M3, 8>, x, count, out);
#endif
    multiply_as_floats(call, x, count, out);
  });
}

}  // namespace qmoe

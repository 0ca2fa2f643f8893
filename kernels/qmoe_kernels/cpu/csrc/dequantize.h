// Quantized weights as floats, for work that the kernels' inner loops do not do.
#pragma once

#include "decoders.h"
#include "shuffles.h"

namespace qmoe {

// What a span's header says of one vector of its rows: a weight is (code - zero) * factor * scale + offset.
struct SpanTerms {
  f32v scale, zero, offset;

  SpanTerms() = default;
  QMOE_INLINE SpanTerms(const Format& format, const char* header, int vector) {
    f32v scales[kBandVectors], offsets[kBandVectors];
    const char* shifts = header + kBand * format.scale_bytes;
    decode_scales(format.scale, header, 0, scales);
    if (format.shift == Shift::OFFSET) decode_scales(format.scale, shifts, 0, offsets);
    scale = scales[vector], offset = format.shift == Shift::OFFSET ? offsets[vector] : splat(-0.f);
    zero = format.shift == Shift::ZERO_POINT ? to_floats(i32v(load_bytes(shifts + vector * kLanes)))
                                             : splat(constant_zero(format, Product::FLOAT32));
  }
};

// The decoder whose codes are exact as float32, one to a lane for E4M3 and two for the others.
template <Element E, int Bits>
using ExactDecoder = Decoder<std::conditional_t<E == Element::E4M3, Float32Sums, Int16Sums>, E, Bits>;

// out[k] = column `first + k` of the kLanes rows that start at `row`, without their row scales, for k <
// count. The columns start a unit, and the last unit is given whole.
void dequantize_columns(const Format& format, const char* weights, int64_t matrix, int64_t row, int64_t first,
                        int count, f32v* out);

// The row scales of the kLanes rows that start at `row`. Those past the matrix's end may be anything finite.
QMOE_INLINE f32v load_row_scales(const Format& format, const float* row_scale, int64_t matrix, int64_t row) {
  if (!row_scale || row >= format.rows) return splat(1);
  return load(row_scale + matrix * format.rows + row, format.rows - row);
}

// Calls `use(i, k, v)`, where v holds the weights of row `row + i` from column `first + k` on, for each i
// below kLanes and each k below `count` that starts a vector. The columns start a unit, and are at most
// kMaxSpan.
template <class Use>
QMOE_INLINE void dequantize_rows(const Format& format, const char* weights, const float* row_scale,
                                 int64_t matrix, int64_t row, int64_t first, int count, Use&& use) {
  f32v columns[kMaxSpan];
  dequantize_columns(format, weights, matrix, row, first, count, columns);
  const f32v scales = load_row_scales(format, row_scale, matrix, row);
  for (int k = 0; k < count; k += kLanes) {
    u32v square[kLanes];
    QMOE_UNROLL (i, kLanes) square[i] = u32v(columns[k + i] * scales);
    transpose(square);
    QMOE_UNROLL (i, kLanes) use(i, k, f32v(square[i]));
  }
}

}  // namespace qmoe

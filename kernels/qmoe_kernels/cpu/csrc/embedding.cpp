// `embedding`: the kernels' own decoders give a band of rows, and this keeps one.
#include "decoders.h"
#include "projection.h"

namespace qmoe {
namespace {

// One span of `row` of a band, in the order of operations of `QuantizedTensor.dequantize`.
template <Element E, int Bits>
void dequantize_span(const Format& format, const char* header, int row, int count, float* out) {
  using Code = Decoder<std::conditional_t<E == Element::E4M3, Float32Sums, Int16Sums>, E, Bits>;
  Code decoder;
  const char* unit = header + format.header_bytes;
  for (int k = 0; k < count; k += kUnit, unit += Code::kBytes)
    QMOE_UNROLL (step, Code::Sums::kSteps) {
      int32_t values[kBand];
      QMOE_UNROLL (v, kBandVectors) write(values + v * kLanes, decoder.decode(unit, step, v));
      float* at = out + k + Code::position(step);
      if constexpr (E == Element::E4M3) *at = std::bit_cast<float>(values[row]);
      else at[0] = values[row] & 0xffff, at[kUnit / 2] = values[row] >> 16;
    }

  f32v scales[kBandVectors], offsets[kBandVectors];
  const char* shifts = header + kBand * format.scale_bytes;
  decode_scales(format.scale, header, 0, scales);
  if (format.shift == Shift::OFFSET) decode_scales(format.scale, shifts, 0, offsets);
  const float offset = format.shift == Shift::OFFSET ? offsets[row / kLanes][row % kLanes] : -0.f;
  float zero = constant_zero(format, Product::FLOAT32);
  if (format.shift == Shift::ZERO_POINT) zero = uint8_t(shifts[row]);
  for (int k = 0; k < count; k += kLanes)
    store(out + k,
          (load(out + k) - zero) * constant_factor(format) * scales[row / kLanes][row % kLanes] + offset);
}

void dequantize_row(const Format& format, const char* weights, int64_t id, float row_scale, DType dtype,
                    char* out) {
  for (int64_t span = 0; span < format.spans(); ++span) {
    const int64_t first = span * format.span, count = std::min(format.span, format.columns - first);
    alignas(64) float values[kMaxSpan];
    if (format.element == Element::FLOAT) {
      with_float_type(DType(format.scale), [&]<class T>(T) {
        const T* row = reinterpret_cast<const T*>(weights) + id * format.columns + first;
        for (int k = 0; k < count; k += kLanes) store(values + k, load(row + k, count - k));
      });
    } else {
      const char* header = weights + format.band_offset(0, id) + span * format.span_bytes();
      with_code(format, [&](auto element, auto bits) {
        dequantize_span<element, bits>(format, header, id % kBand, count, values);
      });
    }
    for (int k = 0; k < count; k += kLanes) store(values + k, load(values + k) * row_scale);
    store_as(dtype, out, first, values, count);
  }
}

}  // namespace

QMOE_EXPORT int qmoe_embedding(const Format* format, const char* weights, const float* row_scale,
                               const void* ids, DType ids_dtype, int64_t tokens, char* out, DType dtype) {
  return guarded([&] {
    const Indices rows{ids, ids_dtype};
    for (int64_t token = 0; token < tokens; ++token)
      if (rows[token] < 0 || rows[token] >= format->rows)
        throw std::out_of_range("token id " + std::to_string(rows[token]) + " is out of range for " +
                                std::to_string(format->rows) + " rows");
#pragma omp parallel for if (tokens > 8)
    for (int64_t token = 0; token < tokens; ++token)
      dequantize_row(*format, weights, rows[token], row_scale ? row_scale[rows[token]] : 1.f, dtype,
                     out + token * format->columns * float_bytes(dtype));
  });
}

}  // namespace qmoe

#include "dequantize.h"

#include "decoders.h"

namespace qmoe {
namespace {

// In the order of operations of `QuantizedTensor.dequantize`.
template <Element E, int Bits>
void dequantize_units(const Format& format, const char* header, const char* unit, int vector, int count,
                      f32v* out) {
  f32v scales[kBandVectors], offsets[kBandVectors];
  const char* shifts = header + kBand * format.scale_bytes;
  decode_scales(format.scale, header, 0, scales);
  if (format.shift == Shift::OFFSET) decode_scales(format.scale, shifts, 0, offsets);
  const f32v scale = scales[vector], offset = format.shift == Shift::OFFSET ? offsets[vector] : splat(-0.f);
  const f32v zero = format.shift == Shift::ZERO_POINT ? to_floats(i32v(load_bytes(shifts + vector * kLanes)))
                                                      : splat(constant_zero(format, Product::FLOAT32));
  const float factor = constant_factor(format);
  const auto real = [&](f32v code) QMOE_LAMBDA { return (code - zero) * factor * scale + offset; };

  using Code = Decoder<std::conditional_t<E == Element::E4M3, Float32Sums, Int16Sums>, E, Bits>;
  Code decoder;
  for (int k = 0; k < count; k += kUnit, unit += Code::kBytes)
    QMOE_UNROLL (step, Code::Sums::kSteps) {
      if (E == Element::E4M3 && vector) decoder.decode(unit, step, 0);  // which fills the decoder's buffer
      const i32v codes = decoder.decode(unit, step, vector);
      f32v* at = out + k + Code::position(step);
      if constexpr (E == Element::E4M3) *at = real(f32v(codes));
      else at[0] = real(to_floats(codes & 0xffff)), at[kUnit / 2] = real(to_floats(codes >> 16));
    }
}

}  // namespace

void dequantize_columns(const Format& format, const char* weights, int64_t matrix, int64_t row, int64_t first,
                        int count, f32v* out) {
  const char* header = weights + format.band_offset(matrix, row) + first / format.span * format.span_bytes();
  const char* unit = header + format.header_bytes + first % format.span / kUnit * format.unit_bytes();
  with_code(format, [&](auto element, auto bits) {
    dequantize_units<element, bits>(format, header, unit, row % kBand / kLanes, count, out);
  });
}

}  // namespace qmoe

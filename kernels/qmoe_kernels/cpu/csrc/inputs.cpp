#include "inputs.h"

#include "decoders.h"

namespace qmoe {
namespace {

bool is_integer(const Format& format) {
  return format.element == Element::UINT || format.element == Element::E2M1;
}

// Rounds one span to int16. `values` becomes what is left, scaled for the next plane.
void round_span(const Format& format, float* values, int count, float factor, float scale, char* out) {
  alignas(64) uint32_t levels[kMaxSpan];
  i32v sums{};
  for (int k = 0; k < count; k += kLanes) {
    const f32v wanted = load(values + k) * factor;
    const f32v rounded = round(max(min(wanted, splat(32767)), splat(-32767)));  // NaN becomes a number.
    const i32v level = __builtin_convertvector(rounded, i32v);
    store(values + k, wanted - rounded);
    write(levels + k, level);
    sums += level;
  }
  const int32_t sum = reduce_sum(sums);
  write(out, SpanHeader{scale, -constant_zero(format) * sum, float(sum) * scale});
  using Half = Vector<uint32_t, kUnit / 2>;
  for (int k = 0; k < count; k += kUnit) {
    const Half pairs = (read<Half>(levels + k) & 0xffff) | read<Half>(levels + k + kUnit / 2) << 16;
    write(out + sizeof(SpanHeader) + 2 * k, pairs);
  }
}

}  // namespace

InputLayout::InputLayout(const Format& format, DType activations) : format_(format) {
  planes = is_integer(format) && activations == DType::F32 ? 2 : 1;
  span_bytes = format.span * (is_integer(format) ? 2 : 4);
  if (format.element != Element::FLOAT) span_bytes += sizeof(SpanHeader);
  // An odd number of cache lines spreads the rows of a tile over the cache's sets.
  plane_bytes = (ceil_div(format.spans() * span_bytes, 64) | 1) * 64;
}

void InputLayout::prepare(const void* values, DType dtype, int64_t first, int64_t count, char* row) const {
  char* out = row + first / format_.span * span_bytes;
  for (int64_t done = 0; done < count; done += format_.span, out += span_bytes) {
    const int real = std::min(format_.span, count - done), padded = round_up(real, kUnit);
    alignas(64) float span[kMaxSpan];
    i32v peaks{};  // Magnitudes order as their bits do, with NaN above all.
    with_float_type(dtype, [&]<class T>(T) {
      for (int k = 0; k < padded; k += kLanes) {
        const f32v v = k < real ? load(static_cast<const T*>(values) + done + k, real - k) : f32v{};
        store(span + k, v);
        peaks = peaks > i32v(abs(v)) ? peaks : i32v(abs(v));
      }
    });
    if (format_.element == Element::FLOAT) {
      std::memcpy(out, span, padded * sizeof(float));
    } else if (format_.element == Element::E4M3) {
      write(out, SpanHeader{constant_factor(format_), 0, 0});
      std::memcpy(out + sizeof(SpanHeader), span, padded * sizeof(float));
    } else {
      // The peak lands in [2^14, 2^15).
      const int exponent = std::max(reduce_max(peaks) >> 23, 16);
      const float factor = std::bit_cast<float>((127 + 141 - exponent) << 23);
      float scale = exponent == 255 ? __builtin_nanf("") : std::bit_cast<float>((exponent - 14) << 23);
      scale *= constant_factor(format_);
      round_span(format_, span, padded, factor, scale, out);
      if (planes == 2) round_span(format_, span, padded, 0x1p15f, scale * 0x1p-15f, out + plane_bytes);
    }
  }
}

}  // namespace qmoe

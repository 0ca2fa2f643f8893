#include "projection.h"

#include "simd.h"

namespace qmoe {

void add_blocks(std::vector<Block>& blocks, int64_t expert, int64_t start, int64_t stop) {
  for_even_runs(start, stop, kMaxTokens,
                [&](int64_t first, int count) { blocks.push_back({expert, first, count}); });
}

bool is_expert(int64_t id, int64_t experts) {
  if (id < -1 || id > experts)
    throw std::out_of_range("expert id " + std::to_string(id) + " is out of range for " +
                            std::to_string(experts) + " experts");
  return id >= 0 && id < experts;
}

void Projection::prefetch(int64_t expert, int64_t panel) const {
  if (format.element == Element::FLOAT) return;
  const char* band = weights_ + format.band_offset(expert, panel * kPanel);
  for (int at = 0; at < kPrefetchBytes; at += 64) {
    __builtin_prefetch(band + at);
    __builtin_prefetch(band + format.stream_bytes() + at);
  }
}

void Projection::multiply(int64_t expert, int64_t panel, const char* const* rows, int count,
                          const float* factors, float* out, int64_t stride) const {
  const int64_t first = expert * format.rows + panel * kPanel;
  const int height = std::min<int64_t>(kPanel, format.rows - panel * kPanel);
  alignas(64) PanelRow sums[2 * kMaxTokens];
  if (format.element == Element::FLOAT) {
    multiply_floats(format, weights_ + first * format.columns * format.scale_bytes, height, rows, count,
                    sums);
  } else {
    const char* planes[2 * kMaxTokens];
    if (inputs.planes == 2)
      for (int m = 0; m < count; ++m) planes[m] = rows[m], planes[count + m] = rows[m] + inputs.plane_bytes;
    const char* packed = weights_ + format.band_offset(expert, panel * kPanel);
    multiply_packed(format, inputs, packed, inputs.planes == 2 ? planes : rows, count * inputs.planes, sums);
  }

  for (int n = 0; n < kPanel; n += kLanes) {
    const f32v scale = row_scale_ && n < height ? load(row_scale_ + first + n, height - n) : splat(1);
    f32v bias{};
    if (bias_ && n < height)
      with_float_type(bias_dtype_, [&]<class T>(T) {
        bias = load(reinterpret_cast<const T*>(bias_) + first + n, height - n);
      });
    for (int m = 0; m < count; ++m) {
      f32v sum = load(sums[m] + n);
      if (inputs.planes == 2) sum += load(sums[count + m] + n);
      store(out + m * stride + n, fma(sum, factors ? scale * factors[m] : scale, bias));
    }
  }
}

void store_as(DType dtype, void* out, int64_t index, const float* values, int64_t count) {
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; i += kLanes)
      store(static_cast<T*>(out) + index + i, load(values + i, count - i), count - i);
  });
}

}  // namespace qmoe

#include "projection.h"

#include "dequantize.h"

namespace qmoe {

void add_blocks(std::vector<Block>& blocks, int64_t expert, int64_t start, int64_t stop) {
  for_even_runs(start, stop, kMaxTokens, [&](int64_t first, int count) {
    blocks.push_back({expert, first, count});
  });
}

bool is_expert(int64_t id, int64_t experts) {
  if (id < -1 || id > experts)
    throw std::out_of_range("expert id " + std::to_string(id) + " is out of range for " +
                            std::to_string(experts) + " experts");
  return id >= 0 && id < experts;
}

const char* Projection::matrix(int64_t expert) const {
  if (matrices_) return matrices_[expert];
  if (format.element != Element::FLOAT) return weights_ + format.band_offset(expert, 0);
  return weights_ + expert * format.rows * format.columns * format.scale_bytes;
}

void Projection::sum(Place place, Place next, const char* const* rows, int count, PanelRow* out) const {
  const Projection& ahead = next.of ? *next.of : *this;
  const int64_t first = place.panel * kPanel, next_row = next.panel * kPanel;
  for (int n : {0, kBand, kPanel - 1}) {
    if (ahead.row_scale_)
      __builtin_prefetch(ahead.row_scale_ + next.expert * ahead.format.rows + next_row + n);
    if (ahead.bias_)
      __builtin_prefetch(ahead.bias_ +
                         (next.expert * ahead.bias_rows_ + next_row + n) * float_bytes(ahead.bias_dtype_));
  }
  if (format.element == Element::FLOAT) {
    const char* values = matrix(place.expert) + first * format.columns * format.scale_bytes;
    return multiply_floats(format, values, std::min<int64_t>(kPanel, format.rows - first), rows, count, out);
  }
  const Panel panel{format, matrix(place.expert) + format.band_offset(0, first),
                    ahead.matrix(next.expert) + ahead.format.band_offset(0, next_row)};
  std::memset(out, 0, count * inputs.planes * sizeof(PanelRow));
#if defined(QMOE_INT8)
  if (inputs.product == Product::INT8) return multiply_int8(panel, inputs, rows, count, out);
#endif
  if (inputs.product != Product::INT16) return multiply_fp8(panel, inputs, rows, count, out);
  if (inputs.planes == 1) return multiply_int16(panel, inputs, rows, count, out);

  const char* planes[2 * kMaxTokens] = {};
  for (int m = 0; m < count; ++m) planes[m] = rows[m], planes[count + m] = rows[m] + inputs.plane_bytes;
  multiply_int16(panel, inputs, planes, 2 * count, out);
  for (int m = 0; m < count; ++m)
    for (int n = 0; n < kPanel; n += kLanes) store(out[m] + n, load(out[m] + n) + load(out[count + m] + n));
}

float Projection::multiply_float_row(int64_t n, const char* row) const {
  PanelRow sums;
  multiply_floats(format, weights_ + n * format.columns * format.scale_bytes, 1, &row, 1, &sums);
  return sums[0] * (row_scale_ ? row_scale_[n] : 1);
}

// Multiplies the groups that were not rounded, in float32.
void Projection::add_unrounded(Place place, const char* const* rows, int count, PanelRow* out) const {
  constexpr int kVectors = kPanel / kLanes;
  for (int64_t first = 0; first < inputs.groups; first += 8) {
    uint64_t marks = 0;
    for (int m = 0; m < count; ++m) marks |= inputs.marked(rows[m], first, Precision::UNROUNDED);
    for (; marks; marks &= marks - 1) {
      const int bit = std::countr_zero(marks), half = inputs.group / 2;
      const int64_t group = first + bit / 8, column = group * inputs.group;
      const int width = std::min(inputs.group, format.columns - column);
      f32v weights[kVectors][kMaxSpan];
      for (int v = 0; v < kVectors; ++v)
        dequantize_columns(format, matrix(place.expert), 0, place.panel * kPanel + v * kLanes, column, width,
                           weights[v]);
      for (int m = 0; m < count; ++m) {
        if (!(inputs.marked(rows[m], first, Precision::UNROUNDED) >> bit & 1)) continue;
        const char* from = rows[m] + group * inputs.group_bytes + sizeof(GroupHeader);
        float values[kMaxSpan + kLanes];
        with_float_type(inputs.unrounded_type(), [&]<class T>(T) {
          for (int part = 0; part < 2; ++part, from += inputs.plane_bytes)
            for (int k = 0; k < half; k += kLanes)
              store(values + part * half + k, load(reinterpret_cast<const T*>(from) + k, half - k));
        });
        f32v sums[kVectors] = {};
        for (int k = 0; k < width; ++k) {
          QMOE_UNROLL (v, kVectors) sums[v] = fma(weights[v][k], splat(values[k]), sums[v]);
        }
        QMOE_UNROLL (v, kVectors) store(out[m] + v * kLanes, load(out[m] + v * kLanes) + sums[v]);
      }
    }
  }
}

void Projection::load_terms(Place place, float* scales, float* biases) const {
  const int64_t first = place.panel * kPanel, height = format.rows - first;
  for (int n = 0; n < kPanel && n < height; n += kLanes) {
    if (row_scale_) store(scales + n, load(row_scale_ + place.expert * format.rows + first + n, height - n));
    with_float_type(bias_dtype_, [&]<class T>(T) {
      if (bias_)
        store(biases + n,
              load(reinterpret_cast<const T*>(bias_) + place.expert * bias_rows_ + first + n, height - n));
    });
  }
}

}  // namespace qmoe

// Products that sum over a weight's rows: `x @ w`, which is also the gradient of `x @ w.T`.
#pragma once

#include "panel.h"

namespace qmoe {

// Rows of float32 on cache lines, with zeros after their `width` values as far as `Transposed` reads.
class FloatRows {
 public:
  FloatRows(int64_t rows, int64_t width)
      : width_(width), stride_(round_up(width, kPadding) + kUnit), data_(rows * stride_) {}

  float* operator[](int64_t row) const { return data_.get() + row * stride_; }
  void pad(int64_t row) const { std::fill((*this)[row] + width_, (*this)[row + 1], 0.f); }

  // From the same row of a contiguous tensor.
  void fill(int64_t row, const void* tensor, DType dtype) const {
    with_float_type(dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < width_; k += kLanes)
        store((*this)[row] + k, load(static_cast<const T*>(tensor) + row * width_ + k, width_ - k));
    });
    pad(row);
  }

  static constexpr int kPadding = 128;

 private:
  const int64_t width_, stride_;
  const Buffer<float> data_;
};

struct Transposed {
  static constexpr int kMaxColumns = 1024;

  const Format& format;
  const char* weights;
  const float* row_scale;
  DType activations;  // Those of 16 bits may be rounded to int16.

  // The most spans to take at once, so that the results for `tokens` stay in the second-level cache.
  int64_t most_spans(int64_t tokens) const {
    return std::clamp<int64_t>((64 << 10) / tokens, 2 * kMaxSpan, kMaxColumns) / format.span;
  }

  // out[m][k] += x[m] . column `first + k` of the expert, for m < count <= kMaxTokens and k < width <=
  // kMaxColumns. `x` are rows of `FloatRows`. The columns start a span, and a last unit is written whole.
  void multiply(int64_t expert, const float* const* x, int count, int64_t first, int width,
                float* const* out) const;
};

}  // namespace qmoe

// A matrix of any float type, for kernels that work on float32 copies of a few values at a time.
#pragma once

#include "simd.h"

namespace qmoe {

// `_Matrix` in host_arguments.py. A row's values are adjacent.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns, stride;

  // Fills the rest of the last vector with zeros.
  QMOE_INLINE void read(int64_t row, int64_t column, int64_t count, float* to) const {
    with_float_type(dtype, [&]<class T>(T) QMOE_LAMBDA {
      const T* from = static_cast<const T*>(data) + row * stride + column;
      for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i));
    });
  }

  float at(int64_t row, int64_t column) const {
    float values[kLanes];
    read(row, column, 1, values);
    return values[0];
  }

  void write(int64_t row, int64_t column, int64_t count, const float* from) const {
    store_as(dtype, data, row * stride + column, from, count);
  }
};

QMOE_INLINE f32v sigmoid(f32v x) { return 1.f / (1.f + exp(-x)); }

}  // namespace qmoe

// RMS normalization and rotary position embedding, each in float32 with one rounding.
#include <cmath>

#include "simd.h"

namespace qmoe {
namespace {

// Below this many elements, waking other threads costs more than it saves.
constexpr int64_t kParallelElements = 1 << 15;

template <class T>
void normalize(const T* x, T* residual, const T* weight, T* out, int64_t size, float epsilon, float offset) {
  f32v squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    if (residual) store(residual + i, load(x + i, size - i) + load(residual + i, size - i), size - i);
    const f32v value = load((residual ? residual : x) + i, size - i);
    squares = fma(value, value, squares);
  }
  const float factor = 1 / std::sqrt(reduce_sum(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const f32v value = load((residual ? residual : x) + i, size - i) * factor;
    store(out + i, weight ? value * (load(weight + i, size - i) + offset) : value, size - i);
  }
}

// Rotates the pairs (i, i + half).
template <class T>
void rotate_halves(T* head, const T* angles, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const f32v cos = load(angles + i, half - i), sin = load(angles + half + i, half - i);
    const f32v a = load(head + i, half - i), b = load(head + half + i, half - i);
    store(head + i, a * cos - b * sin, half - i);
    store(head + half + i, b * cos + a * sin, half - i);
  }
}

// Rotates the pairs (2i, 2i + 1).
template <class T>
void rotate_neighbours(T* head, const T* angles, int64_t half) {
  for (int64_t i = 0; i < 2 * half; i += kLanes) {
    const int64_t left = 2 * half - i;
    const f32v cos = load(angles + i / 2, left / 2), sin = load(angles + half + i / 2, left / 2);
    const f32v x = load(head + i, left);
    f32v straight, across, partner;
    unroll<kLanes>([&](int lane) {
      straight[lane] = cos[lane / 2];
      across[lane] = lane % 2 ? sin[lane / 2] : -sin[lane / 2];
      partner[lane] = x[lane ^ 1];
    });
    store(head + i, x * straight + partner * across, left);
  }
}

int normalize_rows(DType dtype, const void* x, void* residual, const void* weight, void* out, int64_t rows,
                   int64_t size, float epsilon, float offset) {
  with_float_type(dtype, [&]<class T>(T) {
#pragma omp parallel for if (rows * size >= kParallelElements)
    for (int64_t at = 0; at < rows * size; at += size)
      normalize(static_cast<const T*>(x) + at, residual ? static_cast<T*>(residual) + at : nullptr,
                static_cast<const T*>(weight), static_cast<T*>(out) + at, size, epsilon, offset);
  });
  return 0;
}

}  // namespace

// x, residual and out are [rows, size]. With a residual, x is first added to it, and that sum is normalized.
QMOE_EXPORT int qmoe_rms_norm(DType dtype, const void* x, void* residual, const void* weight, void* out,
                              int64_t rows, int64_t size, float epsilon) {
  return normalize_rows(dtype, x, residual, weight, out, rows, size, epsilon, 0);
}

// The same, but it multiplies by 1 + weight.
QMOE_EXPORT int qmoe_centered_rms_norm(DType dtype, const void* x, void* residual, const void* weight,
                                       void* out, int64_t rows, int64_t size, float epsilon) {
  return normalize_rows(dtype, x, residual, weight, out, rows, size, epsilon, 1);
}

// Rotates the first `rotary_size` elements of each head of x [tokens, heads, ...] in place.
// A row of the table is the cosines of a position's angles, then their sines.
QMOE_EXPORT int qmoe_rotate(DType dtype, void* x, int64_t tokens, int64_t token_stride, int64_t heads,
                            int64_t head_stride, const int64_t* positions, const void* table,
                            int64_t table_rows, int64_t rotary_size, int64_t interleaved) {
  return guarded([&] {
    for (int64_t token = 0; token < tokens; ++token)
      if (positions[token] < 0 || positions[token] >= table_rows)
        throw std::out_of_range("position " + std::to_string(positions[token]) +
                                " is outside the rotary table");
    with_float_type(dtype, [&]<class T>(T) {
#pragma omp parallel for if (tokens * heads * rotary_size >= kParallelElements)
      for (int64_t token = 0; token < tokens; ++token)
        for (int64_t head = 0; head < heads; ++head) {
          T* values = static_cast<T*>(x) + token * token_stride + head * head_stride;
          const T* angles = static_cast<const T*>(table) + positions[token] * rotary_size;
          if (interleaved) rotate_neighbours(values, angles, rotary_size / 2);
          else rotate_halves(values, angles, rotary_size / 2);
        }
    });
  });
}

}  // namespace qmoe

// The small torch ops between a model's kernels, so that a recorded pass need not return to Python for them.
#include <cmath>

#include "simd.h"

namespace qmoe {
namespace {

// `Operation` and `_Step` in small_ops.py.
enum class Operation : int64_t { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, RECIPROCAL_ROOT };

// The stride of its last axis is 1, or 0 for an input that is broadcast.
struct Operand {
  void* data;
  DType dtype;
  int64_t strides[4];

  int64_t row(int64_t i, int64_t j, int64_t k) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  // Fills the rest of the last vector too.
  void read(int64_t row, int64_t first, int64_t count, float* to) const {
    with_float_type(dtype, [&]<class T>(T) {
      const T* from = static_cast<const T*>(data) + row;
      if (strides[3])
        for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + first + i, count - i));
      else std::fill_n(to, round_up(count, kLanes), to_float(*from));
    });
  }
};

struct Step {
  Operation operation;
  int64_t shape[4];
  Operand out, a, b;
};

constexpr int64_t kRun = 256;

void apply(Operation operation, float* a, const float* b, int64_t count) {
  const auto each = [=](auto function) {
    for (int64_t i = 0; i < count; i += kLanes) store(a + i, function(load(a + i), load(b + i)));
  };
  if (operation == Operation::ADD) each([](f32v x, f32v y) { return x + y; });
  if (operation == Operation::SUBTRACT) each([](f32v x, f32v y) { return x - y; });
  if (operation == Operation::MULTIPLY) each([](f32v x, f32v y) { return x * y; });
  if (operation == Operation::DIVIDE) each([](f32v x, f32v y) { return x / y; });
  if (operation == Operation::RECIPROCAL_ROOT)
    for (int64_t i = 0; i < count; ++i) a[i] = 1 / std::sqrt(a[i]);
}

}  // namespace

// In float32, with one rounding, as torch does it.
QMOE_EXPORT int qmoe_arithmetic(const void* address) {
  const auto& [operation, shape, out, a, b] = *static_cast<const Step*>(address);
  alignas(64) float left[kRun], right[kRun];
  for (int64_t i = 0; i < shape[0]; ++i)
    for (int64_t j = 0; j < shape[1]; ++j)
      for (int64_t k = 0; k < shape[2]; ++k)
        for (int64_t first = 0; first < shape[3]; first += kRun) {
          const int64_t count = std::min(kRun, shape[3] - first);
          a.read(a.row(i, j, k), first, count, left);
          if (b.data) b.read(b.row(i, j, k), first, count, right);
          apply(operation, left, right, count);
          store_as(out.dtype, out.data, out.row(i, j, k) + first, left, count);
        }
  return 0;
}

// x [rows, size] -> out [rows]
QMOE_EXPORT int qmoe_row_means(const float* x, int64_t rows, int64_t size, float* out) {
  for (int64_t row = 0; row < rows; ++row, x += size) {
    f32v total{};
    for (int64_t i = 0; i < size; i += kLanes) total += load(x + i, size - i);
    out[row] = reduce_sum(total) / size;
  }
  return 0;
}

}  // namespace qmoe

// RMS normalization of groups of a row, with a gate before or after it.
#include <omp.h>

#include <cmath>

#include "matrix.h"

namespace qmoe {

// x, gate and out are [rows, groups * size]. weight has `size` values that the groups share, or a whole row.
QMOE_EXPORT int qmoe_gated_rms_norm(const Matrix* x, const Matrix* gate, const Matrix* weight,
                                    const Matrix* out, int64_t size, int64_t gate_first, int64_t silu,
                                    float epsilon) {
  return guarded([&] {
    const int64_t groups = x->columns / size, padded = round_up(size, kLanes);
    const Buffer<float> scratch(omp_get_max_threads() * 3 * padded);
#pragma omp parallel for if (x->rows * x->columns >= 1 << 14)
    for (int64_t task = 0; task < x->rows * groups; ++task) {
      const int64_t row = task / groups, column = task % groups * size;
      float *values = scratch.get() + omp_get_thread_num() * 3 * padded, *gates = values + padded;
      float* weights = gates + padded;
      x->read(row, column, size, values);
      gate->read(row, column, size, gates);
      weight->read(0, column % weight->columns, size, weights);
      f32v squares = {};
      for (int64_t i = 0; i < size; i += kLanes) {
        const f32v z = load(gates + i), gated = load(values + i) * (silu ? z * sigmoid(z) : sigmoid(z));
        const f32v measured = gate_first ? gated : load(values + i);
        squares = fma(measured, measured, squares);
        store(values + i, gated);
      }
      const float factor = 1 / std::sqrt(reduce_sum(squares) / size + epsilon);
      for (int64_t i = 0; i < size; i += kLanes)
        store(values + i, load(values + i) * factor * load(weights + i));
      out->write(row, column, size, values);
    }
  });
}

}  // namespace qmoe

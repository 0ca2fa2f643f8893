// Quantized weights as floats, for work that the kernels' inner loops do not do.
#pragma once

#include "format.h"
#include "simd.h"

namespace qmoe {

// out[k] = column `first + k` of the kLanes rows that start at `row`, without their row scales, for k <
// count. The columns start a unit and lie in one span, and the last unit is given whole.
void dequantize_columns(const Format& format, const char* weights, int64_t matrix, int64_t row, int64_t first,
                        int count, f32v* out);

}  // namespace qmoe

// The innermost kernels: one panel of weights times a block of prepared rows.
//
// Every output is summed in an order that depends on the weight's format alone, so a token's result is the
// same, bit for bit, whichever tile it falls in.
#pragma once

#include "inputs.h"

namespace qmoe {

constexpr int kMaxTokens = 160;
// How far ahead of itself a kernel asks for weights. Zen 5 wants the longer lead, and Zen 3 the shorter.
constexpr int kPrefetchBytes = kLanes == 16 ? 4096 : 1280;
using PanelRow = float[kPanel];

// Where a quantized panel's first band is, and that of the panel which will be multiplied next.
struct Panel {
  const Format& format;
  const char *bands, *next;
};

// out[m] += rows[m] times the panel, for `count` <= 2 * kMaxTokens planes.
using Multiply = void(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
                      PanelRow* out);
Multiply multiply_int8, multiply_int16, multiply_fp8;

// out[m] = rows[m] times `height` <= kPanel rows of float weights. The other outputs mean nothing.
void multiply_floats(const Format& format, const char* weights, int height, const char* const* rows,
                     int count, PanelRow* out);

// Calls `body(first, size)` for nearly equal runs of at most `most` that cover [start, stop).
template <class Body>
QMOE_INLINE void for_even_runs(int64_t start, int64_t stop, int64_t most, Body&& body) {
  for (int64_t runs = ceil_div(stop - start, most); runs > 0; --runs) {
    const int64_t size = ceil_div(stop - start, runs);
    body(start, size);
    start += size;
  }
}

}  // namespace qmoe

// The innermost kernels: one panel of weights times a block of prepared rows.
//
// Every output is summed in an order that depends on the weight's format alone, so a token's result is the
// same, bit for bit, whichever tile it falls in.
#pragma once

#include "inputs.h"

namespace qmoe {

constexpr int kMaxTokens = 160;
constexpr int kPrefetchBytes = 1024;  // how far ahead of itself a kernel asks for weights
using PanelRow = float[kPanel];

// out[m] = rows[m] times the panel whose first band is at `panel`, for `count` <= 2 * kMaxTokens planes.
void multiply_packed(const Format& format, const InputLayout& layout, const char* panel,
                     const char* const* rows, int count, PanelRow* out);

// The same for `height` <= kPanel rows of float weights. The other outputs mean nothing.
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

// The parts of packing that a kernel may do for itself, a band at a time.
#pragma once

#include "format.h"

namespace qmoe {

// Writes a band's units from `height` rows of a `QuantizedTensor`'s codes. Other rows become zeros, headers
// too.
void pack_codes(const Format& format, const char* codes, int height, char* band);

// The kernels read E4M3 without a case for NaN, so a weight that holds one must not reach them.
bool has_nan(const char* codes, int64_t count);
[[noreturn]] void refuse_nan(const char* name);

}  // namespace qmoe

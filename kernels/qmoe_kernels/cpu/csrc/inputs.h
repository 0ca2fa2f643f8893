// Rows of activations, prepared for one weight's kernel.
//
// Integer and E2M1 weights meet int16 activations with a power-of-two scale for each span. A bfloat16 value
// within a factor of 128 of its span's largest is exact, and any other is off by at most 2^-15 of that
// largest. Float32 activations add a second plane of int16 for the remainder, which is multiplied as if it
// were one more token. E4M3 and float weights meet float32 activations.
#pragma once

#include "format.h"

namespace qmoe {

// What precedes each span's values.
struct SpanHeader {
  float scale;
  int32_t start;  // where the integer sums begin, which subtracts a constant zero point
  float sum;      // of the scaled values, which an offset multiplies
};

class InputLayout {
 public:
  InputLayout(const Format& format, DType activations);

  // Writes `count` columns of `row` from `first`, which starts a span. They end a span or the row.
  void prepare(const void* values, DType dtype, int64_t first, int64_t count, char* row) const;

  int64_t row_bytes() const { return planes * plane_bytes; }

  int planes;
  int64_t span_bytes, plane_bytes;

 private:
  const Format& format_;
};

}  // namespace qmoe

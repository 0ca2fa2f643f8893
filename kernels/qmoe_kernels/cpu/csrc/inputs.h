// Rows of activations, prepared for one weight's kernel. A row is a run of groups, each inside one span.
//
//   INT16     A group has a power-of-two scale. A bfloat16 value within a factor of 128 of the group's
//             largest is exact, and any other is off by at most 2^-15 of that largest. Float32 activations
//             add a second plane for the remainder, which is multiplied as if it were one more token.
//   INT8      A group's largest value becomes 127. Where that would blur most of the others, the group is
//             marked as refined, and a second plane holds its remainder. That plane is otherwise left
//             unwritten.
//   BFLOAT16, FLOAT32   The values themselves.
#pragma once

#include "products.h"

namespace qmoe {

constexpr int kMaxInt8Group = 64;

// What precedes each group's values.
struct GroupHeader {
  float scale;
  int32_t start;  // where the integer sums begin, which subtracts the weights' constant zero
  float sum;      // of the scaled values, which an offset multiplies
};

// Only an MoE layer's own projections may take int8. Its intermediate values have long tails by nature.
enum class Role { DENSE, EXPERT_INPUT, EXPERT_INTERMEDIATE };

class InputLayout {
 public:
  InputLayout(const Format& format, DType activations, Role role);

  // Writes `count` columns of `row` from `first`, which starts a span. They end a span or the row.
  void prepare(const void* values, DType dtype, int64_t first, int64_t count, char* row) const;

  // Asks for the memory that `prepare` will write.
  void prefetch(int64_t first, int64_t count, char* row) const;

  // For INT8, a byte for each group that is 1 if it is refined. Zeros pad them to a multiple of 8.
  const char* marks(const char* row) const { return row + groups * group_bytes; }

  Product product;
  int planes;  // those that every group has
  int64_t group, groups, group_bytes, span_bytes, plane_bytes, row_bytes;

 private:
  void prepare_int8(const void* values, DType dtype, int64_t first, int64_t count, char* row) const;

  const Format& format_;
  const Role role_;
};

}  // namespace qmoe

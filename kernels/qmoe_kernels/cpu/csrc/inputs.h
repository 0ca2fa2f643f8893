// Rows of activations, prepared for one weight's kernel. A row is a run of groups, each inside one span.
//
//   INT16     A group has a power-of-two scale. A bfloat16 value within a factor of 128 of the group's
//             largest is exact, and any other is off by at most 2^-15 of that largest. Float32 activations
//             add a second plane for the remainder, which is multiplied as if it were one more token.
//   INT8      A group's largest value becomes 127.
//   BFLOAT16, FLOAT32   The values themselves.
//
// A row of integers has room for two planes, and a mark for each group, which rounding.cpp chooses.
#pragma once

#include <atomic>
#include <span>

#include "products.h"

namespace qmoe {

constexpr int kMaxInt8Group = 64;

// What precedes each group's values.
struct GroupHeader {
  float scale;
  int32_t start;  // where the integer sums begin, which subtracts the weights' constant zero
  float sum;      // of the scaled values, which an offset multiplies
};

// A group's mark. The second plane of a REFINED one holds its remainder, in int8. An UNROUNDED one has scales
// of zero, and half of its values in each plane, as floats.
enum class Precision : char { PLAIN = 0, REFINED = 1, UNROUNDED = 2 };

// DENSE inputs never take int8, and COARSE ones may. An expert's intermediate values have long tails by
// nature.
enum class Role { DENSE, COARSE, EXPERT_INTERMEDIATE };

class InputLayout {
 public:
  // The matrices that a row will be multiplied by. Negative ones are passed over.
  using Experts = std::span<const int64_t>;

  InputLayout(const Format& format, const char* weights, DType activations, Role role);

  // Writes `count` columns of `row` from `first`, which starts a span. They end a span or the row, and only
  // intermediate values may come in parts.
  void prepare(const void* values, DType dtype, int64_t first, int64_t count, Experts experts,
               char* row) const;

  // Ask for the memory that `prepare` will write, and for what it will read of an expert.
  void prefetch(int64_t first, int64_t count, char* row) const;
  void prefetch_powers(int64_t first, int64_t count, int64_t expert) const;

  // Of the eight groups from `first`, a multiple of 8: bit 8 * i is set if group `first + i` has the mark.
  uint64_t marked(const char* row, int64_t first, Precision mark) const {
    return read<uint64_t>(row + groups * group_bytes + first) / int(mark) & 0x0101010101010101;
  }

  bool is_integer() const { return product == Product::INT8 || product == Product::INT16; }
  DType unrounded_type() const { return product == Product::INT8 ? DType::BF16 : DType::F32; }

  Product product;
  int planes;  // those that every group has
  int64_t group, groups, group_bytes, span_bytes, plane_bytes, row_bytes;
  mutable std::atomic<bool> has_unrounded = false;  // in any row so far, which spares the search for marks

 private:
  // Columns that are prepared together. Zeros fill the last group of `values`.
  static constexpr int kMaxRun = 1024;
  struct Run {
    const float* values;
    int64_t first, count;
    Experts experts;
    char* row;
  };

  void round_run(const Run& run) const;
  template <class Rounding>
  void round_with(Rounding rounding, const Run& run) const;

  const Format& format_;
  const char* const weights_;
  const Role role_;
};

}  // namespace qmoe

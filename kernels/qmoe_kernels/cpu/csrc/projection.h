// A stack of weight matrices with their row scales and biases, as the ops see it.
#pragma once

#include <vector>

#include "panel.h"

namespace qmoe {

// A run of rows that share an expert, small enough for one pass over its weights.
struct Block {
  int64_t expert, first;
  int count;
};

// Adds blocks that cover the rows [start, stop).
void add_blocks(std::vector<Block>& blocks, int64_t expert, int64_t start, int64_t stop);

// False for -1 and `experts`, which mean no expert. Throws for any other id out of range.
bool is_expert(int64_t id, int64_t experts);

class Projection {
 public:
  Projection(const Format& format, const char* weights, const float* row_scale, const char* bias,
             DType bias_dtype, DType activations)
      : format(format),
        inputs(format, activations),
        weights_(weights),
        row_scale_(row_scale),
        bias_(bias),
        bias_dtype_(bias_dtype) {}

  // out[m * stride + n] = factors[m] * (rows[m] . weight[32 * panel + n]) + bias[32 * panel + n], for n < 32
  // and m < count <= kMaxTokens. Without `factors` they are 1.
  void multiply(int64_t expert, int64_t panel, const char* const* rows, int count, const float* factors,
                float* out, int64_t stride) const;

  // Starts to load a panel that does not follow the last one in memory.
  void prefetch(int64_t expert, int64_t panel) const;

  const Format& format;
  const InputLayout inputs;

 private:
  const char* weights_;
  const float* row_scale_;
  const char* bias_;
  DType bias_dtype_;
};

constexpr int64_t float_bytes(DType dtype) { return dtype == DType::F32 ? 4 : 2; }

// Writes `count` floats as `dtype`, from element `index` of `out` onward.
void store_as(DType dtype, void* out, int64_t index, const float* values, int64_t count);

}  // namespace qmoe

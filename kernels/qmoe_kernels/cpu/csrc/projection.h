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

class Projection;

// A panel of one expert. One that is only to be prefetched may be `of` another projection.
struct Place {
  int64_t expert, panel;
  const Projection* of = nullptr;
};

// Matrices that lie apart, and need be in memory only while they are multiplied. Their powers always are,
// as a stack whose format has no bands.
struct Scattered {
  const char* const* matrices;
  const Format* powers_format;
  const char* powers;
};

class Projection {
 public:
  // Experts' biases are `bias_rows` apart, if that is not the format's rows.
  Projection(const Format& format, const char* weights, const float* row_scale, const char* bias,
             DType bias_dtype, DType activations, Role role = Role::DENSE, int64_t bias_rows = 0,
             const Scattered* apart = nullptr)
      : format(format),
        inputs(apart ? *apart->powers_format : format, apart ? apart->powers : weights, activations, role),
        weights_(weights),
        matrices_(apart ? apart->matrices : nullptr),
        row_scale_(row_scale),
        bias_(bias),
        bias_dtype_(bias_dtype),
        bias_rows_(bias_rows ? bias_rows : format.rows) {}

  // Calls `use(m, n, v)` for each m < count <= kMaxTokens and each vector of the panel's rows, where lane i
  // of v is
  //
  //     factors[m] * (rows[m] . weight[32 * panel + n + i]) + bias[32 * panel + n + i]
  //
  // Without `factors` they are 1. `next` is the panel to start loading meanwhile.
  template <class Use>
  QMOE_INLINE void multiply(Place place, Place next, const char* const* rows, int count, const float* factors,
                            Use&& use) const {
    alignas(64) PanelRow sums[2 * kMaxTokens], scales, biases;
    sum(place, next, rows, count, sums);
    if (inputs.has_unrounded) add_unrounded(place, rows, count, sums);
    QMOE_UNROLL (v, kPanel / kLanes) store(scales + v * kLanes, splat(1)), store(biases + v * kLanes, f32v{});
    if (row_scale_ || bias_) load_terms(place, scales, biases);
    for (int m = 0; m < count; ++m) {
      const float factor = factors ? factors[m] : 1;
      QMOE_UNROLL (v, kPanel / kLanes) {
        const int n = v * kLanes;
        use(m, n, fma(load(sums[m] + n), load(scales + n) * factor, load(biases + n)));
      }
    }
  }

  // One of those outputs, for row `n` of a single float matrix that has no bias.
  float multiply_float_row(int64_t n, const char* row) const;

  const Format& format;
  const InputLayout inputs;

 private:
  const char* matrix(int64_t expert) const;
  void sum(Place place, Place next, const char* const* rows, int count, PanelRow* out) const;
  void add_unrounded(Place place, const char* const* rows, int count, PanelRow* out) const;
  void load_terms(Place place, float* scales, float* biases) const;

  const char* weights_;
  const char* const* matrices_;
  const float* row_scale_;
  const char* bias_;
  DType bias_dtype_;
  int64_t bias_rows_;
};

constexpr int64_t float_bytes(DType dtype) { return dtype == DType::F32 ? 4 : 2; }

}  // namespace qmoe

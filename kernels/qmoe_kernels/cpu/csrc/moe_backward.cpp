// The gradients of an MoE layer's input and router weights, in one parallel region, in three phases:
//
//   1. Widen each token's row of the output's gradient.
//   2. For a block of one expert's tokens and a slice of the intermediate width: back through the down
//      projection and the activation.
//   3. For a strip of the input's columns: back through every expert's gate and up in turn.
#include <omp.h>

#include <numeric>

#include "activation.h"
#include "jobs.h"
#include "routing.h"
#include "transposed.h"

namespace qmoe {
namespace {

class Backward {
 public:
  // `projected` is what `qmoe_fused_moe` saved.
  Backward(const Transposed& gate_up, const Transposed& down, const Activation& activation,
           const Routing& routing, const char* projected, DType projected_dtype, int64_t tokens)
      : gate_up_(gate_up),
        down_(down),
        activation_(activation),
        routing_(routing),
        projected_(projected),
        projected_dtype_(projected_dtype),
        tokens_(tokens),
        outer_(tokens, down.format.rows),
        inner_(routing.pairs.size(), gate_up.format.rows),
        agreements_(routing.pairs.size() * down.format.spans()) {}

  void run(const char* grad, DType dtype, char* x_grad, float* shares_grad) const {
    const int64_t hidden = down_.format.rows, slices = down_.format.spans(), strips = gate_up_.format.spans();
    const int64_t pairs = routing_.pairs.size(), rows = std::min<int64_t>(pairs, kMaxTokens) + 1;
    const int64_t most_slices = down_.most_spans(rows), most_strips = gate_up_.most_spans(tokens_);
    Jobs all_slices(routing_.blocks.size() * slices, slices, most_slices, tokens_);
    Jobs all_strips(strips, strips, most_strips, tokens_);
    const int64_t slice_stride = most_slices * down_.format.span + kUnit,
                  strip_stride = most_strips * gate_up_.format.span + kUnit;
    const int64_t scratch_size = std::max(rows * slice_stride, tokens_ * strip_stride);
    const Buffer<float> scratches(omp_get_max_threads() * scratch_size);

#pragma omp parallel
    {
      float* scratch = scratches.get() + omp_get_thread_num() * scratch_size;
      Jobs::Taker slice_jobs(all_slices), strip_jobs(all_strips);
#pragma omp for
      for (int64_t token = 0; token < tokens_; ++token) outer_.fill(token, grad, dtype);

      while (const auto job = slice_jobs.take())
        through_down(routing_.blocks[job.first / slices], job.first % slices, job.count, scratch,
                     slice_stride);
#pragma omp barrier

#pragma omp for nowait
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const float* parts = agreements_.get() + pair * slices;
        shares_grad[routing_.pairs[pair]] = std::accumulate(parts, parts + slices, 0.f);
      }
      while (const auto job = strip_jobs.take()) {
        const int64_t first = job.first * gate_up_.format.span,
                      width = std::min(job.count * gate_up_.format.span, hidden - first);
        through_gate_up(first, width, scratch, strip_stride);
        for (int64_t token = 0; token < tokens_; ++token)
          store_as(dtype, x_grad, token * hidden + first, scratch + token * strip_stride, width);
      }
    }
  }

 private:
  void through_down(const Block& block, int64_t first_span, int64_t spans, float* scratch,
                    int64_t stride) const {
    const int64_t span = down_.format.span, intermediate = down_.format.columns;
    const int64_t first = first_span * span, width = std::min(spans * span, intermediate - first);
    const float* x[kMaxTokens];
    float* out[kMaxTokens];
    for (int m = 0; m < block.count; ++m)
      x[m] = outer_[routing_.tokens[block.first + m]], out[m] = scratch + m * stride;
    std::fill_n(scratch, block.count * stride, 0.f);
    down_.multiply(block.expert, x, block.count, first, width, out);

    with_float_type(projected_dtype_, [&]<class T>(T) {
      for (int m = 0; m < block.count; ++m) {
        const int64_t pair = block.first + m;
        const T* saved =
            reinterpret_cast<const T*>(projected_) + routing_.pairs[pair] * gate_up_.format.rows + first;
        float* grads = inner_[pair] + first;
        if (!first) inner_.pad(pair);
        for (int64_t start = 0; start < width; start += span) {
          f32v agreement{};
          for (int64_t k = start; k < std::min(start + span, width); k += kLanes) {
            const int64_t left = width - k;
            const f32v grad = load(out[m] + k, left), shared = grad * routing_.shares[pair];
            const auto [value, by_gate, by_up] = activation_.slopes(
                load(saved + k, left), activation_.gated ? load(saved + intermediate + k, left) : f32v{});
            agreement = fma(grad, value, agreement);
            store(grads + k, shared * by_gate, left);
            if (activation_.gated) store(grads + intermediate + k, shared * by_up, left);
          }
          agreements_.get()[pair * down_.format.spans() + (first + start) / span] = reduce_sum(agreement);
        }
      }
    });
  }

  void through_gate_up(int64_t first, int64_t width, float* totals, int64_t stride) const {
    std::fill_n(totals, tokens_ * stride, 0.f);
    for (const Block& block : routing_.blocks) {
      const float* x[kMaxTokens];
      float* out[kMaxTokens];
      for (int m = 0; m < block.count; ++m)
        x[m] = inner_[block.first + m], out[m] = totals + routing_.tokens[block.first + m] * stride;
      gate_up_.multiply(block.expert, x, block.count, first, width, out);
    }
  }

  const Transposed &gate_up_, &down_;
  const Activation& activation_;
  const Routing& routing_;
  const char* const projected_;
  const DType projected_dtype_;
  const int64_t tokens_;
  const FloatRows outer_, inner_;   // the gradients of the layer's output, and of each pair's gate and up
  const Buffer<float> agreements_;  // For each pair and span: its intermediate values times their gradients.
};

}  // namespace

// `shares_grad` starts as zeros, and leaves out the down projection's bias.
QMOE_EXPORT int qmoe_moe_backward(const Format* gate_up_format, const char* gate_up_weights,
                                  const float* gate_up_row_scale, const Format* down_format,
                                  const char* down_weights, const float* down_row_scale, const char* grad,
                                  DType dtype, int64_t tokens, char* x_grad, const void* ids, DType ids_dtype,
                                  const void* shares, DType shares_dtype, int64_t top_k,
                                  const Activation* activation, const char* projected, DType projected_dtype,
                                  float* shares_grad) {
  return guarded([&] {
    const Transposed gate_up{*gate_up_format, gate_up_weights, gate_up_row_scale, projected_dtype};
    const Transposed down{*down_format, down_weights, down_row_scale, projected_dtype};
    const Routing routing({ids, ids_dtype}, shares, shares_dtype, tokens * top_k, top_k,
                          down_format->matrices, [](int64_t) { return true; });
    Backward(gate_up, down, *activation, routing, projected, projected_dtype, tokens)
        .run(grad, dtype, x_grad, shares_grad);
  });
}

}  // namespace qmoe

// A whole MoE layer in one parallel region, in three phases:
//
//   1. Prepare each token's row, once for all its experts.
//   2. For a block of one expert's tokens and a slice of the intermediate width: gate, up, the activation,
//      and the prepared input of the down projection.
//   3. For a strip of the output's columns: every expert in turn, summed in float32.
//
// Beyond a few tokens, jobs are handed out on demand, so skewed routing leaves no thread idle. No two write
// the same memory, and a token's experts are summed in order of their ids, so results do not depend on the
// threads. Where the experts are not all in memory, phases 2 and 3 run once for each wave of them.
#include <omp.h>

#include <numeric>

#include "activation.h"
#include "jobs.h"
#include "projection.h"

namespace qmoe {
namespace {

constexpr int64_t kMaxSlice = 256;  // holds the least common multiple of any span and a panel
constexpr int64_t kSliceStride = kMaxSlice + kPanel;
constexpr int64_t kStripFloats = 64 << 10;  // A strip's totals stay in the second-level cache.

// The token-expert pairs, sorted by expert.
struct Routing {
  std::vector<int64_t> tokens;
  std::vector<float> shares;
  std::vector<Block> blocks;
  std::vector<int64_t> chosen;  // each pair's expert or -1, in the tokens' order
  const int64_t top_k;

  Routing(Indices ids, const void* weights, DType dtype, int64_t pairs, int64_t top_k, int64_t experts)
      : chosen(pairs, -1), top_k(top_k) {
    std::vector<int64_t> next(experts + 1);
    for (int64_t pair = 0; pair < pairs; ++pair)
      if (is_expert(ids[pair], experts)) chosen[pair] = ids[pair], ++next[ids[pair] + 1];
    for (int64_t expert = 0; expert < experts; ++expert) {
      next[expert + 1] += next[expert];
      add_blocks(blocks, expert, next[expert], next[expert + 1]);
    }
    tokens.resize(next[experts]);
    shares.resize(next[experts]);
    with_float_type(dtype, [&]<class T>(T) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        if (chosen[pair] < 0) continue;
        const int64_t place = next[chosen[pair]]++;
        tokens[place] = pair / top_k;
        shares[place] = to_float(static_cast<const T*>(weights)[pair]);
      }
    });
  }
};

// Columns [first, first + width) of a block's intermediate rows.
struct Slice {
  const Block* block;
  int64_t first, width;
};

enum Phase { kPrepare = 1, kActivate = 2, kCombine = 4, kEveryPhase = 7 };

class Layer {
 public:
  Layer(const Projection& gate_up, const Projection& down, const Activation& activation,
        const Routing& routing, bool weight_on_input, int64_t tokens)
      : gate_up_(gate_up),
        down_(down),
        activation_(activation),
        routing_(routing),
        weight_on_input_(weight_on_input),
        tokens_(tokens),
        inputs_(tokens * gate_up.inputs.row_bytes),
        inner_(routing.tokens.size() * down.inputs.row_bytes) {}

  // With `totals` [tokens, whole panels], phase 3 adds to those and leaves `out` alone.
  void run(const char* x, DType dtype, void* out, int phases = kEveryPhase, float* totals = nullptr) const {
    const int64_t threads = omp_get_max_threads(), blocks = routing_.blocks.size();
    const int64_t hidden = down_.format.rows, intermediate = down_.format.columns;
    // A slice holds whole spans and panels.
    const int64_t step = std::lcm(down_.format.span, kPanel), steps = ceil_div(intermediate, step);
    const int64_t panels = down_.format.panels();
    const int64_t strip = std::min(std::max<int64_t>(kStripFloats / kPanel / tokens_, 2), panels) * kPanel;
    Jobs all_slices(phases & kActivate ? blocks * steps : 0, steps, kMaxSlice / step, tokens_);
    Jobs all_strips(phases & kCombine ? panels : 0, panels, strip / kPanel, tokens_);
    const int64_t scratch_size = std::max(2 * kMaxTokens * kSliceStride, tokens_ * strip);
    const Buffer<float> scratches(threads * scratch_size);

#pragma omp parallel
    {
      float* scratch = scratches.get() + omp_get_thread_num() * scratch_size;
      Jobs::Taker slices(all_slices), strips(all_strips);
#pragma omp for
      for (int64_t token = 0; token < (phases & kPrepare ? tokens_ : 0); ++token) {
        const auto experts = std::span(routing_.chosen).subspan(token * routing_.top_k, routing_.top_k);
        for (const int64_t expert : experts) gate_up_.inputs.prefetch_powers(0, hidden, expert);
        gate_up_.inputs.prepare(x + token * hidden * float_bytes(dtype), dtype, 0, hidden, experts,
                                input_row(token));
      }

      const auto take_slice = [&] {
        const auto job = slices.take();
        const int64_t first = job.first % steps * step;
        return job ? Slice{&routing_.blocks[job.first / steps], first,
                           std::min(job.count * step, intermediate - first)}
                   : Slice{};
      };
      for (Slice slice = take_slice(); slice.block;) slice = activate(slice, scratch, take_slice);
#pragma omp barrier

      for (auto job = strips.take(); job;) {
        const int64_t first = job.first * kPanel, width = std::min(job.count * kPanel, hidden - first);
        if (totals) {
          job = combine(job, strips, panels * kPanel, totals + first);
          continue;
        }
        for (int64_t token = 0; token < tokens_; ++token)
          std::fill_n(scratch + token * strip, job.count * kPanel, 0.f);
        job = combine(job, strips, strip, scratch);
        for (int64_t token = 0; token < tokens_; ++token)
          store_as(dtype, out, token * hidden + first, scratch + token * strip, width);
      }
    }
  }

 private:
  char* input_row(int64_t token) const { return inputs_.get() + token * gate_up_.inputs.row_bytes; }
  char* inner_row(int64_t pair) const { return inner_.get() + pair * down_.inputs.row_bytes; }

  // Prepares a slice of the down projection's input. Like `combine`, it takes and returns the thread's next
  // job, just before its own last panel, so that weights load without a break.
  template <class Take>
  Slice activate(const Slice slice, float* scratch, Take&& take) const {
    const Block& block = *slice.block;
    const char* rows[kMaxTokens];
    for (int m = 0; m < block.count; ++m) rows[m] = input_row(routing_.tokens[block.first + m]);
    const float* factors = weight_on_input_ ? &routing_.shares[block.first] : nullptr;
    const int64_t up_first = down_.format.columns + slice.first;
    Slice following{};
    down_.inputs.prefetch_powers(slice.first, slice.width, block.expert);
    // The up rows need not start a panel, so this computes the panels that cover them.
    for (int part = 0; part <= activation_.gated; ++part) {
      const int64_t start = part ? up_first : slice.first;
      float* out = scratch + part * kMaxTokens * kSliceStride;
      for (int64_t panel = start / kPanel; panel * kPanel < start + slice.width; ++panel, out += kPanel) {
        Place next{block.expert, panel + 1};
        if (next.panel * kPanel >= start + slice.width) {
          if (part < activation_.gated) next.panel = up_first / kPanel;
          else if ((following = take()).block) next = {following.block->expert, following.first / kPanel};
          else next.panel = panel;
        }
        gate_up_.multiply({block.expert, panel}, next, rows, block.count, factors,
                          [out](int m, int n, f32v value) { store(out + m * kSliceStride + n, value); });
      }
    }
    for (int m = 0; m < block.count; ++m) {
      float* gate = scratch + m * kSliceStride;
      if (m + 2 < block.count)
        down_.inputs.prefetch(slice.first, slice.width, inner_row(block.first + m + 2));
      activation_.apply(gate, gate + kMaxTokens * kSliceStride + up_first % kPanel, slice.width);
      down_.inputs.prepare(gate, DType::F32, slice.first, slice.width, {&block.expert, 1},
                           inner_row(block.first + m));
    }
    return following;
  }

  // Adds to a strip of panels of every token's output, in rows of `stride`.
  Jobs::Job combine(const Jobs::Job strip, Jobs::Taker& strips, int64_t stride, float* totals) const {
    if (routing_.blocks.empty()) return strips.take();
    Jobs::Job following{};
    for (const Block& block : routing_.blocks) {
      const char* rows[kMaxTokens];
      for (int m = 0; m < block.count; ++m) rows[m] = inner_row(block.first + m);
      const int64_t* tokens = &routing_.tokens[block.first];
      const float* shares = weight_on_input_ ? nullptr : &routing_.shares[block.first];
      for (int64_t i = 0; i < strip.count; ++i) {
        const Place place{block.expert, strip.first + i};
        Place next = place;
        if (i + 1 < strip.count) ++next.panel;
        else if (&block != &routing_.blocks.back()) next = {(&block)[1].expert, strip.first};
        else if ((following = strips.take())) next = {routing_.blocks[0].expert, following.first};
        down_.multiply(place, next, rows, block.count, nullptr, [=](int m, int n, f32v value) {
          float* total = totals + tokens[m] * stride + i * kPanel + n;
          store(total, fma(value, splat(shares ? shares[m] : 1), load(total)));
        });
      }
    }
    return following;
  }

  const Projection &gate_up_, &down_;
  const Activation& activation_;
  const Routing& routing_;
  const bool weight_on_input_;
  const int64_t tokens_;
  const Buffer<char> inputs_, inner_;
};

}  // namespace

QMOE_EXPORT int qmoe_fused_moe(const Format* gate_up_format, const char* gate_up_weights,
                               const float* gate_up_row_scale, const char* gate_up_bias,
                               DType gate_up_bias_dtype, const Format* down_format, const char* down_weights,
                               const float* down_row_scale, const char* down_bias, DType down_bias_dtype,
                               const char* x, DType dtype, int64_t tokens, char* out, const void* ids,
                               DType ids_dtype, const void* shares, DType shares_dtype, int64_t top_k,
                               const Activation* activation, int64_t weight_on_input) {
  return guarded([&] {
    const Projection gate_up(*gate_up_format, gate_up_weights, gate_up_row_scale, gate_up_bias,
                             gate_up_bias_dtype, dtype, Role::EXPERT_INPUT);
    const Projection down(*down_format, down_weights, down_row_scale, down_bias, down_bias_dtype, dtype,
                          Role::EXPERT_INTERMEDIATE);
    const Routing routing({ids, ids_dtype}, shares, shares_dtype, tokens * top_k, top_k,
                          down_format->matrices);
    Layer(gate_up, down, *activation, routing, weight_on_input, tokens).run(x, dtype, out);
  });
}

// Lists experts that are in memory until the next call, and sets their count, which a failure leaves at zero.
// It gives every routed expert's gate and up, in any order, and then their down, in order of their ids.
using NextWave = void (*)(int64_t* experts, int64_t* count);

// The same result, bit for bit, from matrices that arrive in waves. After a failure it is zeros.
QMOE_EXPORT int qmoe_fused_moe_in_waves(
    const Format* gate_up_format, const Scattered* gate_up_matrices, const float* gate_up_row_scale,
    const char* gate_up_bias, DType gate_up_bias_dtype, const Format* down_format,
    const Scattered* down_matrices, const float* down_row_scale, const char* down_bias, DType down_bias_dtype,
    const char* x, DType dtype, int64_t tokens, char* out, const void* ids, DType ids_dtype,
    const void* shares, DType shares_dtype, int64_t top_k, const Activation* activation,
    int64_t weight_on_input, NextWave next_wave) {
  return guarded([&] {
    const Projection gate_up(*gate_up_format, nullptr, gate_up_row_scale, gate_up_bias, gate_up_bias_dtype,
                             dtype, Role::EXPERT_INPUT, gate_up_matrices);
    const Projection down(*down_format, nullptr, down_row_scale, down_bias, down_bias_dtype, dtype,
                          Role::EXPERT_INTERMEDIATE, down_matrices);
    Routing routing({ids, ids_dtype}, shares, shares_dtype, tokens * top_k, top_k, down_format->matrices);
    const Layer layer(gate_up, down, *activation, routing, weight_on_input, tokens);
    const std::vector<Block> blocks = routing.blocks;
    const int64_t hidden = down_format->rows, stride = down_format->panels() * kPanel;
    std::vector<float> totals(tokens * stride);
    std::vector<int64_t> wave(down_format->matrices);
    layer.run(x, dtype, out, kPrepare);
    for (const Phase phase : {kActivate, kCombine}) {
      for (size_t done = 0; done < blocks.size(); done += routing.blocks.size()) {
        int64_t count = 0;
        next_wave(wave.data(), &count);
        routing.blocks.clear();
        for (const int64_t expert : std::span(wave).first(count))
          for (const Block& block : std::ranges::equal_range(blocks, expert, {}, &Block::expert))
            routing.blocks.push_back(block);
        if (routing.blocks.empty()) {
          std::fill_n(out, tokens * hidden * float_bytes(dtype), 0);
          throw std::runtime_error("a wave of experts did not arrive");
        }
        layer.run(x, dtype, out, phase, totals.data());
      }
    }
    for (int64_t token = 0; token < tokens; ++token)
      store_as(dtype, out, token * hidden, totals.data() + token * stride, hidden);
  });
}

}  // namespace qmoe

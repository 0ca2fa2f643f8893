// A whole MoE layer in one parallel region, in three phases:
//
//   1. Prepare each token's row, once for all its experts.
//   2. For a block of one expert's tokens and a slice of the intermediate width: gate, up, the activation,
//      and the prepared input of the down projection.
//   3. For a strip of the output's columns: every expert in turn, summed in float32.
//
// Beyond a few tokens, jobs are handed out on demand, so skewed routing leaves no thread idle. No two write
// the same memory, and a token's experts are summed in the order that they are stored, so results do not
// depend on the threads. Where the experts are not all in memory, phases 2 and 3 run once for each wave of
// them.
//
// The experts may lie in several banks, each with its own formats, and gate and up may be apart.
#include <omp.h>

#include <deque>
#include <numeric>
#include <optional>

#include "activation.h"
#include "jobs.h"
#include "routing.h"

namespace qmoe {
namespace {

constexpr int64_t kMaxSlice = 256;  // holds the least common multiple of any span and a panel
constexpr int64_t kSliceStride = kMaxSlice + kPanel;
constexpr int64_t kStripFloats = 64 << 10;  // A strip's totals stay in the second-level cache.

// `_Bank` in moe.py. Without a format for `up`, `gate` holds both. `slots[expert + 1]` is an expert's place
// here, or -1. Without slots, the bank is the whole layer.
struct StoredBank {
  struct Weight {
    const Format* format;
    const char* weights;
    const float* row_scale;
    const char* bias;
    DType bias_dtype;
  } gate, up, down;
  const int64_t* slots;
  const StoredBank* next;
};

// With `in_waves`, a weight's address is that of its `Scattered`.
Projection open(const StoredBank::Weight& w, DType dtype, Role role, int64_t bias_rows, bool in_waves) {
  const auto* apart = in_waves ? reinterpret_cast<const Scattered*>(w.weights) : nullptr;
  return {*w.format, w.weights, w.row_scale, w.bias, w.bias_dtype, dtype, role, bias_rows, apart};
}

// Gate, up or both, with each token's prepared input.
struct Inward {
  Inward(const StoredBank::Weight& w, int64_t bias_rows, DType dtype, int64_t tokens, bool in_waves)
      : weight(open(w, dtype, Role::COARSE, bias_rows, in_waves)), rows(tokens * weight.inputs.row_bytes) {}

  char* row(int64_t token) const { return rows.get() + token * weight.inputs.row_bytes; }

  const Projection weight;
  const Buffer<char> rows;
};

struct Bank {
  Bank(const StoredBank& stored, DType dtype, int64_t tokens, bool in_waves)
      : gate(stored.gate, stored.gate.format->rows * (stored.up.format ? 2 : 1), dtype, tokens, in_waves),
        down(open(stored.down, dtype, Role::EXPERT_INTERMEDIATE, 0, in_waves)),
        slots(stored.slots) {
    if (stored.up.format) up.emplace(stored.up, 2 * stored.up.format->rows, dtype, tokens, in_waves);
  }

  int64_t slot(int64_t expert) const {
    const int64_t found = slots ? slots[expert + 1] : expert;
    return found < down.format.matrices ? found : -1;
  }

  const Inward gate;
  std::optional<Inward> up;
  const Projection down;
  const int64_t* slots;
};

// The operands of a call.
struct Call {
  Call(const void* first_bank, int64_t experts, DType dtype, int64_t tokens, Indices ids, const void* shares,
       DType shares_dtype, int64_t top_k, bool in_waves)
      : banks(open_banks(static_cast<const StoredBank*>(first_bank), dtype, tokens, in_waves)),
        routing(ids, shares, shares_dtype, tokens * top_k, top_k, experts, [this](int64_t expert) {
          return std::ranges::any_of(banks, [=](const Bank& bank) { return bank.slot(expert) >= 0; });
        }) {}

  static std::deque<Bank> open_banks(const StoredBank* bank, DType dtype, int64_t tokens, bool in_waves) {
    std::deque<Bank> banks;
    for (; bank; bank = bank->next) banks.emplace_back(*bank, dtype, tokens, in_waves);
    return banks;
  }

  const std::deque<Bank> banks;
  const Routing routing;
};

// A block of pairs whose `expert` is a place in `bank`.
struct Held : Block {
  const Bank* bank;
};

// Bank by bank, in order of their places.
std::vector<Held> held_blocks(const std::deque<Bank>& banks, const Routing& routing) {
  std::vector<Held> held;
  held.reserve(routing.blocks.size());
  for (const Bank& bank : banks) {
    const size_t start = held.size();
    for (const Block& block : routing.blocks)
      if (bank.slot(block.expert) >= 0)
        held.push_back({{bank.slot(block.expert), block.first, block.count}, &bank});
    if (bank.slots)
      std::stable_sort(held.begin() + start, held.end(),
                       [](auto& a, auto& b) { return a.expert < b.expert; });
  }
  return held;
}

// Where to keep each pair's gate and up for the gradients, if anywhere.
struct Saved {
  void* data;
  DType dtype;
};

// Columns [first, first + width) of a block's intermediate rows.
struct Slice {
  const Held* block;
  int64_t first, width;
};

// Where gate and up arrive apart, phase 2 runs for each, and the gate's values wait in `Saved`.
enum Phase { kPrepare = 1, kGate = 2, kUp = 4, kActivate = kGate | kUp, kCombine = 8, kEveryPhase = 15 };

class Layer {
 public:
  Layer(const std::deque<Bank>& banks, const Activation& activation, const Routing& routing,
        bool weight_on_input, int64_t tokens, Saved saved)
      : banks_(banks),
        activation_(activation),
        routing_(routing),
        weight_on_input_(weight_on_input),
        tokens_(tokens),
        saved_(saved),
        blocks_(held_blocks(banks, routing)) {}

  // The blocks that later runs compute: at first, all.
  std::vector<Held>& blocks() { return blocks_; }

  // With `totals` [tokens, whole panels], phase 3 adds to those and leaves `out` alone.
  void run(const char* x, DType dtype, void* out, int phases = kEveryPhase, float* totals = nullptr) const {
    const int64_t threads = omp_get_max_threads(), blocks = blocks_.size();
    const Format& shape = banks_[0].down.format;
    const int64_t hidden = shape.rows, intermediate = shape.columns, panels = shape.panels();
    int64_t step = kPanel;  // A slice holds whole spans and panels.
    for (const Bank& bank : banks_) step = std::lcm(step, bank.down.format.span);
    if (step > kMaxSlice) throw std::invalid_argument("these banks' blocks do not share a slice");
    const int64_t steps = ceil_div(intermediate, step);
    const int64_t strip = std::min(std::max<int64_t>(kStripFloats / kPanel / tokens_, 2), panels) * kPanel;
    Jobs all_slices(phases & kActivate ? blocks * steps : 0, steps, kMaxSlice / step, tokens_);
    Jobs all_strips(phases & kCombine ? panels : 0, panels, strip / kPanel, tokens_);
    const int64_t scratch_size = std::max(2 * kMaxTokens * kSliceStride, tokens_ * strip);
    const Buffer<float> scratches(threads * scratch_size);
    const Buffer<int64_t> places(routing_.chosen.size());

#pragma omp parallel
    {
      float* scratch = scratches.get() + omp_get_thread_num() * scratch_size;
      Jobs::Taker slices(all_slices), strips(all_strips);
#pragma omp for
      for (int64_t token = 0; token < (phases & kPrepare ? tokens_ : 0); ++token)
        for (const Bank& bank : banks_)
          prepare(bank, token, x + token * hidden * float_bytes(dtype), dtype,
                  places.get() + token * routing_.top_k);

      const auto take_slice = [&] {
        const auto job = slices.take();
        const int64_t first = job.first % steps * step;
        return job ? Slice{&blocks_[job.first / steps], first,
                           std::min(job.count * step, intermediate - first)}
                   : Slice{};
      };
      for (Slice slice = take_slice(); slice.block;) slice = activate(slice, phases, scratch, take_slice);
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
  char* inner_row(int64_t pair) const { return inner_.get() + pair * inner_bytes_; }

  // A token's input, for its experts in one bank. `places` has room for their numbers.
  void prepare(const Bank& bank, int64_t token, const char* x, DType dtype, int64_t* places) const {
    size_t count = 0;
    for (const int64_t expert : std::span(routing_.chosen).subspan(token * routing_.top_k, routing_.top_k))
      if (expert >= 0 && bank.slot(expert) >= 0) places[count++] = bank.slot(expert);
    for (const Inward* part : {&bank.gate, bank.up ? &*bank.up : nullptr}) {
      if (!part || !count) return;
      for (size_t i = 0; i < count; ++i)
        part->weight.inputs.prefetch_powers(0, part->weight.format.columns, places[i]);
      part->weight.inputs.prepare(x, dtype, 0, part->weight.format.columns, {places, count},
                                  part->row(token));
    }
  }

  // Prepares a slice of the down projection's input. Like `combine`, it takes and returns the thread's next
  // job, just before its own last panel, so that weights load without a break.
  template <class Take>
  Slice activate(const Slice slice, int phases, float* scratch, Take&& take) const {
    const Held& block = *slice.block;
    const Bank& bank = *block.bank;
    const Inward& up = bank.up ? *bank.up : bank.gate;
    const InputLayout& inner = bank.down.inputs;
    const float* factors = weight_on_input_ ? &routing_.shares[block.first] : nullptr;
    const int64_t intermediate = bank.down.format.columns,
                  up_first = (bank.up ? 0 : intermediate) + slice.first;
    Slice following{};
    inner.prefetch_powers(slice.first, slice.width, block.expert);
    // The up rows need not start a panel, so this computes the panels that cover them.
    const int first_part = !(phases & kGate), last_part = activation_.gated && phases & kUp;
    for (int part = first_part; part <= last_part; ++part) {
      const Inward& inward = part ? up : bank.gate;
      const char* rows[kMaxTokens];
      for (int m = 0; m < block.count; ++m) rows[m] = inward.row(routing_.tokens[block.first + m]);
      const int64_t start = part ? up_first : slice.first;
      float* out = scratch + part * kMaxTokens * kSliceStride;
      for (int64_t panel = start / kPanel; panel * kPanel < start + slice.width; ++panel, out += kPanel) {
        Place next{block.expert, panel + 1};
        if (next.panel * kPanel >= start + slice.width) {
          if (part < last_part) next = {block.expert, up_first / kPanel, &up.weight};
          else if ((following = take()).block) {
            const Bank& other = *following.block->bank;
            next = {following.block->expert, following.first / kPanel,
                    first_part ? &other.up->weight : &other.gate.weight};
          } else next.panel = panel;
        }
        inward.weight.multiply({block.expert, panel}, next, rows, block.count, factors,
                               [out](int m, int n, f32v value) { store(out + m * kSliceStride + n, value); });
      }
    }
    for (int m = 0; m < block.count; ++m) {
      float *gate = scratch + m * kSliceStride, *ups = gate + kMaxTokens * kSliceStride + up_first % kPanel;
      if (m + 2 < block.count) inner.prefetch(slice.first, slice.width, inner_row(block.first + m + 2));
      const int64_t at =
          routing_.pairs[block.first + m] * (1 + activation_.gated) * intermediate + slice.first;
      for (int part = first_part; saved_.data && part <= last_part; ++part)
        store_as(saved_.dtype, saved_.data, at + part * intermediate, part ? ups : gate, slice.width);
      if (!(phases & kUp)) continue;
      if (first_part) std::copy_n(static_cast<const float*>(saved_.data) + at, slice.width, gate);
      activation_.apply(gate, ups, slice.width);
      inner.prepare(gate, DType::F32, slice.first, slice.width, {&block.expert, 1},
                    inner_row(block.first + m));
    }
    return following;
  }

  // Adds to a strip of panels of every token's output, in rows of `stride`.
  Jobs::Job combine(const Jobs::Job strip, Jobs::Taker& strips, int64_t stride, float* totals) const {
    if (blocks_.empty()) return strips.take();
    Jobs::Job following{};
    for (const Held& block : blocks_) {
      const char* rows[kMaxTokens];
      for (int m = 0; m < block.count; ++m) rows[m] = inner_row(block.first + m);
      const int64_t* tokens = &routing_.tokens[block.first];
      const float* shares = weight_on_input_ ? nullptr : &routing_.shares[block.first];
      for (int64_t i = 0; i < strip.count; ++i) {
        const Place place{block.expert, strip.first + i};
        Place next = place;
        if (i + 1 < strip.count) ++next.panel;
        else if (&block != &blocks_.back()) next = {(&block)[1].expert, strip.first, &(&block)[1].bank->down};
        else if ((following = strips.take()))
          next = {blocks_[0].expert, following.first, &blocks_[0].bank->down};
        block.bank->down.multiply(place, next, rows, block.count, nullptr, [=](int m, int n, f32v value) {
          float* total = totals + tokens[m] * stride + i * kPanel + n;
          store(total, fma(value, splat(shares ? shares[m] : 1), load(total)));
        });
      }
    }
    return following;
  }

  const std::deque<Bank>& banks_;
  const Activation& activation_;
  const Routing& routing_;
  const bool weight_on_input_;
  const int64_t tokens_;
  const Saved saved_;
  std::vector<Held> blocks_;
  const int64_t inner_bytes_ =
      std::transform_reduce(banks_.begin(), banks_.end(), int64_t{}, std::ranges::max,
                            [](const Bank& bank) { return bank.down.inputs.row_bytes; });
  const Buffer<char> inner_{int64_t(routing_.tokens.size()) * inner_bytes_};
};

}  // namespace

// `saved` is null, or [tokens * top_k, the rows of gate and up].
QMOE_EXPORT int qmoe_fused_moe(const void* first_bank, int64_t experts, const char* x, DType dtype,
                               int64_t tokens, char* out, const void* ids, DType ids_dtype,
                               const void* shares, DType shares_dtype, int64_t top_k,
                               const Activation* activation, int64_t weight_on_input, void* saved,
                               DType saved_dtype) {
  return guarded([&] {
    const Call call(first_bank, experts, dtype, tokens, {ids, ids_dtype}, shares, shares_dtype, top_k, false);
    Layer(call.banks, *activation, call.routing, weight_on_input, tokens, {saved, saved_dtype})
        .run(x, dtype, out);
  });
}

// Lists experts that are in memory until the next call, and sets their count, which a failure leaves at zero.
// For each bank it gives the places of the routed experts' gate and up, or of their gate and then their up,
// in any order. Then it gives those of their down, in order.
using NextWave = void (*)(int64_t* experts, int64_t* count);

// The same result, bit for bit, from matrices that arrive in waves. After a failure it is zeros. If any bank
// has gate and up apart, `saved` must be float32.
QMOE_EXPORT int qmoe_fused_moe_in_waves(const void* first_bank, int64_t experts, const char* x, DType dtype,
                                        int64_t tokens, char* out, const void* ids, DType ids_dtype,
                                        const void* shares, DType shares_dtype, int64_t top_k,
                                        const Activation* activation, int64_t weight_on_input, void* saved,
                                        DType saved_dtype, NextWave next_wave) {
  return guarded([&] {
    const Call call(first_bank, experts, dtype, tokens, {ids, ids_dtype}, shares, shares_dtype, top_k, true);
    Layer layer(call.banks, *activation, call.routing, weight_on_input, tokens, {saved, saved_dtype});
    const Format& down = call.banks[0].down.format;
    const int64_t hidden = down.rows, stride = down.panels() * kPanel;
    std::vector<float> totals(tokens * stride);
    std::vector<int64_t> wave(experts);
    const std::vector<Held> all = layer.blocks();
    std::vector<Held>& arrived = layer.blocks();
    layer.run(x, dtype, out, kPrepare);
    for (const Bank& bank : call.banks) {
      const auto start = std::ranges::find(all, &bank, &Held::bank);
      const std::span blocks(start, std::ranges::count(all, &bank, &Held::bank));
      for (const Phase phase : bank.up ? std::vector{kGate, kUp, kCombine} : std::vector{kActivate, kCombine})
        for (size_t done = 0; done < blocks.size(); done += arrived.size()) {
          int64_t count = 0;
          next_wave(wave.data(), &count);
          arrived.clear();
          for (const int64_t expert : std::span(wave).first(count))
            for (const Held& block : std::ranges::equal_range(blocks, expert, {}, &Block::expert))
              arrived.push_back(block);
          if (arrived.empty()) {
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

// Layers whose past is one matrix S [key_size, value_size] for each head. For each token,
//
//     S = decay[:, None] * S;   S += outer(key, value);   out += query @ S
//
// is Mamba2. The delta rule first replaces the value by beta * (value - key @ S).
//
// Columns of S are independent, so it is kept in strips that each stay in the first-level cache while the
// tokens go by. One pass over a strip finishes a token and takes `key @ S` for the next. Prompts and
// decoding run the same arithmetic, so with float32 states no result depends on how tokens were batched.
#include <omp.h>

#include <cmath>

#include "batch.h"
#include "matrix.h"

namespace qmoe {
namespace {

constexpr int kVectors = kLanes == 16 ? 4 : 2;
constexpr int kStrip = kVectors * kLanes;  // columns
constexpr int kSteps = 32;                 // tokens that are prepared at once

// One token's inputs to one head, as floats. `decayed_key` and `beta` are the delta rule's.
struct Step {
  float *query, *key, *decay, *decayed_key, *value, *out;
  float beta;
};

// ln(1 + e^x), from the series of artanh.
QMOE_INLINE f32v softplus(f32v x) {
  const f32v small = exp(-abs(x)), z = small / (small + 2.f);
  f32v series = splat(2.f / 15);
  QMOE_UNROLL(i, 7) series = fma(series, z * z, splat(2.f / (13 - 2 * i)));
  return fma(series, z, max(f32v{}, x));
}

// A decay too small to matter is zero, because products with it would be subnormal and slow.
QMOE_INLINE f32v decay_of(f32v logarithm) { return logarithm < -50.f ? f32v{} : exp(logarithm); }

QMOE_INLINE void fill(float* to, int64_t count, f32v value) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, value);
}

// `_Heads` in host_recurrence.py. `groups` of heads share their queries and keys.
struct Heads {
  int64_t heads, groups, key_size, value_size;

  int64_t group_start(int64_t head) const { return head / (heads / groups) * key_size; }
};

// Gated DeltaNet if there is a gate for each head, and Kimi's if there is one for each key channel.
struct DeltaRule : Heads {
  static constexpr bool kCorrects = true;
  const Matrix &qkv, &gate, &beta, &log_rate, &gate_bias;
  float lower_bound;

  struct Constants {
    float rate, bias;
  };
  Constants constants(int64_t head) const { return {std::exp(log_rate.at(0, head)), gate_bias.at(0, head)}; }

  void prepare(int64_t token, int64_t head, Constants of_head, Step& step) const {
    read_unit(token, group_start(head), 1 / std::sqrt(float(key_size)), step.query);
    read_unit(token, groups * key_size + group_start(head), 1, step.key);
    qkv.read(token, 2 * groups * key_size + head * value_size, value_size, step.value);
    fill(step.out, value_size, f32v{});
    step.beta = sigmoid(splat(beta.at(token, head)))[0];
    const auto decay = [&](f32v x) QMOE_LAMBDA {
      return decay_of(lower_bound ? lower_bound * sigmoid(of_head.rate * x) : -of_head.rate * softplus(x));
    };
    if (gate.columns == heads) {
      fill(step.decay, key_size, decay(splat(gate.at(token, head) + of_head.bias)));
    } else {
      gate.read(token, head * key_size, key_size, step.decay);
      gate_bias.read(0, head * key_size, key_size, step.decayed_key);
      for (int64_t i = 0; i < key_size; i += kLanes)
        store(step.decay + i, decay(load(step.decay + i) + load(step.decayed_key + i)));
    }
    for (int64_t i = 0; i < key_size; i += kLanes)
      store(step.decayed_key + i, load(step.key + i) * load(step.decay + i));
  }

  void read_unit(int64_t token, int64_t column, float length, float* to) const {
    qkv.read(token, column, key_size, to);
    f32v squares = {};
    for (int64_t i = 0; i < key_size; i += kLanes) squares = fma(load(to + i), load(to + i), squares);
    const float factor = length / std::sqrt(reduce_sum(squares) + 1e-6f);
    for (int64_t i = 0; i < key_size; i += kLanes) store(to + i, load(to + i) * factor);
  }
};

// Mamba2's x is the value, B the key and C the query.
struct StateSpace : Heads {
  static constexpr bool kCorrects = false;
  const Matrix &xbc, &dt, &rate, &dt_bias, &skip;

  struct Constants {
    float rate, bias, skip;
  };
  Constants constants(int64_t head) const {
    return {rate.at(0, head), dt_bias.at(0, head), skip.at(0, head)};
  }

  void prepare(int64_t token, int64_t head, Constants of_head, Step& step) const {
    xbc.read(token, head * value_size, value_size, step.value);
    xbc.read(token, heads * value_size + group_start(head), key_size, step.key);
    xbc.read(token, heads * value_size + groups * key_size + group_start(head), key_size, step.query);
    const f32v interval = softplus(splat(dt.at(token, head) + of_head.bias));
    fill(step.decay, key_size, decay_of(interval * of_head.rate));
    for (int64_t i = 0; i < value_size; i += kLanes) {
      store(step.out + i, load(step.value + i) * of_head.skip);
      store(step.value + i, load(step.value + i) * interval);
    }
  }
};

// Takes the strip [key_size, kStrip] that starts at `column` through `count` tokens.
template <bool kCorrects>
void advance(float* strip, int64_t key_size, int64_t column, const Step* steps, int64_t count) {
  f32v recalled[kVectors] = {};
  if constexpr (kCorrects)
    for (int64_t i = 0; i < key_size; ++i) {
      const f32v key = splat(steps[0].decayed_key[i]);
      QMOE_UNROLL(v, kVectors) recalled[v] = fma(key, load(strip + i * kStrip + v * kLanes), recalled[v]);
    }
  for (int64_t t = 0; t < count; ++t) {
    const Step step = steps[t];
    const float* next_keys = steps[std::min(t + 1, count - 1)].decayed_key;
    f32v value[kVectors], out[kVectors];
    QMOE_UNROLL(v, kVectors) {
      value[v] = load(step.value + column + v * kLanes);
      if constexpr (kCorrects) value[v] = (value[v] - recalled[v]) * step.beta;
      out[v] = load(step.out + column + v * kLanes);
      recalled[v] = f32v{};
    }
    for (int64_t i = 0; i < key_size; ++i) {
      const f32v query = splat(step.query[i]), key = splat(step.key[i]), decay = splat(step.decay[i]);
      const f32v next_key = splat(next_keys[i]);
      QMOE_UNROLL(v, kVectors) {
        float* at = strip + i * kStrip + v * kLanes;
        const f32v state = fma(key, value[v], load(at) * decay);
        store(at, state);
        out[v] = fma(query, state, out[v]);
        if constexpr (kCorrects) recalled[v] = fma(next_key, state, recalled[v]);
      }
    }
    QMOE_UNROLL(v, kVectors) store(step.out + column + v * kLanes, out[v]);
  }
}

template <class Rule>
class Recurrence {
 public:
  Recurrence(const Rule& rule, const Batch& batch, const Matrix& states, const Matrix& out)
      : rule_(rule), batch_(batch), states_(states), out_(out) {}

  void run() const {
    batch_.check_states(states_.rows);
    const int64_t scratch_size = kSteps * step_size_ + keys_ * values_;
    const Buffer<float> scratch(omp_get_max_threads() * scratch_size);
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < batch_.sequences * rule_.heads; ++task)
      run_head(task / rule_.heads, task % rule_.heads, scratch.get() + omp_get_thread_num() * scratch_size);
  }

 private:
  const Rule& rule_;
  const Batch& batch_;
  const Matrix &states_, &out_;
  const int64_t keys_ = round_up(rule_.key_size, kLanes), values_ = round_up(rule_.value_size, kStrip);
  const int64_t step_size_ = 4 * keys_ + 2 * values_;

  // Calls `copy(offset in the stored head, offset in the padded one, count)` for all of a head's state.
  void each_run(auto copy) const {
    const int64_t rows = rule_.key_size, narrow = rule_.value_size % kStrip;
    const int64_t whole = rows * (rule_.value_size - narrow);
    copy(0, 0, whole);
    for (int64_t i = 0; narrow && i < rows; ++i) copy(whole + i * narrow, whole + i * kStrip, narrow);
  }

  void run_head(int64_t sequence, int64_t head, float* scratch) const {
    const int64_t first = batch_.query_starts[sequence], end = batch_.query_starts[sequence + 1];
    if (first == end) return;
    const int64_t block = batch_.state_block(sequence), offset = head * rule_.key_size * rule_.value_size;
    const bool padded = values_ != rule_.value_size, in_place = states_.dtype == DType::F32 && !padded;
    float* state = in_place ? static_cast<float*>(states_.data) + block * states_.stride + offset
                            : scratch + kSteps * step_size_;
    if (padded) std::fill_n(scratch, kSteps * step_size_, 0.f);
    if (padded || !batch_.past(sequence)) std::fill_n(state, rule_.key_size * values_, 0.f);
    if (!in_place && batch_.past(sequence))
      each_run(
          [&](int64_t from, int64_t to, int64_t n) { states_.read(block, offset + from, n, state + to); });

    const auto constants = rule_.constants(head);
    for (int64_t token = first; token < end; token += kSteps) {
      const int64_t count = std::min<int64_t>(kSteps, end - token);
      Step steps[kSteps];
      for (int64_t t = 0; t < count; ++t) {
        float *by_key = scratch + t * step_size_, *by_value = by_key + 4 * keys_;
        steps[t] = {
            by_key, by_key + keys_, by_key + 2 * keys_, by_key + 3 * keys_, by_value, by_value + values_, 0};
        rule_.prepare(token + t, head, constants, steps[t]);
      }
      for (int64_t column = 0; column < values_; column += kStrip)
        advance<Rule::kCorrects>(state + column * rule_.key_size, rule_.key_size, column, steps, count);
      for (int64_t t = 0; t < count; ++t)
        out_.write(token + t, head * rule_.value_size, rule_.value_size, steps[t].out);
    }

    if (!in_place)
      each_run(
          [&](int64_t to, int64_t from, int64_t n) { states_.write(block, offset + to, n, state + from); });
  }
};

}  // namespace

// A row of `states` is one sequence's heads. host_recurrence.py describes the other arguments.
QMOE_EXPORT int qmoe_delta_rule(const Batch* batch, const void* heads, const Matrix* states,
                                const Matrix* out, const Matrix* qkv, const Matrix* gate, const Matrix* beta,
                                const Matrix* log_rate, const Matrix* gate_bias, float lower_bound) {
  return guarded([&] {
    const DeltaRule rule{read<Heads>(heads), *qkv, *gate, *beta, *log_rate, *gate_bias, lower_bound};
    Recurrence(rule, *batch, *states, *out).run();
  });
}

QMOE_EXPORT int qmoe_state_space(const Batch* batch, const void* heads, const Matrix* states,
                                 const Matrix* out, const Matrix* xbc, const Matrix* dt, const Matrix* rate,
                                 const Matrix* dt_bias, const Matrix* skip) {
  return guarded([&] {
    const StateSpace rule{read<Heads>(heads), *xbc, *dt, *rate, *dt_bias, *skip};
    Recurrence(rule, *batch, *states, *out).run();
  });
}

}  // namespace qmoe

// From router logits to each token's experts and their weights.
#include <omp.h>

#include <limits>

#include "simd.h"

namespace qmoe {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

template <class T>
void score(const T* logits, int64_t experts, bool sigmoid, float* scores) {
  for (int64_t i = 0; i < experts; i += kLanes) store(scores + i, load(logits + i, experts - i));
  const float greatest = *std::max_element(scores, scores + experts);
  std::fill(scores + experts, scores + round_up(experts, kLanes), -kInfinity);
  f32v total = {};
  for (int64_t i = 0; i < experts; i += kLanes) {
    const f32v value = sigmoid ? 1 / (1 + exp(-load(scores + i))) : exp(load(scores + i) - greatest);
    store(scores + i, value);
    total += value;
  }
  if (sigmoid) return;
  for (int64_t i = 0; i < experts; i += kLanes) store(scores + i, load(scores + i) / reduce_sum(total));
}

// The index of the first greatest merit, which is then struck out. Padding must be -inf.
int64_t take_best(float* merits, int64_t count) {
  f32v greatest = splat(-kInfinity);
  i32v places{};
  for (int32_t i = 0; i < count; i += kLanes) {
    places = load(merits + i) > greatest ? lane_numbers() + i : places;
    greatest = max(load(merits + i), greatest);
  }
  const int64_t best = -reduce_max(greatest == reduce_max(greatest) ? -places : -int32_t(count) + i32v{});
  merits[best] = -kInfinity;
  return best;
}

// Strikes out all but the best groups. A group's merit is its best expert's, or the sum of its two best.
void keep_best_groups(float* merits, int64_t groups, int64_t size, int64_t kept, bool by_two,
                      float* ranking) {
  for (int64_t group = 0; group < groups; ++group) {
    float first = -kInfinity, second = -kInfinity;
    for (const float* merit = merits + group * size; merit < merits + (group + 1) * size; ++merit) {
      second = std::max(second, std::min(first, *merit));
      first = std::max(first, *merit);
    }
    ranking[group] = std::max(kLowest, by_two ? first + second : first);
  }
  std::fill(ranking + groups, ranking + round_up(groups, kLanes), -kInfinity);
  for (int64_t i = 0; i < kept; ++i) take_best(ranking, groups);
  for (int64_t group = 0; group < groups; ++group)
    if (ranking[group] != -kInfinity) std::fill_n(merits + group * size, size, -kInfinity);
}

}  // namespace

// logits [tokens, experts] -> weights and ids [tokens, top_k]. The bias steers the choice but not the
// weights.
QMOE_EXPORT int qmoe_route(DType dtype, const void* logits, const float* bias, float* weights, int32_t* ids,
                           int64_t tokens, int64_t experts, int64_t top_k, int64_t groups, int64_t top_groups,
                           int64_t sigmoid, int64_t renormalize, float scale) {
  return guarded([&] {
    const int64_t padded = round_up(experts, 16);
    const Buffer<float> scratch(omp_get_max_threads() * 3 * padded);
#pragma omp parallel for if (tokens > 16)
    for (int64_t token = 0; token < tokens; ++token) {
      float *scores = scratch.get() + omp_get_thread_num() * 3 * padded, *merits = scores + padded;
      with_float_type(dtype, [&]<class T>(T) {
        score(static_cast<const T*>(logits) + token * experts, experts, sigmoid, scores);
      });
      // NaN, as in a padding row, counts as the lowest merit, so that the ids stay distinct.
      for (int64_t i = 0; i < experts; ++i) merits[i] = std::max(kLowest, scores[i] + (bias ? bias[i] : 0));
      std::fill(merits + experts, merits + padded, -kInfinity);
      if (top_groups < groups)
        keep_best_groups(merits, groups, experts / groups, top_groups, bias, merits + padded);
      float total = 0;
      for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
        ids[i] = take_best(merits, experts);
        total += weights[i] = scores[ids[i]];
      }
      const float factor = renormalize ? scale / (total + 1e-20f) : scale;
      for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) weights[i] *= factor;
    }
  });
}

}  // namespace qmoe

// Top-k and top-p, and drawing a token from each row of logits as the greatest of logit plus noise.
#include <omp.h>

#include <functional>
#include <limits>

#include "noise.h"

namespace qmoe {
namespace {

void drop_below(float* logits, int64_t vocabulary, float least) {
  for (int64_t at = 0; at < vocabulary; at += kLanes) {
    const f32v values = load(logits + at, vocabulary - at);
    store(logits + at, values < least ? splat(-kInfinity) : values, vocabulary - at);
  }
}

// Calls `use(token)` for each logit that is at least `least`, which may rise meanwhile.
QMOE_INLINE void for_each_from(const float* logits, int64_t vocabulary, const float& least, auto use) {
  for (int64_t at = 0; at < vocabulary; at += kLanes) {
    if (!reduce_sum(load(logits + at, vocabulary - at) >= least)) continue;
    for (int64_t token = at; token < std::min(at + kLanes, vocabulary); ++token)
      if (logits[token] >= least) use(token);
  }
}

// Ties are kept. `heap` has room for k.
void keep_top_k(float* logits, int64_t vocabulary, int64_t k, float* heap) {
  std::fill_n(heap, k, std::numeric_limits<float>::lowest());
  for_each_from(logits, vocabulary, heap[0], [=](int64_t token) {
    std::pop_heap(heap, heap + k, std::greater{});
    heap[k - 1] = logits[token];
    std::push_heap(heap, heap + k, std::greater{});
  });
  drop_below(logits, vocabulary, heap[0]);
}

// Keeps the fewest greatest logits whose probabilities add up to p. Only the bin that reaches it is sorted.
void keep_top_p(float* logits, int64_t vocabulary, double p, float* weights, int32_t* tokens) {
  constexpr int kBins = 2048, kBinsPerUnit = 32;
  float top = std::numeric_limits<float>::lowest();
  for_each_from(logits, vocabulary, top, [&](int64_t token) { top = logits[token]; });
  double total = 0, masses[kBins] = {}, mass = 0;
  for (int64_t at = 0; at < vocabulary; at += kLanes) {
    store(weights + at, exp(load(logits + at, vocabulary - at) - top));
    if (at + kLanes > vocabulary) std::fill(weights + vocabulary, weights + at + kLanes, 0.f);
    total += reduce_sum(load(weights + at));
  }
  if (!(total > 0 && total < kInfinity)) return;  // Some logit is NaN, or none is finite.
  // Those below add up to less than 1 - p.
  const float least = top + float(std::min(std::log((1 - p) * total / vocabulary), 0.0));
  const auto bin = [=](int64_t token) {
    return int(std::min((top - logits[token]) * kBinsPerUnit, kBins - 1.f));
  };
  int64_t count = 0, last = 0;
  for_each_from(logits, vocabulary, least,
                [&](int64_t token) { masses[bin(token)] += weights[token], tokens[count++] = token; });
  while (last < kBins - 1 && mass + masses[last] < p * total) mass += masses[last++];
  int32_t* end = tokens;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t token = tokens[i];
    if (bin(token) == last) *end++ = token;
    else logits[token] = bin(token) > last ? -kInfinity : logits[token];
  }
  std::sort(tokens, end,
            [=](int32_t a, int32_t b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  for (const int32_t* token = tokens; token < end; mass += weights[*token++])
    if (mass >= p * total && mass > 0) logits[*token] = -kInfinity;
  drop_below(logits, vocabulary, least);
}

// Few tokens could win with the most noise that they may have, and only they need the logarithms.
template <class T>
int64_t draw(const T* logits, int64_t vocabulary, bool greedy, Noise noise) {
  double best = -kInfinity;
  int64_t winner = 0;
  for (int64_t at = 0; at < vocabulary; at += kLanes) {
    const f32v values = load(logits + at, vocabulary - at);
    if (reduce_max(values) + double(greedy ? 0 : Noise::kGreatest) <= best) continue;
    const f32v bounds = greedy ? f32v{} : noise.bounds(at);
    if (reduce_max(values + bounds) < float(best)) continue;
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, vocabulary - at); ++lane) {
      if (double(values[lane]) + bounds[lane] <= best) continue;
      const double score = values[lane] + (greedy ? 0 : noise.of(at + lane));
      if (score > best) best = score, winner = at + lane;
    }
  }
  return winner;
}

}  // namespace

// In place, on logits [rows, vocabulary]: top-k, and then top-p among what it kept. Either may be null.
QMOE_EXPORT int qmoe_truncate(float* logits, int64_t rows, int64_t stride, int64_t vocabulary,
                              const int32_t* k, const float* p) {
  return guarded([&] {
    const int64_t padded = round_up(vocabulary, kLanes), threads = rows > 1 ? omp_get_max_threads() : 1;
    const Buffer<float> floats(threads * padded);
    const Buffer<int32_t> tokens(threads * padded);
#pragma omp parallel for schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t own = omp_get_thread_num() * padded;
      if (k && k[row] > 0 && k[row] < vocabulary)
        keep_top_k(logits + row * stride, vocabulary, k[row], floats.get() + own);
      if (p && p[row] < 1)
        keep_top_p(logits + row * stride, vocabulary, p[row], floats.get() + own, tokens.get() + own);
    }
  });
}

QMOE_EXPORT int qmoe_sample(DType dtype, const void* logits, int64_t rows, int64_t stride, int64_t vocabulary,
                            const bool* greedy, const int64_t* seeds, const int64_t* positions,
                            int64_t* tokens) {
  with_float_type(dtype, [&]<class T>(T) {
#pragma omp parallel for schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; ++row)
      tokens[row] = draw(static_cast<const T*>(logits) + row * stride, vocabulary, greedy[row],
                         Noise(seeds[row], positions[row]));
  });
  return 0;
}

}  // namespace qmoe

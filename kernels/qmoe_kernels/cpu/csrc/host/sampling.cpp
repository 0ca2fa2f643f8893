// Draws a token from each row of logits, as the greatest of logit plus Gumbel noise.
//
// A token's noise is a hash of the seed, the position and the token, so a draw does not depend on the batch,
// and a rounding error in the logits changes it only in a near tie.
#include <cmath>
#include <limits>
#include <numbers>

#include "simd.h"

namespace qmoe {
namespace {

// SplitMix64: the output at `index` of the stream `key`.
uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Noise is -ln(-ln(1 - u)) for u = bits / 2^64. That is at most -ln u, which the leading zeros of the bits
// bound: few tokens can win even then, and only they need the logarithms.
double noise_bound(uint64_t bits) { return (std::countl_zero(bits) + 1) * std::numbers::ln2; }
double noise(uint64_t bits) { return -std::log(-std::log1p(-double(bits) * 0x1p-64)); }

template <class T>
int64_t draw(const T* logits, int64_t vocabulary, bool greedy, uint64_t key) {
  const double greatest_noise = greedy ? 0 : noise_bound(0);
  double best = -std::numeric_limits<double>::infinity();
  int64_t winner = 0;
  for (int64_t at = 0; at < vocabulary; at += kLanes) {
    const f32v values = load(logits + at, vocabulary - at);
    if (reduce_max(values) + greatest_noise <= best) continue;
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, vocabulary - at); ++lane) {
      double score = values[lane];
      if (!greedy) {
        const uint64_t bits = random_bits(key, at + lane) | 1;
        if (score + noise_bound(bits) <= best) continue;
        score += noise(bits);
      }
      if (score > best) best = score, winner = at + lane;
    }
  }
  return winner;
}

}  // namespace

QMOE_EXPORT int qmoe_sample(DType dtype, const void* logits, int64_t rows, int64_t stride, int64_t vocabulary,
                            const bool* greedy, const int64_t* seeds, const int64_t* positions,
                            int64_t* tokens) {
  with_float_type(dtype, [&]<class T>(T) {
#pragma omp parallel for schedule(dynamic) if (rows > 1)
    for (int64_t row = 0; row < rows; ++row) {
      const uint64_t key = random_bits(random_bits(seeds[row], 0), positions[row]);
      tokens[row] = draw(static_cast<const T*>(logits) + row * stride, vocabulary, greedy[row], key);
    }
  });
  return 0;
}

}  // namespace qmoe

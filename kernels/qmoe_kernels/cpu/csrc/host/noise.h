// The Gumbel noise that is added to logits, so that the greatest sum is a draw from their softmax.
//
// A token's noise is a hash of the seed, the position and the token, so a draw does not depend on the batch,
// and a rounding error in the logits changes it only in a near tie.
#pragma once

#include <cmath>
#include <numbers>

#include "simd.h"

namespace qmoe {

// SplitMix64: the output at `index` of the stream `key`, for one index or a vector of them.
template <class Index>
QMOE_INLINE Index random_bits(uint64_t key, Index index) {
  Index x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// kLanes random numbers below 2^23: the leading bits of those from `first` on.
QMOE_INLINE i32v random_lanes(uint64_t key, uint64_t first) {
  const auto lanes = __builtin_convertvector(lane_numbers(), Vector<uint64_t>);
  return __builtin_convertvector(random_bits(key, first + lanes) >> 41, i32v);
}

// A token's noise is -ln(-ln(1 - u)), for u = bits / 2^64.
class Noise {
 public:
  static constexpr float kGreatest = 65 * std::numbers::ln2;

  Noise(uint64_t seed, uint64_t position) : key_(random_bits(random_bits(seed, uint64_t{}), position)) {}

  double of(uint64_t token) const {
    return -std::log(-std::log1p(-double(random_bits(key_, token) | 1) * 0x1p-64));
  }

  // For kLanes tokens. Noise is under -ln u, which u's exponent bounds without a logarithm.
  QMOE_INLINE f32v bounds(uint64_t first) const {
    const i32v leading = random_lanes(key_, first), exponent = i32v(to_floats(leading)) >> 23;
    return leading == 0 ? splat(kGreatest) : to_floats(127 + 23 - exponent) * 0.69315f;
  }

 private:
  uint64_t key_;
};

}  // namespace qmoe

// Moving values between lanes.
#pragma once

#include <utility>

#include "simd.h"

namespace qmoe {

// Lane i of the result is lane `Pick(i)` of a's lanes followed by b's.
template <auto Pick, class V>
QMOE_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) QMOE_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, V{Pick(I)...});
#endif
  }
  (std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Each four lanes take runs of `Run` from a and b in turn, from the first or the second `Half` of theirs.
template <int Run, int Half>
constexpr int interleaved(int i) {
  return i / 4 * 4 + Half * 2 + (Run == 1 ? i % 4 / 2 : i % 2) + i / Run % 2 * kLanes;
}

// Runs of `Run` lanes come from a and b in turn: the even runs of each, or the `Odd` ones.
template <int Run, int Odd>
constexpr int exchanged(int i) {
  return (i & ~Run) + Odd * Run + (i & Run ? kLanes : 0);
}

// Swaps lane j of v[i] with lane i of v[j].
QMOE_INLINE void transpose(u32v (&v)[kLanes]) {
  QMOE_UNROLL (group, kLanes / 4) {
    u32v* four = v + 4 * group;
    const u32v a = shuffle<interleaved<1, 0>>(four[0], four[1]),
               b = shuffle<interleaved<1, 1>>(four[0], four[1]);
    const u32v c = shuffle<interleaved<1, 0>>(four[2], four[3]),
               d = shuffle<interleaved<1, 1>>(four[2], four[3]);
    four[0] = shuffle<interleaved<2, 0>>(a, c), four[1] = shuffle<interleaved<2, 1>>(a, c);
    four[2] = shuffle<interleaved<2, 0>>(b, d), four[3] = shuffle<interleaved<2, 1>>(b, d);
  }
  unroll<kLanes / 8>([&](auto level) QMOE_LAMBDA {
    constexpr int kRun = 4 << level;
    QMOE_UNROLL (i, kLanes) {
      if (i & kRun) continue;
      const u32v a = v[i], b = v[i + kRun];
      v[i] = shuffle<exchanged<kRun, 0>>(a, b), v[i + kRun] = shuffle<exchanged<kRun, 1>>(a, b);
    }
  });
}

}  // namespace qmoe

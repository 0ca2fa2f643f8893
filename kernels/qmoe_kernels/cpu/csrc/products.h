// The kinds of multiply-add. Each keeps one running sum in each vector lane. A step adds four bytes of
// weights, from that lane's row, times four bytes of one token's inputs, so `kSteps` steps cover a unit.
#pragma once

#include "format.h"
#include "integers.h"

namespace qmoe {

enum class Product : int64_t { FLOAT32, BFLOAT16, INT16, INT8 };

// VNNI's multiply-add takes several cycles, so a tile with few sums splits each and merges the parts at the
// end. Only exact sums may be split, or the result would depend on the tile.
constexpr bool kHasVnni = kLanes == 16;

// Unsigned int16 weights times signed int16 inputs, summed exactly.
class Int16Sums {
 public:
  static constexpr int kSteps = kUnit / 2;
  static constexpr bool kSplits = kHasVnni;

#if defined(QMOE_NEON)
  QMOE_INLINE void start(int32_t value) { low_ = high_ = i32v{value, 0, value, 0}; }
  QMOE_INLINE void add(i32v a, i32v b) {
    low_ = vmlal_s16(low_, vget_low_s16(i16v(a)), vget_low_s16(i16v(b)));
    high_ = vmlal_high_s16(high_, i16v(a), i16v(b));
  }
  QMOE_INLINE f32v total() const { return to_floats(vpaddq_s32(low_, high_)); }

 private:
  i32v low_, high_;
#else
  QMOE_INLINE void start(int32_t value) { sums_ = value + i32v{}; }
  QMOE_INLINE void add(i32v a, i32v b) {
#if defined(QMOE_AVX512)
    sums_ = i32v(_mm512_dpwssd_epi32(__m512i(sums_), __m512i(a), __m512i(b)));
#elif defined(QMOE_AVX2)
    // Given intrinsics, the compiler regroups the sums and runs out of registers.
    i32v sums = sums_, products;
    asm volatile("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=x"(products) : "x"(a), "x"(b));
    sums_ = sums;
#elif defined(__SSE2__)
    i32v sums = sums_;
    asm volatile("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+x"(a) : "x"(b));
    sums_ = sums;
#else
    sums_ += (i32v(u32v(a) << 16) >> 16) * (i32v(u32v(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
  }
  QMOE_INLINE void merge(Int16Sums other) { sums_ += other.sums_; }
  QMOE_INLINE f32v total() const { return to_floats(sums_); }

 private:
  i32v sums_;
#endif
};

#if defined(QMOE_AVX512) || defined(QMOE_AVX2) || defined(QMOE_DOT)
#define QMOE_INT8

// Unsigned int8 weights times signed int8 inputs, summed exactly.
//
// On AVX2 a lane holds two int16 sums, for the first and the second half of each unit. They may wrap on the
// way, since the start takes the weights' zero away and leaves totals that fit.
class Int8Sums {
 public:
  static constexpr int kSteps = kUnit / 4;
  static constexpr bool kSplits = kHasVnni;

#if !defined(QMOE_AVX2)
  static constexpr int kMostBits = 6;
  static constexpr int longest_group(int) { return kMaxSpan; }
  static constexpr int32_t starting_at(int32_t first, int32_t second) { return first + second; }
  QMOE_INLINE void add(i32v a, i32v b) {
#if defined(QMOE_DOT)
    sums_ = vdotq_s32(sums_, int8x16_t(a), int8x16_t(b));  // The weights are below 128.
#else
    sums_ = i32v(_mm512_dpbusd_epi32(__m512i(sums_), __m512i(a), __m512i(b)));
#endif
  }
  QMOE_INLINE void merge(Int8Sums other) { sums_ += other.sums_; }
  QMOE_INLINE f32v total() const { return to_floats(sums_); }
#else
  static constexpr int kMostBits = 5;  // Wider weights need such short groups that int16 is as fast.
  // For weights no further than `zero` from their zero.
  static constexpr int longest_group(int zero) { return 2 * (32767 / (127 * zero)); }
  static constexpr int32_t starting_at(int32_t first, int32_t second) {
    return (first & 0xffff) | second << 16;
  }
  QMOE_INLINE void add(i32v a, i32v b) {
    i32v sums = sums_, products;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=x"(products) : "x"(a), "x"(b));
    sums_ = sums;
  }
  QMOE_INLINE f32v total() const {
    return to_floats(i32v(_mm256_madd_epi16(__m256i(sums_), _mm256_set1_epi16(1))));
  }
#endif
  QMOE_INLINE void start(int32_t value) { sums_ = value + i32v{}; }

 private:
  i32v sums_;
};
#endif

class Float32Sums {
 public:
  static constexpr int kSteps = kUnit;
  static constexpr bool kSplits = false;

  QMOE_INLINE void start(int32_t) { sums_ = f32v{}; }
  QMOE_INLINE void add(i32v a, i32v b) { sums_ = fma(f32v(a), f32v(b), sums_); }
  QMOE_INLINE f32v total() const { return sums_; }

 protected:
  f32v sums_;
};

#if defined(QMOE_BF16)
// Exact products of bfloat16 pairs, summed in float32. Subnormal numbers count as zero.
struct Bfloat16Sums : Float32Sums {
  static constexpr int kSteps = kUnit / 2;

  QMOE_INLINE void add(i32v a, i32v b) { sums_ = _mm512_dpbf16_ps(sums_, __m512bh(a), __m512bh(b)); }
};
#endif

}  // namespace qmoe

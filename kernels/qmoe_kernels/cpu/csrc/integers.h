// The integer vector operations that the matrix kernels need from each instruction set.
#pragma once

#include "simd.h"

namespace qmoe {

using u16v = Vector<uint16_t, 2 * kLanes>;
using i16v = Vector<int16_t, 2 * kLanes>;
using u8v = Vector<uint8_t, 4 * kLanes>;

// kLanes bytes, one to a lane.
QMOE_INLINE u32v load_bytes(const char* from) {
#if defined(QMOE_AVX512)
  return u32v(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(QMOE_AVX2)
  return u32v(_mm256_cvtepu8_epi32(__m128i{read<int64_t>(from), 0}));
#else
  return __builtin_convertvector(read<Vector<uint8_t> >(from), u32v);
#endif
}

// kLanes bytes, sign-extended to 16 bits.
QMOE_INLINE u16h load_signed_bytes(const char* from) {
#if defined(QMOE_AVX512)
  return u16h(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(QMOE_AVX2)
  return u16h(_mm_cvtepi8_epi16(__m128i{read<int64_t>(from), 0}));
#else
  return __builtin_convertvector(read<Vector<int8_t> >(from), u16h);
#endif
}

// 2 * kLanes bytes, two to a lane.
QMOE_INLINE u16v load_byte_pairs(const char* from) {
#if defined(QMOE_AVX512)
  return u16v(_mm512_cvtepu8_epi16(read<__m256i>(from)));
#elif defined(QMOE_AVX2)
  return u16v(_mm256_cvtepu8_epi16(read<__m128i>(from)));
#else
  return __builtin_convertvector((read<Vector<uint8_t, 2 * kLanes> >(from)), u16v);
#endif
}

constexpr int kE2M1Zero = 12;

// kE2M1Zero plus twice the value of each E2M1 code, which is a whole number from 0 to 24.
QMOE_INLINE u8v e2m1_levels(u8v codes) {
#if defined(QMOE_AVX512) || defined(QMOE_AVX2) || defined(QMOE_NEON)
#define QMOE_LEVELS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
#endif
#if defined(QMOE_AVX512)
  return u8v(
      _mm512_shuffle_epi8(__m512i(u8v{QMOE_LEVELS, QMOE_LEVELS, QMOE_LEVELS, QMOE_LEVELS}), __m512i(codes)));
#elif defined(QMOE_AVX2)
  return u8v(_mm256_shuffle_epi8(__m256i(u8v{QMOE_LEVELS, QMOE_LEVELS}), __m256i(codes)));
#elif defined(QMOE_NEON)
  return vqtbl1q_u8(u8v{QMOE_LEVELS}, codes);
#else
  const u8v size = codes & 7, twice = size < 5 ? size : size < 7 ? size + size - 4 : 12 + u8v{};
  return codes < 8 ? kE2M1Zero + twice : kE2M1Zero - twice;
#endif
}

// Hides where a pointer or an index came from. The compiler then addresses by small constants from it, and
// does not keep a separate offset for each load on the stack.
template <class T>
QMOE_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// Exact running sums, one for each lane, of products of int16 pairs.
class PairSums {
 public:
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
  QMOE_INLINE f32v total() const { return to_floats(sums_); }

 private:
  i32v sums_;
#endif
};

}  // namespace qmoe

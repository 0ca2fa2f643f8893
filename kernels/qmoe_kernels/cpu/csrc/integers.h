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

#if defined(QMOE_AVX512)
// The low byte of each of 16 lanes.
QMOE_INLINE __m128i low_bytes(const i32v (&v)[1]) { return _mm512_cvtepi32_epi8(__m512i(v[0])); }

QMOE_INLINE int count_above(f32v v, float limit) {
  return std::popcount(unsigned(_mm512_cmp_ps_mask(v, splat(limit), _CMP_GT_OQ)));
}
#elif defined(QMOE_AVX2)
QMOE_INLINE __m128i low_bytes(const i32v (&v)[2]) {
  const __m256i words = _mm256_packus_epi32(__m256i(v[0] & 0xff), __m256i(v[1] & 0xff));
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  return _mm_shuffle_epi32(bytes, 0b11'01'10'00);
}

QMOE_INLINE int count_above(f32v v, float limit) {
  return std::popcount(unsigned(_mm256_movemask_ps(f32v(v > limit))));
}
#else
QMOE_INLINE int count_above(f32v v, float limit) { return -reduce_sum(v > limit); }
#endif

// Sixteen signed bytes. `reorder` gives bytes[order[i]], and `sum_halves` the sums of each eight, plus 1024.
#if defined(QMOE_AVX512) || defined(QMOE_AVX2)
using Bytes = __m128i;
QMOE_INLINE Bytes reorder(Bytes bytes, Bytes order) { return _mm_shuffle_epi8(bytes, order); }
QMOE_INLINE auto sum_halves(Bytes bytes) { return _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), Bytes{}); }
#elif defined(QMOE_DOT)
using Bytes = uint8x16_t;
QMOE_INLINE Bytes reorder(Bytes bytes, Bytes order) { return vqtbl1q_u8(bytes, order); }
QMOE_INLINE auto sum_halves(Bytes bytes) { return vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(bytes ^ 0x80))); }
QMOE_INLINE Bytes low_bytes(const i32v (&v)[4]) {
  return vuzp1q_u8(Bytes(vuzp1q_u16(u16v(v[0]), u16v(v[1]))), Bytes(vuzp1q_u16(u16v(v[2]), u16v(v[3]))));
}
#endif

// The low byte of each int16 of `low`, under the high byte of that of `high`.
QMOE_INLINE u16v join_bytes(u16v low, u16v high) {
#if defined(QMOE_AVX2)
  return u16v(_mm256_blendv_epi8(__m256i(high), __m256i(low), _mm256_set1_epi16(0xff)));
#else
  return (low & 0xff) | (high & 0xff00);
#endif
}

constexpr int kE2M1Zero = 12;

// kE2M1Zero plus twice the value of the E2M1 code in the low half of each byte: a whole number from 0 to 24.
QMOE_INLINE u8v e2m1_levels(u16v bytes) {
  [[maybe_unused]] const u8v codes = u8v(bytes) & 15;
#if defined(QMOE_AVX512) || defined(QMOE_AVX2) || defined(QMOE_NEON)
#define QMOE_LEVELS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
#endif
#if defined(QMOE_BF16)
  return u8v(_mm512_permutexvar_epi8(__m512i(bytes),
                                     __m512i(u8v{QMOE_LEVELS, QMOE_LEVELS, QMOE_LEVELS, QMOE_LEVELS})));
#elif defined(QMOE_AVX512)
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

}  // namespace qmoe

// The AVX-512 intrinsics that the kernels use, lane by lane, as Intel's intrinsics guide defines them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

template <class Out, class In>
[[gnu::noinline]] __m512i extend(const void* narrow) {
  In from[64 / sizeof(Out)];
  Out to[64 / sizeof(Out)];
  std::memcpy(from, narrow, sizeof from);
  for (size_t i = 0; i < 64 / sizeof(Out); ++i) to[i] = from[i];
  __m512i result;
  std::memcpy(&result, to, sizeof result);
  return result;
}

inline __m512i cvtepu8_epi16(__m256i v) { return extend<uint16_t, uint8_t>(&v); }
inline __m512i cvtepu8_epi32(__m128i v) { return extend<uint32_t, uint8_t>(&v); }
inline __m512i cvtepu16_epi32(__m256i v) { return extend<uint32_t, uint16_t>(&v); }

[[gnu::noinline]] inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

[[gnu::noinline]] inline __m512 cvtph_ps(__m256i v) {
  __m512 result{};
  for (int i = 0; i < 16; ++i) result[i] = _cvtsh_ss(__v16hu(v)[i]);
  return result;
}

[[gnu::noinline]] inline __m256i cvtps_ph(__m512 v) {
  __v16hu result{};
  for (int i = 0; i < 16; ++i) result[i] = _cvtss_sh(v[i], _MM_FROUND_TO_NEAREST_INT);
  return __m256i(result);
}

[[gnu::noinline]] inline __m512i shuffle_epi8(__m512i table, __m512i indices) {
  __v64qu result{};
  for (int i = 0; i < 64; ++i) {
    const int index = __v64qu(indices)[i];
    result[i] = index & 0x80 ? 0 : __v64qu(table)[i / 16 * 16 + index % 16];
  }
  return __m512i(result);
}

[[gnu::noinline]] inline __m512i dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  __v16su result = __v16su(sums);
  for (int i = 0; i < 32; ++i) result[i / 2] += __v32hi(a)[i] * __v32hi(b)[i];
  return __m512i(result);
}

[[gnu::noinline]] inline __m512i dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  __v16su result = __v16su(sums);
  for (int i = 0; i < 64; ++i) result[i / 4] += __v64qu(a)[i] * int8_t(__v64qu(b)[i]);
  return __m512i(result);
}

[[gnu::noinline]] inline __m128i cvtepi32_epi8(__m512i v) {
  __v16qu result{};
  for (int i = 0; i < 16; ++i) result[i] = __v16su(v)[i];
  return __m128i(result);
}

[[gnu::noinline]] inline __mmask16 greater_mask(__m512 a, __m512 b) {
  __mmask16 result = 0;
  for (int i = 0; i < 16; ++i) result |= (a[i] > b[i]) << i;
  return result;
}

// The odd pair first. The instruction also takes subnormal numbers for zero.
[[gnu::noinline]] inline __m512 dpbf16_ps(__m512 sums, __m512i a, __m512i b) {
  sums = fmadd_ps(__m512(__v16su(a) & 0xffff0000), __m512(__v16su(b) & 0xffff0000), sums);
  return fmadd_ps(__m512(__v16su(a) << 16), __m512(__v16su(b) << 16), sums);
}

// To nearest even. The instruction also takes subnormal numbers for zero.
[[gnu::noinline]] inline __m512i cvtne2ps_pbh(__m512 high, __m512 low) {
  __v32hu result{};
  for (int i = 0; i < 32; ++i) {
    const __m512 from = i < 16 ? low : high;
    const uint32_t bits = __v16su(from)[i % 16];
    result[i] = from[i % 16] == from[i % 16] ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
  }
  return __m512i(result);
}

[[gnu::noinline]] inline __m512i permutexvar_epi64(__m512i indices, __m512i table) {
  for (int i = 0; i < 8; ++i) indices[i] = table[indices[i] & 7];
  return indices;
}

[[gnu::noinline]] inline __m512i permutex2var_epi8(__m512i low, __m512i indices, __m512i high) {
  __v64qu result = __v64qu(indices);
  for (int i = 0; i < 64; ++i) result[i] = __v64qu(result[i] & 64 ? high : low)[result[i] & 63];
  return __m512i(result);
}

[[gnu::noinline]] inline __m512i unpack_epi8(__m512i a, __m512i b, int from) {
  __v64qu result{};
  for (int i = 0; i < 64; ++i) result[i] = __v64qu(i % 2 ? b : a)[i / 16 * 16 + from + i % 16 / 2];
  return __m512i(result);
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#undef _mm512_cmp_ps_mask
#define _mm512_cvtepu8_epi16 emulated::cvtepu8_epi16
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(v, rounding) emulated::cvtps_ph(v)
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_dpwssd_epi32 emulated::dpwssd_epi32
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define _mm512_cmp_ps_mask(a, b, greater) emulated::greater_mask(a, b)
#define _mm512_dpbf16_ps(sums, a, b) emulated::dpbf16_ps(sums, __m512i(a), __m512i(b))
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_permutexvar_epi64 emulated::permutexvar_epi64
#define _mm512_permutexvar_epi8(indices, table) emulated::permutex2var_epi8(table, indices, table)
#define _mm512_permutex2var_epi8 emulated::permutex2var_epi8
#define _mm512_unpacklo_epi8(a, b) emulated::unpack_epi8(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) emulated::unpack_epi8(a, b, 8)

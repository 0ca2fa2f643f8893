// Vectors as wide as the instruction set being compiled for. Arithmetic, comparisons, `a ? b : c` and
// indexing come from the compiler's vector extensions; this file adds what they lack.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

#include "abi.h"

#if defined(QMOE_INTRINSICS)
#include QMOE_INTRINSICS  // Tests supply an emulation of an instruction set that their CPU lacks.
#elif defined(QMOE_NEON)
#include <arm_neon.h>
#elif defined(QMOE_AVX2) || defined(QMOE_AVX512)
#pragma GCC diagnostic push  // GCC 12 warns about its own AVX-512 headers.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace qmoe {

#if defined(QMOE_AVX512)
constexpr int kLanes = 16;
#elif defined(QMOE_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int N = kLanes>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;
using f32v = Vector<float>;
using i32v = Vector<int32_t>;
using u32v = Vector<uint32_t>;
using u16h = Vector<uint16_t>;  // half a register

template <class T>
QMOE_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QMOE_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// A loop that is unrolled early enough for arrays of vectors indexed by `i` to live in registers.
#define QMOE_UNROLL(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < int(count); ++i)

// Calls `body` with each integral constant below N.
template <int N, class Body>
QMOE_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) QMOE_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }
  (std::make_integer_sequence<int, N>{});
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// 0, 1, 2 and so on.
QMOE_INLINE i32v lane_numbers() {
  i32v lanes;
  QMOE_UNROLL (i, kLanes) lanes[i] = i;
  return lanes;
}

QMOE_INLINE f32v splat(float value) { return value - f32v{}; }
QMOE_INLINE f32v to_floats(i32v v) { return __builtin_convertvector(v, f32v); }
QMOE_INLINE f32v abs(f32v v) { return f32v(u32v(v) & 0x7fffffffu); }
// Where either is NaN, both give `b`.
QMOE_INLINE f32v max(f32v a, f32v b) { return a > b ? a : b; }
QMOE_INLINE f32v min(f32v a, f32v b) { return a < b ? a : b; }

// a * b + c
QMOE_INLINE f32v fma(f32v a, f32v b, f32v c) {
#if defined(QMOE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(QMOE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(QMOE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The nearest integer, ties to even, for |v| < 2^22.
QMOE_INLINE f32v round(f32v v) { return (v + 0x1.8p23f) - 0x1.8p23f; }

// Combines the lanes pairwise.
template <class V, class Combine>
QMOE_INLINE auto reduce(V v, Combine combine) {
  using T = std::remove_reference_t<decltype(v[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    return combine(T(v[0]), T(v[1]));
  } else {
    struct Halves {
      Vector<T, kHalf> low, high;
    };
    const auto halves = read<Halves>(&v);
    return reduce(combine(halves.low, halves.high), combine);
  }
}

template <class V>
QMOE_INLINE auto reduce_sum(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

template <class V>
QMOE_INLINE auto reduce_max(V v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

QMOE_INLINE u32v widen(u16h v) {
#if defined(QMOE_AVX512)
  return u32v(_mm512_cvtepu16_epi32(__m256i(v)));
#elif defined(QMOE_AVX2)
  return u32v(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, u32v);
#endif
}

QMOE_INLINE f32v from_f16(u16h v) {
#if defined(QMOE_AVX512)
  return _mm512_cvtph_ps(__m256i(v));
#elif defined(QMOE_AVX2)
  return _mm256_cvtph_ps(__m128i(v));
#elif defined(QMOE_NEON)
  return vcvt_f32_f16(float16x4_t(v));
#else
  const u32v bits = widen(v), size = bits & 0x7fff;
  const u32v normal = (size << 13) + (112u << 23), subnormal = u32v(to_floats(i32v(size)) * 0x1p-24f);
  const u32v value = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return f32v(value | (bits & 0x8000) << 16);
#endif
}

QMOE_INLINE u16h to_f16(f32v v) {
#if defined(QMOE_AVX512)
  return u16h(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(QMOE_AVX2)
  return u16h(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(QMOE_NEON)
  return u16h(vcvt_f16_f32(v));
#else
  const u32v size = u32v(abs(v));
  const u32v normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const u32v subnormal = u32v(abs(v) + 0.5f) & 0x7ff;  // Adding 0.5 rounds to a multiple of 2^-24.
  const u32v special = size > 0x7f800000 ? 0x7e00 + u32v{} : 0x7c00 + u32v{};
  const u32v value = size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : special;
  return __builtin_convertvector(value | (u32v(v) >> 16 & 0x8000), u16h);
#endif
}

// kLanes values, at any alignment. Stores round to nearest even.
QMOE_INLINE f32v load(const float* from) { return read<f32v>(from); }
QMOE_INLINE f32v load(const bf16* from) { return f32v(widen(read<u16h>(from)) << 16); }
QMOE_INLINE f32v load(const f16* from) { return from_f16(read<u16h>(from)); }
QMOE_INLINE void store(float* to, f32v v) { write(to, v); }
QMOE_INLINE void store(f16* to, f32v v) { write(to, to_f16(v)); }
QMOE_INLINE void store(bf16* to, f32v v) {
  const u32v bits = u32v(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v == v ? rounded : 0x7fc0 + u32v{}, u16h));
}

// The same for the first `count` values, if those are fewer than kLanes. Other lanes load as zero.
template <class T>
QMOE_INLINE f32v load(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return load(from);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

template <class T>
QMOE_INLINE void store(T* to, f32v v, int64_t count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  T padded[kLanes];
  store(padded, v);
  for (int64_t i = 0; i < count; ++i) to[i] = padded[i];
}

// Writes `count` floats as `dtype`, from element `index` of `out` onward.
inline void store_as(DType dtype, void* out, int64_t index, const float* values, int64_t count) {
  with_float_type(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; i += kLanes)
      store(static_cast<T*>(out) + index + i, load(values + i, count - i), count - i);
  });
}

template <class T>
QMOE_INLINE float to_float(T value) {
  const T padded[kLanes] = {value};
  return load(padded)[0];
}

// e^x to about one unit in the last place; zero below -87 and infinite above 88.
QMOE_INLINE f32v exp(f32v x) {
  const f32v shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  const f32v r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
  f32v series = splat(1.f / 5040);
  series = fma(fma(series, r, splat(1.f / 720)), r, splat(1.f / 120));
  series = fma(fma(series, r, splat(1.f / 24)), r, splat(1.f / 6));
  series = fma(fma(fma(series, r, splat(0.5f)), r, splat(1.f)), r, splat(1.f));
  const f32v power = f32v((u32v(shifted) + 127) << 23);
  return x < -87.f ? f32v{} : x > 88.f ? splat(__builtin_inff()) : series * power;
}

}  // namespace qmoe

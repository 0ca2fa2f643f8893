// How a band's codes and scales become vectors with one lane for each row.
//
// A decoder splits a unit into the steps of its `Sums`. Step s gives weights for the four bytes of input at
// `position(s)`. Callers unroll their loops, so `step` is a constant wherever it appears.
#pragma once

#include <array>

#include "products.h"

namespace qmoe {

constexpr int kBandVectors = kBand / kLanes;

// An E4M3 code whose bits are moved here in a float16 has 1 / 256 of its value, subnormals included.
constexpr uint16_t kE4M3InF16 = 0xbf80;

// A decoded weight w and scale s stand for (w - constant_zero) * s * constant_factor, plus any offset.
// Int8 sums centre every code so as not to overflow. Elsewhere a code of 0 with no offset gives exactly 0.
inline int constant_zero(const Format& format, Product product) {
  if (format.element == Element::E2M1) return kE2M1Zero;
  if (format.has_offsets() && product != Product::INT8) return 0;
  return format.element == Element::UINT ? 1 << (format.bits - 1) : 0;
}

inline float constant_factor(const Format& format) {
  const float factor = format.element == Element::E2M1 ? 0.5f : format.element == Element::E4M3 ? 256 : 1;
  return format.scale == ScaleType::E4M3 ? 256 * factor : factor;
}

template <class Kind, Element E, int Bits>
struct Decoding {
  using Sums = Kind;
  static constexpr bool kMayShift = E == Element::UINT;
  static constexpr int kBytes = kBand * kUnit * Bits / 8;
  static constexpr int kUnits = 0;  // in every span and group, if that is known
  static constexpr int position(int step) { return step; }
  static QMOE_INLINE ScaleType scale_type(const Format& format) { return format.scale; }
};

// A decoder for short spans that are all whole. Knowing their shape halves the instructions.
template <class Code, int Units, ScaleType Type = ScaleType::NONE>
struct Fixed : Code {
  static constexpr int kUnits = Units;
  static constexpr ScaleType scale_type(const Format&) { return Type; }
};

template <class Kind, Element E, int Bits>
struct Decoder;

// Step s gives codes s and 8 + s.
template <int Bits>
struct Decoder<Int16Sums, Element::UINT, Bits> : Decoding<Int16Sums, Element::UINT, Bits> {
  static QMOE_INLINE u16v line(const char* unit, int index, int vector) {
    unit += index * 4 * kBand;
    if (Bits % 2 && index == Bits / 2) return load_byte_pairs(unit + vector * 2 * kLanes);
    return read<u16v>(unit + vector * 4 * kLanes);
  }

  // Those two codes from bit `to` of each int16, with whatever lies around them.
  static QMOE_INLINE u16v unmasked(const char* unit, int step, int vector, int to) {
    const int index = step * Bits / 16, start = step * Bits % 16;
    const u16v first = line(unit, index, vector);
    const u16v codes = start < to ? first << (to - start) : first >> (start - to);
    return start + Bits > 16 ? codes | line(unit, index + 1, vector) << (16 - start + to) : codes;
  }

  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    const u16v codes = unmasked(unit, step, vector, 0);
    const bool on_top = (step + 1) * Bits % 16 == 0 || step == Int16Sums::kSteps - 1;
    return i32v(on_top ? codes : codes & uint16_t((1 << Bits) - 1));
  }
};

template <>
struct Decoder<Int16Sums, Element::E2M1, 4> : Decoding<Int16Sums, Element::E2M1, 4> {
  // One table lookup decodes codes 0 and 2 of a line, and one decodes 1 and 3.
  static constexpr int position(int step) { return (step & 4) | (step & 1) << 1 | (step & 2) >> 1; }

  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    const u16v line = Decoder<Int16Sums, Element::UINT, 4>::line(unit, step / 4, vector);
    const u16v levels = u16v(e2m1_levels(step & 2 ? line >> 4 : line));
    return i32v(step & 1 ? levels >> 8 : levels & 0xff);
  }
};

#if defined(QMOE_INT8)
// The column of a unit that is byte `byte` of step `step`. Codes that lie a byte apart share a step.
constexpr int int8_column(int bits, int step, int byte) {
  const int half = byte / 2 * kUnit / 2;
  return half + (bits == 3 || bits == 4 ? step / 2 * 4 + step % 2 + byte % 2 * 2 : step + byte % 2 * 4);
}

template <Element E, int Bits>
struct Decoder<Int8Sums, E, Bits> : Decoding<Int8Sums, E, Bits> {
  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    using Pairs = Decoder<Int16Sums, Element::UINT, Bits>;
    constexpr uint16_t kLow = (1 << Bits) - 1, kHigh = kLow << 8;
    const u16v low = Pairs::unmasked(unit, int8_column(Bits, step, 0), vector, 0);
    const u16v high = Pairs::unmasked(unit, int8_column(Bits, step, 1), vector, 8);
    const u16v codes = 8 % Bits ? (low & kLow) | (high & kHigh) : low & uint16_t(kLow | kHigh);
    return E == Element::E2M1 ? i32v(e2m1_levels(low)) : i32v(codes);
  }
};

// Four codes at a time are first parted into two bytes of two.
template <>
struct Decoder<Int8Sums, Element::UINT, 3> : Decoding<Int8Sums, Element::UINT, 3> {
  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    using Pairs = Decoder<Int16Sums, Element::UINT, 3>;
    const u16v first = Pairs::line(unit, 0, vector);
    const u16v four = step < 2 ? first : first >> 12 | Pairs::line(unit, 1, vector) << 4;
    return i32v(join_bytes(four, four << 2) >> 3 * (step % 2) & 0x0707);
  }
};
#endif

// Zen converts float16 twice as fast from memory as from a register, provided that the store is well ahead.
// So this decoder has a buffer, and its steps must be taken in order.
template <>
struct Decoder<Float32Sums, Element::E4M3, 8> : Decoding<Float32Sums, Element::E4M3, 8> {
  QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    QMOE_UNROLL (part, kBytes / sizeof(u16v)) {
      const int word = part * 2 * kLanes;
      if (vector || step != std::max(word / kBand * 2 - kLead, 0)) continue;
      const u16v codes = read<u16v>(unit + 2 * word);
      write(&halves_[0][word], u16v(i16v(codes << 8) >> 1) & kE4M3InF16);
      write(&halves_[1][word], u16v(i16v(codes) >> 1) & kE4M3InF16);
    }
    return i32v(load(opaque(halves_[0]) + step % 2 * kBytes / 2 + step / 2 * kBand + vector * kLanes));
  }

 private:
  static constexpr int kLead = 6;
  alignas(64) f16 halves_[2][kBytes / 2];
};

#if defined(QMOE_BF16)
// Two tables give the low and the high byte of 64 weights, which are two steps. Steps must be taken in order.
template <>
struct Decoder<Bfloat16Sums, Element::E4M3, 8> : Decoding<Bfloat16Sums, Element::E4M3, 8> {
  QMOE_INLINE i32v decode(const char* unit, int step, int) {
    if (step % 2) return i32v(_mm512_unpackhi_epi8(low_, high_));
    // Unpacking works within 16 bytes, so each 16 get 8 codes of both steps.
    const __m512i codes =
        _mm512_permutexvar_epi64(__m512i{0, 4, 1, 5, 2, 6, 3, 7}, read<__m512i>(unit + 32 * step));
    low_ = look_up(kLow.data(), codes);
    high_ = look_up(kHigh.data(), codes) | (codes & __m512i(0x80 + u8v{}));
    return i32v(_mm512_unpacklo_epi8(low_, high_));
  }

 private:
  static QMOE_INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(read<__m512i>(table), codes, read<__m512i>(table + 64));
  }

  // One byte of each code's value over 256, as a float32.
  static constexpr auto kTable = [](int byte) {
    std::array<uint8_t, 128> table{};
    for (int code = 0; code < 128; ++code) {
      const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      table[code] = std::bit_cast<uint32_t>(steps * 0x1p-17f) >> 8 * byte;
    }
    return table;
  };
  alignas(64) static constexpr std::array<uint8_t, 128> kLow = kTable(2), kHigh = kTable(3);
  __m512i low_, high_;
};
#endif

// Reads what another decoder gave, from a buffer.
template <class Kind>
struct Decoded : Decoding<Kind, std::is_base_of_v<Float32Sums, Kind> ? Element::E4M3 : Element::UINT,
                          32 * Kind::kSteps / kUnit> {
  static constexpr int offset(int position, int vector) { return (position * kBand + vector * kLanes) * 4; }

  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    return read<i32v>(unit + offset(step, vector));
  }
};

// The scales or offsets of kLanes rows from `row`.
template <ScaleType Type>
QMOE_INLINE f32v load_scales(const char* header, int row) {
  if (Type == ScaleType::F32) return load(reinterpret_cast<const float*>(header) + row);
  if (Type == ScaleType::BF16) return load(reinterpret_cast<const bf16*>(header) + row);
  if (Type == ScaleType::F16) return load(reinterpret_cast<const f16*>(header) + row);
  if (Type == ScaleType::E4M3) return from_f16(load_signed_bytes(header + row) << 7 & kE4M3InF16);
  if (Type == ScaleType::NONE) return splat(1);
  const i32v bits = i32v(load_bytes(header + row) << 23), least = (1 << 22) + i32v{};
  return f32v(bits > least ? bits : least);  // E8M0's code 0 is 2^-127, a subnormal.
}

// The scales or offsets of V vectors of rows, whose bands are `stride` bytes apart.
template <int V, ScaleType Type = ScaleType::F32>
QMOE_INLINE void decode_scales(ScaleType type, const char* header, int64_t stride, f32v (&out)[V]) {
  if constexpr (Type != ScaleType::NONE)
    if (type != Type)
      return decode_scales<V, ScaleType{static_cast<int64_t>(Type) + 1}>(type, header, stride, out);
  QMOE_UNROLL (v, V)
    out[v] = load_scales<Type>(header + v / kBandVectors * stride, v % kBandVectors * kLanes);
}

}  // namespace qmoe

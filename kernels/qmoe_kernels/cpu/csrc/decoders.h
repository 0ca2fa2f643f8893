// How a band's codes and scales become vectors with one lane for each row.
//
// A decoder splits a unit into steps. Step s gives weights for the four bytes of input at `position(s)`:
// a pair of int16, or one float. Callers unroll their loops, so `step` is a constant wherever it appears.
#pragma once

#include "format.h"
#include "integers.h"

namespace qmoe {

constexpr int kBandVectors = kBand / kLanes;

struct IntegerSteps {
  using Steps = IntegerSteps;
  using Input = int32_t;
  using Weights = i32v;
  using Sums = PairSums;
  static constexpr bool kMayShift = true;
  static constexpr int kSteps = kUnit / 2;
  static constexpr int position(int step) { return step; }
};

struct FloatSteps {
  using Steps = FloatSteps;
  using Input = float;
  using Weights = f32v;
  struct Sums {
    f32v sums;
    QMOE_INLINE void start(int32_t) { sums = f32v{}; }
    QMOE_INLINE void add(f32v a, f32v b) { sums = fma(a, b, sums); }
    QMOE_INLINE f32v total() const { return sums; }
  };
  static constexpr bool kMayShift = false;
  static constexpr int kSteps = kUnit;
  static constexpr int position(int step) { return step; }
};

// An E4M3 code whose bits are moved here in a float16 has 1 / 256 of its value, subnormals included.
constexpr uint16_t kE4M3InF16 = 0xbf80;

// A decoded weight w and scale s stand for (w - constant_zero) * s * constant_factor.
inline int constant_zero(const Format& format) {
  if (format.element == Element::E2M1) return kE2M1Zero;
  return format.shift == Shift::SYMMETRIC ? 1 << (format.bits - 1) : 0;
}

inline float constant_factor(const Format& format) {
  const float factor = format.element == Element::E2M1 ? 0.5f : format.element == Element::E4M3 ? 256 : 1;
  return format.scale == ScaleType::E4M3 ? 256 * factor : factor;
}

template <Element E, int Bits>
struct Decoder;

template <int Bits>
struct Decoder<Element::UINT, Bits> : IntegerSteps {
  static constexpr int kBytes = kBand * kUnit * Bits / 8;

  static QMOE_INLINE u16v line(const char* unit, int index, int vector) {
    unit += index * 4 * kBand;
    if (Bits % 2 && index == Bits / 2) return load_byte_pairs(unit + vector * 2 * kLanes);
    return read<u16v>(unit + vector * 4 * kLanes);
  }

  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    const int index = step * Bits / 16, start = step * Bits % 16;
    u16v codes = line(unit, index, vector) >> start;
    if (start + Bits > 16) codes |= line(unit, index + 1, vector) << (16 - start);
    if (start + Bits != 16 && step != kSteps - 1) codes &= uint16_t((1 << Bits) - 1);
    return i32v(codes);
  }
};

template <>
struct Decoder<Element::E2M1, 4> : IntegerSteps {
  static constexpr bool kMayShift = false;
  static constexpr int kBytes = kBand * kUnit / 2;

  // One table lookup decodes codes 0 and 2 of a line, and one decodes 1 and 3.
  static constexpr int position(int step) { return (step & 4) | (step & 1) << 1 | (step & 2) >> 1; }

  static QMOE_INLINE i32v decode(const char* unit, int step, int vector) {
    const u16v line = Decoder<Element::UINT, 4>::line(unit, step / 4, vector);
    const u16v levels = u16v(e2m1_levels(u8v((step & 2 ? line >> 4 : line) & 0x0f0f)));
    return i32v(step & 1 ? levels >> 8 : levels & 0xff);
  }
};

// Zen converts float16 twice as fast from memory as from a register, provided that the store is well ahead.
// So this decoder has a buffer, and its steps must be taken in order.
template <>
struct Decoder<Element::E4M3, 8> : FloatSteps {
  static constexpr int kBytes = kBand * kUnit;

  QMOE_INLINE f32v decode(const char* unit, int step, int vector) {
    QMOE_UNROLL (part, kBytes / sizeof(u16v)) {
      const int word = part * 2 * kLanes;
      if (vector || step != std::max(word / kBand * 2 - kLead, 0)) continue;
      const u16v codes = read<u16v>(unit + 2 * word);
      write(&halves_[0][word], u16v(i16v(codes << 8) >> 1) & kE4M3InF16);
      write(&halves_[1][word], u16v(i16v(codes) >> 1) & kE4M3InF16);
    }
    return load(opaque(halves_[0]) + step % 2 * kBytes / 2 + step / 2 * kBand + vector * kLanes);
  }

 private:
  static constexpr int kLead = 6;
  alignas(64) f16 halves_[2][kBytes / 2];
};

// Reads what another decoder gave, from a buffer.
template <class Kind>
struct Decoded : Kind {
  static constexpr int kBytes = Kind::kSteps * kBand * 4;

  static constexpr int offset(int position, int vector) { return (position * kBand + vector * kLanes) * 4; }

  static QMOE_INLINE auto decode(const char* unit, int step, int vector) {
    return read<typename Kind::Weights>(unit + offset(step, vector));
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

// Writes the scales or offsets of B bands, `stride` bytes apart, as floats.
template <int B, ScaleType Type = ScaleType::F32>
QMOE_INLINE void decode_scales(ScaleType type, const char* header, int64_t stride, float* out) {
  if constexpr (Type != ScaleType::NONE)
    if (type != Type)
      return decode_scales<B, ScaleType{static_cast<int64_t>(Type) + 1}>(type, header, stride, out);
  QMOE_UNROLL (v, B * kBandVectors) {
    store(out + v * kLanes, load_scales<Type>(header + v / kBandVectors * stride, v % kBandVectors * kLanes));
  }
}

}  // namespace qmoe

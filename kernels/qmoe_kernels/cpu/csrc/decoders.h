// How codes and scales become vectors with one lane for each row.
//
// A decoder splits a unit into steps. Step s gives weights for the four bytes of input at `position(s)`:
// a pair of int16, or one float.
#pragma once

#include "format.h"
#include "integers.h"

namespace qmoe {

struct IntegerSteps {
  using Input = int32_t;
  using Weights = i32v;
  using Sums = PairSums;
  static constexpr int kSteps = kUnit / 2;
  static constexpr int position(int step) { return step; }
};

struct FloatSteps {
  using Input = float;
  using Weights = f32v;
  struct Sums {
    f32v sums;
    Sums() = default;
    QMOE_INLINE explicit Sums(int32_t) : sums{} {}
    QMOE_INLINE void add(f32v a, f32v b) { sums = fma(a, b, sums); }
    QMOE_INLINE f32v total() const { return sums; }
  };
  static constexpr int kSteps = kUnit;
  static constexpr int position(int step) { return step; }
};

// An integer decoder's level l stands for (l - constant_zero) * level_size, before the block's terms.
inline int constant_zero(const Format& format) {
  if (format.element == Element::E2M1) return kE2M1Zero;
  return format.shift == Shift::SYMMETRIC ? 1 << (format.bits - 1) : 0;
}

inline float level_size(const Format& format) { return format.element == Element::E2M1 ? 0.5f : 1.f; }

template <Element E, int Bits>
struct Decoder;

template <int Bits>
struct Decoder<Element::UINT, Bits> : IntegerSteps {
  using Steps = IntegerSteps;
  static constexpr int kBytes = kPanel * kUnit * Bits / 8;

  template <int Line>
  static QMOE_INLINE u16v line(const char* unit, int row) {
    if constexpr (Line == Bits / 2) return load_byte_pairs(unit + Line * 4 * kPanel + row * 2);
    else return read<u16v>(unit + Line * 4 * kPanel + row * 4);
  }

  template <int Step>
  static QMOE_INLINE i32v weights(const char* unit, int row, int vector) {
    constexpr int kLine = Step * Bits / 16, kStart = Step * Bits % 16;
    row += vector * kLanes;
    u16v codes = line<kLine>(unit, row) >> kStart;
    if constexpr (kStart + Bits > 16) codes |= line<kLine + 1>(unit, row) << (16 - kStart);
    if constexpr (kStart + Bits != 16 && Step != kSteps - 1) codes &= uint16_t((1 << Bits) - 1);
    return i32v(codes);
  }
};

template <>
struct Decoder<Element::E2M1, 4> : IntegerSteps {
  using Steps = IntegerSteps;
  static constexpr int kBytes = kPanel * kUnit / 2;

  // One table lookup decodes codes 0 and 2 of a line, and one decodes 1 and 3.
  static constexpr int position(int step) { return (step & 4) | (step & 1) << 1 | (step & 2) >> 1; }

  template <int Step>
  static QMOE_INLINE i32v weights(const char* unit, int row, int vector) {
    const u16v line = read<u16v>(unit + Step / 4 * 4 * kPanel + (row + vector * kLanes) * 4);
    const u16v levels = u16v(e2m1_levels(u8v((Step & 2 ? line >> 4 : line) & 0x0f0f)));
    return i32v(Step & 1 ? levels >> 8 : levels & 0xff);
  }
};

// An E4M3 code, moved into a float16, has 1 / 256 of its value, subnormals included.
constexpr float kE4M3Factor = 256;

template <>
struct Decoder<Element::E4M3, 8> : FloatSteps {
  using Steps = FloatSteps;
  static constexpr int kBytes = kPanel * kUnit;

  template <int Step>
  static QMOE_INLINE f32v weights(const char* unit, int row, int vector) {
    const u16v line = read<u16v>(unit + Step / 2 * 2 * kPanel + (row + vector / 2 * 2 * kLanes) * 2);
    const u16v halves = u16v(i16v(Step % 2 ? line : line << 8) >> 1) & 0xbf80;
    return from_f16(read<u16h>(reinterpret_cast<const char*>(&halves) + vector % 2 * sizeof(u16h)));
  }
};

// Reads what another decoder gave, from a buffer.
template <class Kind>
struct Decoded : Kind {
  using Steps = Kind;
  static constexpr int kBytes = Kind::kSteps * kPanel * 4;

  static constexpr int offset(int position, int row) { return (position * kPanel + row) * 4; }

  template <int Step>
  static QMOE_INLINE typename Kind::Weights weights(const char* unit, int row, int vector) {
    return read<typename Kind::Weights>(unit + offset(Step, row + vector * kLanes));
  }
};

// `V` vectors of scales or offsets, from `row` of a header onward.
template <int V>
QMOE_INLINE void load_scales(ScaleType type, const char* header, int row, f32v (&out)[V]) {
  const auto each = [&](auto decode) QMOE_LAMBDA {
    unroll<V>([&](auto v) QMOE_LAMBDA { out[v] = decode(row + v * kLanes); });
  };
  if (type == ScaleType::BF16) {
    each([&](int at) { return load(reinterpret_cast<const bf16*>(header) + at); });
  } else if (type == ScaleType::E4M3) {
    each([&](int at) {
      const u32v code = load_bytes(header + at), size = code & 0x7f;
      const f32v value = i32v(size) < 8 ? to_floats(i32v(size)) * 0x1p-9f : f32v((size << 20) + (120u << 23));
      return f32v(u32v(value) | (code ^ size) << 24);
    });
  } else if (type == ScaleType::E8M0) {
    each([&](int at) {
      const i32v bits = i32v(load_bytes(header + at) << 23);
      return f32v(bits > 1 << 22 ? bits : (1 << 22) + i32v{});  // Code 0 is 2^-127, a subnormal.
    });
  } else if (type == ScaleType::F32) {
    each([&](int at) { return load(reinterpret_cast<const float*>(header) + at); });
  } else if (type == ScaleType::F16) {
    each([&](int at) { return load(reinterpret_cast<const f16*>(header) + at); });
  } else {
    each([](int) { return splat(1); });
  }
}

}  // namespace qmoe

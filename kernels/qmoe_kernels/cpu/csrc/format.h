// The packed layout, which is the same on every instruction set.
//
// Rows come in panels of 32, and each panel in two bands of 16. A matrix holds every panel's first band, then
// every second band: a core reads two distant streams faster than one. A band is a run of spans along K.
// A span lies inside one block. It holds a header (16 scales, then 16 offsets or zero points) and up to 8
// units of 16 codes for each row. A unit is a run of lines, each with one vector lane for each row:
//
//   integers, E2M1  The row's 16 codes are two bit streams of 8. A lane has the next 16 bits of both, so
//                   shifting and masking gives codes j and 8 + j as a pair of int16. With an odd width the
//                   last line has only 8 bits of each.
//   E4M3            A lane has the next two codes.
//
// For integers and E2M1, each of a matrix's two streams of bands ends with the powers of one half of its
// rows, such as gate or up. A column's power is the sum of its weights' squares, in proportion to the
// largest. It is one byte: the bits of a float32 from kPowerShift on, so 0 is zero and four steps double it.
//
// Float weights are not packed.
#pragma once

#include "abi.h"

namespace qmoe {

constexpr int kBand = 16;
constexpr int kPanel = 2 * kBand;
constexpr int kUnit = 16;
constexpr int kMaxSpan = 128;
constexpr int kPowerShift = 21;

enum class Element : int64_t { FLOAT, UINT, E4M3, E2M1 };
enum class ScaleType : int64_t { F32, BF16, F16, E4M3, E8M0, NONE };
enum class Shift : int64_t { NONE, OFFSET, SYMMETRIC, ZERO_POINT };

// `Format` in layout.py, which computes the sizes.
struct Format {
  Element element;
  ScaleType scale;  // for float weights, the type of the values
  Shift shift;
  int64_t bits, matrices, rows, columns;
  int64_t block_n, block_k;  // never zero
  int64_t span, scale_bytes, header_bytes, band_bytes, power_bytes;
  int64_t weight_only;  // whether int8 inputs are forbidden

  // Whether codes have their zero anywhere but in the middle.
  bool has_offsets() const { return element == Element::UINT && shift != Shift::SYMMETRIC; }
  int64_t panels() const { return ceil_div(rows, kPanel); }
  int64_t units() const { return ceil_div(columns, kUnit); }
  int64_t spans() const { return ceil_div(columns, span); }
  int64_t unit_bytes() const { return kBand * kUnit * bits / 8; }
  int64_t span_bytes() const { return header_bytes + span / kUnit * unit_bytes(); }
  int64_t stream_bytes() const { return panels() * band_bytes + power_bytes; }

  // Where the band that holds `row` starts.
  int64_t band_offset(int64_t matrix, int64_t row) const {
    return (2 * matrix + row / kBand % 2) * stream_bytes() + row / kPanel * band_bytes;
  }
  int64_t powers_offset(int64_t matrix, int half) const {
    return (2 * matrix + half + 1) * stream_bytes() - power_bytes;
  }
};

// Where byte `byte` of a row's 16 codes lies in their unit.
constexpr int place_in_unit(Element element, int bits, int row, int byte) {
  if (element == Element::E4M3) return byte / 2 * 2 * kBand + row * 2 + byte % 2;
  const int stream = byte / bits, at = byte % bits, line = at / 2 * 4 * kBand;
  return bits % 2 && at == bits - 1 ? line + row * 2 + stream : line + row * 4 + stream * 2 + at % 2;
}

// Calls `body` with the element and the width of a quantized format, as integral constants.
template <class Body>
QMOE_INLINE auto with_code(const Format& format, Body&& body) {
  const auto call = [&]<Element E, int Bits>() {
    return body(std::integral_constant<Element, E>{}, std::integral_constant<int, Bits>{});
  };
  if (format.element == Element::E4M3) return call.template operator()<Element::E4M3, 8>();
  if (format.element == Element::E2M1) return call.template operator()<Element::E2M1, 4>();
  switch (format.bits) {
    case 2: return call.template operator()<Element::UINT, 2>();
    case 3: return call.template operator()<Element::UINT, 3>();
    case 4: return call.template operator()<Element::UINT, 4>();
    case 5: return call.template operator()<Element::UINT, 5>();
    case 6: return call.template operator()<Element::UINT, 6>();
    default: return call.template operator()<Element::UINT, 8>();
  }
}

}  // namespace qmoe

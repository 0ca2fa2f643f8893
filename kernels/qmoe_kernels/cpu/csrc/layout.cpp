// Moves a weight between the layouts of `QuantizedTensor` and format.h. One routine serves both directions.
#include "format.h"
#include "simd.h"

namespace qmoe {
namespace {

// The tensors of a `QuantizedTensor`. `shifts` are its offsets or zero points.
struct Plain {
  char *codes, *scales, *shifts;
};

template <bool Packing>
QMOE_INLINE void move(char* packed, char* plain, int64_t bytes) {
  std::memcpy(Packing ? packed : plain, Packing ? plain : packed, bytes);
}

template <bool Packing, Element E, int Bits>
QMOE_INLINE void move_unit(char* unit, int row, char* codes) {
  unroll<2 * Bits>([&](auto byte) QMOE_LAMBDA {
    constexpr int kAt = E == Element::E4M3 ? byte : byte % Bits;
    if constexpr (kAt % 2 == 0)
      move<Packing>(unit + place_in_unit(E, Bits, row, byte), codes + byte,
                    E == Element::E4M3 || kAt + 1 < Bits ? 2 : 1);
  });
}

template <bool Packing>
QMOE_INLINE void move_value(char* packed, char* plain, int64_t bytes) {
  if (bytes == 4) move<Packing>(packed, plain, 4);
  else if (bytes == 2) move<Packing>(packed, plain, 2);
  else if (bytes == 1) move<Packing>(packed, plain, 1);
}

template <bool Packing, Element E, int Bits>
void move_band(const Format format, const Plain plain, int64_t matrix, int64_t first, char* band) {
  const int64_t row_bytes = ceil_div(format.columns * Bits, 8),
                across = ceil_div(format.columns, format.block_k);
  const int64_t shift_bytes = format.header_bytes / kBand - format.scale_bytes;
  const int height = std::min<int64_t>(kBand, format.rows - first);
  if (Packing && height < kBand) std::memset(band, 0, format.band_bytes);
  int64_t blocks[kBand];  // each row's first block, or -1 if another row writes it back
  for (int row = 0; row < height; ++row) {
    const bool skipped = !Packing && (first + row) % format.block_n;
    blocks[row] =
        skipped ? -1
                : (matrix * ceil_div(format.rows, format.block_n) + (first + row) / format.block_n) * across;
  }

  for (int64_t column = 0; column < format.columns; column += format.span, band += format.span_bytes()) {
    const int64_t start = column * Bits / 8, stop = std::min(row_bytes, start + format.span * Bits / 8);
    const int64_t block = column / format.block_k;
    for (int row = 0; row < height; ++row) {
      if (const int64_t at = blocks[row] + block; blocks[row] >= 0) {
        move_value<Packing>(band + row * format.scale_bytes, plain.scales + at * format.scale_bytes,
                            format.scale_bytes);
        move_value<Packing>(band + kBand * format.scale_bytes + row * shift_bytes,
                            plain.shifts + at * shift_bytes, shift_bytes);
      }
      char *codes = plain.codes + (matrix * format.rows + first + row) * row_bytes,
           *unit = band + format.header_bytes;
      int64_t byte = start;
      for (; byte + 2 * Bits <= stop; byte += 2 * Bits, unit += format.unit_bytes())
        move_unit<Packing, E, Bits>(unit, row, codes + byte);
      if (byte < stop) {
        char padded[2 * Bits] = {};
        if (Packing) std::memcpy(padded, codes + byte, stop - byte);
        move_unit<Packing, E, Bits>(unit, row, padded);
        if (!Packing) std::memcpy(codes + byte, padded, stop - byte);
      }
    }
  }
}

template <bool Packing>
void move_all(const Format& format, const Plain& plain, char* packed) {
  const auto mover =
      with_code(format, [](auto element, auto bits) { return &move_band<Packing, element, bits>; });
  const int64_t bands = 2 * format.panels(), count = format.matrices * bands;
#pragma omp parallel for if (count * format.band_bytes > 1 << 18)
  for (int64_t band = 0; band < count; ++band) {
    const int64_t matrix = band / bands, first = band % bands * kBand;
    mover(format, plain, matrix, first, packed + format.band_offset(matrix, first));
  }
}

// The kernels read E4M3 without a case for NaN, so a weight that holds one must not reach them.
void refuse_nan(const char* name, const char* codes, int64_t count) {
  using Bytes = Vector<int8_t, 4 * kLanes>;
  Bytes found{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) found |= (read<Bytes>(codes + i) & 0x7f) == 0x7f;
  for (; i < count; ++i) found[0] |= (codes[i] & 0x7f) == 0x7f;
  if (reduce_max(u32v(found)))
    throw std::invalid_argument(std::string("a weight's E4M3 ") + name + " hold NaN (byte 0x7F or 0xFF)");
}

}  // namespace

QMOE_EXPORT int qmoe_pack(const Format* format, char* packed, char* codes, char* scales, char* shifts) {
  return guarded([&] {
    if (format->element == Element::E4M3)
      refuse_nan("codes", codes, format->matrices * format->rows * format->columns);
    const int64_t blocks =
        ceil_div(format->rows, format->block_n) * ceil_div(format->columns, format->block_k);
    if (format->scale == ScaleType::E4M3) refuse_nan("scales", scales, format->matrices * blocks);
    move_all<true>(*format, {codes, scales, shifts}, packed);
  });
}

QMOE_EXPORT int qmoe_unpack(const Format* format, char* packed, char* codes, char* scales, char* shifts) {
  return guarded([&] { move_all<false>(*format, {codes, scales, shifts}, packed); });
}

}  // namespace qmoe

// Moves a weight between the layouts of `QuantizedTensor` and format.h. One routine serves both directions.
#include "layout.h"

#include "shuffles.h"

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

// The order in which a lane takes the 16-bit words of a row's units: one from each bit stream in turn.
template <int Bits>
constexpr int word_order(int i) {
  return i / Bits * Bits + i % Bits / 2 + i % 2 * (Bits / 2);
}

// Packs a whole band's leading units, a square of lanes at a time. Returns how many that was.
template <Element E, int Bits>
int64_t transpose_units(const Format& format, const char* codes, int64_t row_bytes, char* band) {
  constexpr int kLines = Bits / 2, kUnits = kLanes / kLines;
  const int64_t squares = row_bytes / sizeof(u32v), span_units = format.span / kUnit;
  char* unit = band + format.header_bytes;
  for (int64_t at = 0, in_span = 0; at < squares; ++at) {
    char* units[kUnits];
    QMOE_UNROLL (u, kUnits) {
      units[u] = unit, unit += kBand * kUnit * Bits / 8;
      if (++in_span == span_units) in_span = 0, unit += format.header_bytes;
    }
    for (int row = 0; row < kBand; row += kLanes) {
      u32v square[kLanes];
      QMOE_UNROLL (i, kLanes) {
        const char* from = codes + (row + i) * row_bytes + at * sizeof(u32v);
        const auto words = read<Vector<uint16_t, 2 * kLanes>>(from);
        __builtin_prefetch(from + kBand * row_bytes, 0, 2);
        square[i] = u32v(E == Element::E4M3 ? words : shuffle<word_order<Bits>>(words, words));
      }
      transpose(square);
      QMOE_UNROLL (i, kLanes) {
        char* line = units[i / kLines] + i % kLines * 4 * kBand;
        if constexpr (E == Element::E4M3) {
          write(line + 2 * row, __builtin_convertvector(square[i], u16h));
          write(line + 2 * (kBand + row), __builtin_convertvector(square[i] >> 16, u16h));
        } else {
          write(line + 4 * row, square[i]);
        }
      }
    }
  }
  return squares * kUnits;
}

template <bool Packing, Element E, int Bits>
void move_codes(const Format format, char* rows, int height, char* band) {
  const int64_t row_bytes = ceil_div(format.columns * Bits, 8), span_units = format.span / kUnit;
  if (Packing && height < kBand) std::memset(band, 0, format.band_bytes);
  int64_t done = 0;
  if constexpr (Packing && std::has_single_bit(unsigned(Bits)))
    if (height == kBand) done = transpose_units<E, Bits>(format, rows, row_bytes, band);

  for (int64_t span = done / span_units; span < format.spans(); done = ++span * span_units) {
    const int64_t stop = std::min(row_bytes, (span + 1) * span_units * 2 * Bits);
    char* start = band + span * format.span_bytes() + format.header_bytes +
                  (done - span * span_units) * format.unit_bytes();
    for (int row = 0; row < height; ++row) {
      char *codes = rows + row * row_bytes, *unit = start;
      int64_t byte = done * 2 * Bits;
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

// One field of a band's headers, such as the scales. `values` is the first header's, and `grid` the matrix's.
template <bool Packing>
void move_field(const Format format, char* grid, int64_t bytes, int64_t first, int height, char* values) {
  const int64_t across = ceil_div(format.columns, format.block_k), spans = format.spans(),
                span_bytes = format.span_bytes();
  unroll<3>([&](auto power) {
    constexpr int kBytes = 1 << power;
    if (Packing && bytes == kBytes && format.block_n == 1 && height == kBand && across == spans) {
      const char* plain = grid + first * across * kBytes;
      for (int64_t span = 0; span < spans; ++span, plain += kBytes) {
        QMOE_UNROLL (row, kBand)
          std::memcpy(values + span * span_bytes + row * kBytes, plain + row * across * kBytes, kBytes);
      }
      return;
    }
    for (int row = 0; bytes == kBytes && row < height; ++row) {
      if (!Packing && (first + row) % format.block_n) continue;  // Another row writes its blocks back.
      char *plain = grid + (first + row) / format.block_n * across * kBytes, *packed = values + row * kBytes;
      for (int64_t span = 0, in_block = 0; span < spans; ++span, packed += span_bytes) {
        move<Packing>(packed, plain, kBytes);
        if ((in_block += format.span) >= format.block_k) in_block = 0, plain += kBytes;
      }
    }
  });
}

template <bool Packing>
void move_all(const Format& format, const Plain& plain, char* packed) {
  const auto mover =
      with_code(format, [](auto element, auto bits) { return &move_codes<Packing, element, bits>; });
  const int64_t bands = 2 * format.panels(), count = format.matrices * bands;
  const int64_t row_bytes = ceil_div(format.columns * format.bits, 8);
  const int64_t blocks = ceil_div(format.rows, format.block_n) * ceil_div(format.columns, format.block_k);
  const int64_t scale_bytes = format.scale_bytes, shift_bytes = format.header_bytes / kBand - scale_bytes;
#pragma omp parallel for if (count * format.band_bytes > 1 << 18)
  for (int64_t job = 0; job < count; ++job) {
    const int64_t matrix = job / bands, first = job % bands * kBand;
    const int height = std::clamp<int64_t>(format.rows - first, 0, kBand);
    char* band = packed + format.band_offset(matrix, first);
    mover(format, plain.codes + (matrix * format.rows + std::min(first, format.rows)) * row_bytes, height,
          band);
    move_field<Packing>(format, plain.scales + matrix * blocks * scale_bytes, scale_bytes, first, height,
                        band);
    move_field<Packing>(format, plain.shifts + matrix * blocks * shift_bytes, shift_bytes, first, height,
                        band + kBand * scale_bytes);
  }
}

}  // namespace

void pack_codes(const Format& format, const char* codes, int height, char* band) {
  with_code(format, [&](auto element, auto bits) {
    move_codes<true, element, bits>(format, const_cast<char*>(codes), height, band);
  });
}

bool has_nan(const char* codes, int64_t count) {
  using Codes = Vector<int8_t, 4 * kLanes>;
  Codes found{};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) found |= (read<Codes>(codes + i) & 0x7f) == 0x7f;
  bool in_tail = false;
  for (; i < count; ++i) in_tail |= (codes[i] & 0x7f) == 0x7f;
  return in_tail || reduce_max(u32v(found));
}

void refuse_nan(const char* name) {
  throw std::invalid_argument(std::string("a weight's E4M3 ") + name + " hold NaN (byte 0x7F or 0xFF)");
}

QMOE_EXPORT int qmoe_pack(const Format* format, char* packed, char* codes, char* scales, char* shifts) {
  return guarded([&] {
    if (format->element == Element::E4M3 && has_nan(codes, format->matrices * format->rows * format->columns))
      refuse_nan("codes");
    const int64_t blocks =
        ceil_div(format->rows, format->block_n) * ceil_div(format->columns, format->block_k);
    if (format->scale == ScaleType::E4M3 && has_nan(scales, format->matrices * blocks)) refuse_nan("scales");
    move_all<true>(*format, {codes, scales, shifts}, packed);
  });
}

QMOE_EXPORT int qmoe_unpack(const Format* format, char* packed, char* codes, char* scales, char* shifts) {
  return guarded([&] { move_all<false>(*format, {codes, scales, shifts}, packed); });
}

}  // namespace qmoe

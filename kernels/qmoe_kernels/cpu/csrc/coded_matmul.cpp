// Products of two quantized operands, neither of them packed. The left one is decoded, which is exact, and
// each thread packs the right one a panel at a time.
#include <omp.h>

#include <cmath>

#include "decoders.h"
#include "jobs.h"
#include "layout.h"
#include "projection.h"

namespace qmoe {
namespace {

// Rows of codes. Byte scales are in the 5D layout, and float32 ones are a grid with a row for each `block_n`.
struct Coded {
  const Format& format;
  const char *codes, *scales;
  int64_t rows, block_n;
  const int64_t row_bytes = ceil_div(format.columns * format.bits, 8), across = format.spans();

  const char* codes_at(int64_t matrix, int64_t row) const {
    return codes + (matrix * rows + row) * row_bytes;
  }

  const char* scale_at(int64_t matrix, int64_t row, int64_t span) const {
    if (format.scale == ScaleType::F32)
      return scales + 4 * ((matrix * ceil_div(rows, block_n) + row / block_n) * across + span);
    return scales + ((matrix * ceil_div(rows, 128) + row / 128) * ceil_div(across, 4) + span / 4) * 512 +
           row % 32 * 16 + row % 128 / 32 * 4 + span % 4;
  }
};

constexpr auto kE4M3 = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 128; ++code) {
    const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
    values[code] = code < 127 ? steps * 0x1p-9f : NAN, values[128 + code] = code < 127 ? -values[code] : NAN;
  }
  return values;
}();
constexpr float kE2M1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

void decode_row(const Coded& a, int64_t matrix, int64_t row, float* out) {
  const Format& format = a.format;
  const auto* codes = reinterpret_cast<const uint8_t*>(a.codes_at(matrix, row));
  for (int64_t span = 0; span < a.across; ++span) {
    const char* at = a.scale_at(matrix, row, span);
    const uint32_t code = uint8_t(*at);
    const float scale = format.scale == ScaleType::F32    ? read<float>(at)
                        : format.scale == ScaleType::E4M3 ? kE4M3[code]
                        : code == 255                     ? NAN
                                      : std::bit_cast<float>(std::max(code << 23, 1u << 22));
    const int64_t start = span * format.span, stop = std::min(start + format.span, format.columns);
    if (format.element == Element::E4M3)
      for (int64_t k = start; k < stop; ++k) out[k] = kE4M3[codes[k]] * scale;
    else
      for (int64_t k = start; k < stop; k += 2)
        out[k] = kE2M1[codes[k / 2] & 15] * scale, out[k + 1] = kE2M1[codes[k / 2] >> 4] * scale;
  }
}

// Returns the name of what holds NaN, if anything does.
const char* pack_band(const Coded& b, int64_t matrix, int64_t row, char* band) {
  const Format format = b.format;
  const int height = std::clamp<int64_t>(b.rows - row, 0, kBand);
  const char* codes = b.codes_at(matrix, std::min(row, b.rows));
  pack_codes(format, codes, height, band);
  const int64_t span_bytes = format.span_bytes();
  using Words = Vector<uint32_t, kBand>;
  Vector<int8_t, kBand> nans{};
  for (int64_t span = 0; height && span < b.across; span += format.scale == ScaleType::F32 ? 1 : 4) {
    const char* at = b.scale_at(matrix, row, span);
    if (format.scale == ScaleType::F32) {
      write(band + span * span_bytes, read<uint32_t>(at) + Words{});
      continue;
    }
    Words four{};  // A row's next four scales are adjacent, and the rows 16 bytes apart.
    QMOE_UNROLL (i, kBand) four[i] = i < height ? read<uint32_t>(at + 16 * i) : 0;
    for (int64_t j = span; j < std::min(span + 4, b.across); ++j, four >>= 8) {
      const auto bytes = __builtin_convertvector(four, Vector<uint8_t, kBand>);
      nans |= (bytes & 0x7f) == 0x7f;
      write(band + j * span_bytes, bytes);
    }
  }
  if (format.element == Element::E4M3 && has_nan(codes, height * b.row_bytes)) return "codes";
  return format.scale == ScaleType::E4M3 && reduce_max(Vector<uint32_t, kBand / 4>(nans)) ? "scales"
                                                                                          : nullptr;
}

}  // namespace

// out[i] = row_scale[i] * a[i] @ b[i].T for each of the matrices of b, whose format is `of`.
QMOE_EXPORT int qmoe_coded_matmul(const Format* of, const char* a_codes, const char* a_scales,
                                  const float* row_scale, const char* b_codes, const char* b_scales,
                                  int64_t tokens, char* out, DType dtype) {
  return guarded([&] {
    Format panel = *of;
    panel.matrices = 1, panel.rows = kPanel, panel.power_bytes = 0;
    const Coded a{*of, a_codes, a_scales, tokens, 1}, b{*of, b_codes, b_scales, of->rows, of->block_n};
    const DType exact = of->scale == ScaleType::F32 ? DType::F32 : DType::BF16;
    const InputLayout layout(panel, nullptr, exact, Role::DENSE);
    const int64_t panels = of->panels(), rows = of->matrices * tokens;
    const int64_t scratch_bytes = round_up(std::max(2 * panel.band_bytes, 4 * of->columns), 64);
    const Buffer<char> prepared(rows * layout.row_bytes), scratches(omp_get_max_threads() * scratch_bytes);
    Jobs all_jobs(of->matrices * panels, panels, panels, tokens);
    std::atomic<const char*> with_nan = nullptr;

#pragma omp parallel
    {
      char* scratch = scratches.get() + omp_get_thread_num() * scratch_bytes;
#pragma omp for
      for (int64_t row = 0; row < rows; ++row) {
        decode_row(a, row / tokens, row % tokens, reinterpret_cast<float*>(scratch));
        layout.prepare(scratch, DType::F32, 0, of->columns, {}, prepared.get() + row * layout.row_bytes);
      }

      const Projection weight(panel, scratch, nullptr, nullptr, DType::F32, exact);
      weight.inputs.has_unrounded = layout.has_unrounded.load();
      Jobs::Taker jobs(all_jobs);
      while (const auto job = jobs.take())
        for (int64_t item = job.first; item < job.first + job.count; ++item) {
          const int64_t matrix = item / panels, column = item % panels * kPanel, width = of->rows - column;
          for (int band = 0; band < 2; ++band)
            if (const char* name =
                    pack_band(b, matrix, column + band * kBand, scratch + band * panel.band_bytes))
              with_nan = name;
          for_even_runs(matrix * tokens, (matrix + 1) * tokens, kMaxTokens, [&](int64_t first, int count) {
            const char* x[kMaxTokens];
            for (int m = 0; m < count; ++m) x[m] = prepared.get() + (first + m) * layout.row_bytes;
            with_float_type(dtype, [&]<class T>(T) {
              T* corner = reinterpret_cast<T*>(out) + first * of->rows + column;
              weight.multiply({}, {}, x, count, row_scale ? row_scale + first : nullptr,
                              [&](int m, int n, f32v value) {
                                if (n < width) store(corner + m * of->rows + n, value, width - n);
                              });
            });
          });
        }
    }
    if (with_nan) refuse_nan(with_nan);
  });
}

}  // namespace qmoe

// Products of two quantized operands, neither of them packed. The left one is decoded, which is exact, and
// each thread packs the right one a panel at a time. For a single row in FP8, packing would take longer than
// multiplying, so the right one is read as it lies.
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

// Float32 scales, which alone can round a value, are applied only if `whole`.
void decode_row(const Coded& a, int64_t matrix, int64_t row, float* out, bool whole = true) {
  const Format& format = a.format;
  const auto* codes = reinterpret_cast<const uint8_t*>(a.codes_at(matrix, row));
  for (int64_t span = 0; span < a.across; ++span) {
    const char* at = a.scale_at(matrix, row, span);
    const uint32_t code = uint8_t(*at);
    const float scale = format.scale == ScaleType::F32    ? (whole ? read<float>(at) : 1)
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

// Multiplies one decoded row by rows of E4M3 codes, two to a lane. So unless the CPU multiplies pairs of
// bfloat16, it keeps the even and the odd inputs of each `kStep` apart.
class RowTimesFp8 {
 public:
  static int64_t scratch_floats(const Format& format) { return 2 * round_up(format.columns, kMaxSpan); }

  RowTimesFp8(const Coded& a, const Coded& b, int64_t matrix, float* scratch)
      : a_(a), b_(b), matrix_(matrix), inputs_(scratch), scales_(scratch + scratch_floats(b.format) / 2) {
    const int64_t padded = scales_ - inputs_;
    std::fill(scales_ + b.format.columns, scales_ + padded, 0.f);
    decode_row(a, matrix, 0, scales_, false);
#if defined(QMOE_BF16)
    store_as(DType::BF16, inputs_, 0, scales_, padded);
#else
    for (int64_t k = 0; k < padded; ++k)
      inputs_[k / kStep * kStep + k % 2 * kLanes + k % kStep / 2] = scales_[k];
#endif
  }

  // Rows are taken in order.
  float times(int64_t row) {
    const char* codes = b_.codes_at(matrix_, row);
    const int64_t whole = b_.row_bytes / kRun * kRun;
    const int span_shift = std::countr_zero(uint64_t(b_.format.span));
    decode_scales_of(row);
    f32v totals[2] = {};
    u8v largest = largest_;
    const auto add = [&](u16v pairs, int64_t at) QMOE_LAMBDA {
      const u8v sizes = u8v(pairs) | 0x80;
      largest = sizes > largest ? sizes : largest;
      f32v sums[2];
      multiply(pairs, at, sums);
      QMOE_UNROLL (half, 2)
        totals[half] = fma(sums[half], splat(scales_[(at + half * kStep) >> span_shift]), totals[half]);
    };
    for (int64_t at = 0; at < whole; at += kRun) {
      __builtin_prefetch(codes + at + kPrefetchBytes);
      add(read<u16v>(codes + at), at);
    }
    if (whole < b_.row_bytes) {
      u16v padded{};
      std::memcpy(&padded, codes + whole, b_.row_bytes - whole);
      add(padded, whole);
    }
    largest_ = largest;
    return reduce_sum(totals[0] + totals[1]) * constant_factor(b_.format);
  }

  bool saw_nan() const { return has_nan(reinterpret_cast<const char*>(&largest_), sizeof largest_); }

 private:
  static constexpr int kStep = 2 * kLanes, kRun = 2 * kStep;

  // The products of each half of a run, whose codes are `pairs`.
  QMOE_INLINE void multiply(u16v pairs, int64_t at, f32v (&sums)[2]) const {
#if defined(QMOE_BF16)
    Decoder<Bfloat16Sums, Element::E4M3, 8> decoder;
    QMOE_UNROLL (half, 2) {
      Bfloat16Sums sum;
      sum.start(0);
      sum.add(decoder.decode(reinterpret_cast<const char*>(&pairs), half, 0),
              read<i32v>(inputs_ + at / 2 + half * kLanes));
      sums[half] = sum.total();
    }
#else
    const u16v even = u16v(i16v(pairs << 8) >> 1) & kE4M3InF16, odd = u16v(i16v(pairs) >> 1) & kE4M3InF16;
    unroll<2>([&](auto half) QMOE_LAMBDA {
      const auto half_of = [=](u16v v) QMOE_LAMBDA { return from_f16(read<std::array<u16h, 2> >(&v)[half]); };
      const float* x = inputs_ + at + half * kStep;
      sums[half] = fma(half_of(odd), load(x + kLanes), half_of(even) * load(x));
    });
#endif
  }

  // In the 5D layout a row's scales come in fours. Those past its end multiply zeros, and must be finite.
  void decode_scales_of(int64_t row) {
    if (row < decoded_until_) return;
    const char* from = b_.scale_at(matrix_, row, 0);
    if (b_.format.scale == ScaleType::F32) {
      decoded_until_ = round_up(row + 1, b_.block_n);
      for (int64_t span = 0; span < b_.across; ++span)
        scales_[span] = read<float>(from + 4 * span) * read<float>(a_.scale_at(matrix_, 0, span));
      return;
    }
    for (int64_t span = 0; span < b_.across; span += 4, from += 512) {
      using Four = Vector<int32_t, 4>;
      const Four bits = (read<int32_t>(from) + Four{}) >> Four{0, 8, 16, 24} << 23 & 0x7f800000;
      write(scales_ + span, bits > 1 << 22 ? bits : (1 << 22) + Four{});
    }
    if (b_.across % 4) std::fill(scales_ + b_.across, scales_ + round_up(b_.across, 4), 0.f);
  }

  const Coded &a_, &b_;
  const int64_t matrix_;
  float *const inputs_, *const scales_;
  int64_t decoded_until_ = 0;
  u8v largest_{};
};

void multiply_one_row(const Coded& a, const Coded& b, const float* row_scale, char* out, DType dtype) {
  const int64_t runs = ceil_div(b.rows, kLanes), floats = RowTimesFp8::scratch_floats(b.format);
  const Buffer<float> scratches(omp_get_max_threads() * floats);
  Jobs all_jobs(b.format.matrices * runs, runs, runs, 1);
  std::atomic<bool> saw_nan = false;
#pragma omp parallel
  {
    Jobs::Taker jobs(all_jobs);
    while (const auto job = jobs.take()) {
      const int64_t matrix = job.first / runs, start = job.first % runs * kLanes;
      RowTimesFp8 row(a, b, matrix, scratches.get() + omp_get_thread_num() * floats);
      for (int64_t first = start; first < start + job.count * kLanes; first += kLanes) {
        const int count = std::min<int64_t>(kLanes, b.rows - first);
        float sums[kLanes];
        for (int i = 0; i < count; ++i) sums[i] = row.times(first + i) * (row_scale ? row_scale[matrix] : 1);
        store_as(dtype, out, matrix * b.rows + first, sums, count);
      }
      if (row.saw_nan()) saw_nan = true;
    }
  }
  if (saw_nan) refuse_nan("codes");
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
    if (tokens == 1 && of->element == Element::E4M3) return multiply_one_row(a, b, row_scale, out, dtype);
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

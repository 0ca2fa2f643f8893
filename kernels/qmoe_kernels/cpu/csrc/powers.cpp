// Measures the powers of a packed weight's columns, which format.h describes.
#include "dequantize.h"

namespace qmoe {
namespace {

constexpr int kRun = 2 * kMaxSpan;

// The sums of squares of `width` <= kRun columns over the rows [start, stop), in one order on every
// instruction set.
void sum_squares(const Format& format, const char* weights, int64_t matrix, int64_t start, int64_t stop,
                 int64_t first, int width, float* out) {
  alignas(64) float sums[kRun][kBand] = {};
  f32v columns[kRun];
  const i32v lanes = lane_numbers();
  for (int64_t row = start / kLanes * kLanes; row < stop; row += kLanes) {
    const i32v inside = (lanes >= int32_t(start - row)) & (lanes < int32_t(stop - row));
    dequantize_columns(format, weights, matrix, row, first, width, columns);
    for (int k = 0; k < width; ++k) {
      float* sum = sums[k] + row % kBand;
      store(sum, load(sum) + f32v(i32v(columns[k] * columns[k]) & inside));
    }
  }
  for (int k = 0; k < width; ++k) out[k] = reduce_sum(read<Vector<float, kBand>>(sums[k]));
}

// Sums that float32 cannot hold give zeros, with which no input is rounded.
void encode(const float* sums, int64_t count, char* powers) {
  const double unit =
      double(std::bit_cast<float>(255 << kPowerShift)) / *std::max_element(sums, sums + count);
  for (int64_t k = 0; k < count; ++k) {
    const float power = sums[k] * unit;
    powers[k] = power > 0 ? (std::bit_cast<int32_t>(power) + (1 << kPowerShift) / 2) >> kPowerShift : 0;
  }
}

}  // namespace

QMOE_EXPORT int qmoe_measure_powers(const Format* of, char* packed) {
  return guarded([&] {
    const Format& format = *of;
    if (!format.power_bytes) return;
    const int64_t halves = 2 * format.matrices, run = kRun / format.span * format.span,
                  runs = ceil_div(format.columns, run);
    const Buffer<float> sums(halves * format.columns);
#pragma omp parallel if (halves * format.stream_bytes() > 1 << 18)
    {
#pragma omp for
      for (int64_t job = 0; job < halves * runs; ++job) {
        const int64_t half = job / runs, first = job % runs * run;
        const int64_t start = half % 2 * (format.rows / 2);
        sum_squares(format, packed, half / 2, start, start + ceil_div(format.rows, 2), first,
                    std::min(run, format.columns - first), sums.get() + half * format.columns + first);
      }
#pragma omp for
      for (int64_t half = 0; half < halves; ++half) {
        char* powers = packed + format.powers_offset(half / 2, half % 2);
        std::memset(powers, 0, format.power_bytes);
        encode(sums.get() + half * format.columns, format.columns, powers);
      }
    }
  });
}

}  // namespace qmoe

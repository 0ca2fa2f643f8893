// The steps of quantizing that touch every weight. quantizers/loops.py defines them in torch.
#include <omp.h>

#include "simd.h"

namespace qmoe {
namespace {

// Rounds to an element code's values. Adding and subtracting a large "anchor" drops the bits below the
// anchor's last place. For integers the anchor is fixed; for small floats it grows with the exponent.
class Grid {
 public:
  // With no mantissa bits, the elements are the integers from 0 to `largest`.
  Grid(int64_t bits, int64_t mantissa_bits, int64_t least_exponent, float largest)
      : bits(bits),
        mantissa_bits_(mantissa_bits),
        growth_(mantissa_bits ? 0x1.8p23f / (1 << mantissa_bits) : 0.f),
        least_anchor_(mantissa_bits ? __builtin_ldexpf(growth_, least_exponent) : 0x1.8p23f),
        least_(mantissa_bits ? -largest : 0.f),
        largest_(largest) {}

  // The nearest value of `decode(code) - zero`.
  QMOE_INLINE f32v nearest(f32v v, f32v zero) const {
    v = min(max(v, least_ - zero), largest_ - zero);
    const f32v shift = anchor(v);
    return (v + shift) - shift;
  }

  QMOE_INLINE u32v code(f32v v, f32v zero) const {
    if (!mantissa_bits_) return u32v(nearest(v, zero) + zero + least_anchor_) & 0xff;
    const f32v size = min(abs(v), splat(largest_)), shift = anchor(size);
    const u32v exponent = (u32v(shift) - u32v(splat(least_anchor_))) >> (23 - mantissa_bits_);
    return (u32v(size + shift) - u32v(shift) + exponent) | u32v(v) >> 31 << (bits - 1);
  }

  const int bits;

 private:
  QMOE_INLINE f32v anchor(f32v v) const {
    if (!mantissa_bits_) return splat(least_anchor_);
    return max(f32v(u32v(v) & 0x7f800000u) * growth_, splat(least_anchor_));
  }

  const int mantissa_bits_;
  const float growth_, least_anchor_, least_, largest_;
};

// One code to a byte -> a bit stream, in place. `codes` is padded with zeros to a multiple of 8.
void pack_in_place(uint8_t* codes, int64_t count, int bits) {
  for (int64_t k = 0; k < count; k += 8) {
    auto word = read<uint64_t>(codes + k);
    word = (word & 0x00ff00ff00ff00ff) | (word & 0xff00ff00ff00ff00) >> (8 - bits);
    word = (word & 0x0000ffff0000ffff) | (word & 0xffff0000ffff0000) >> (16 - 2 * bits);
    word = (word & 0x00000000ffffffff) | (word & 0xffffffff00000000) >> (32 - 4 * bits);
    write(codes + k / 8 * bits, word);
  }
}

// The low byte of each lane.
QMOE_INLINE void store_bytes(uint8_t* to, u32v v) {
  const auto halves = __builtin_convertvector(v, u16h);
  write(to, __builtin_convertvector(halves, Vector<uint8_t>));
}

}  // namespace

QMOE_EXPORT int qmoe_block_extremes(const float* blocks, int64_t count, int64_t size, float* low, float* high) {
#pragma omp parallel for
  for (int64_t b = 0; b < count; ++b) {
    const float* x = blocks + b * size;
    f32v least = splat(x[0]), most = least;
    int64_t k = 0;
    for (; k + kLanes <= size; k += kLanes) least = min(least, load(x + k)), most = max(most, load(x + k));
    for (; k < size; ++k) least = min(least, splat(x[k])), most = max(most, splat(x[k]));
    low[b] = -reduce_max(-least);
    high[b] = reduce_max(most);
  }
  return 0;
}

QMOE_EXPORT int qmoe_encode_rows(const float* blocks, int64_t rows, int64_t per_row, int64_t size, uint8_t* out,
                                 const float* scale, const float* offset, const float* zero, int64_t bits,
                                 int64_t mantissa_bits, int64_t least_exponent, float largest) {
  return guarded([&] {
    const int64_t width = per_row * size, row_bytes = ceil_div(width * bits, 8), room = round_up(width + 64, 64);
    const Buffer<uint8_t> scratch(omp_get_max_threads() * room);
#pragma omp parallel for
    for (int64_t row = 0; row < rows; ++row) {
      const Grid grid(bits, mantissa_bits, least_exponent, largest);
      uint8_t* const codes = scratch.get() + omp_get_thread_num() * room;
      for (int64_t column = 0, b = row * per_row; column < width; column += size, ++b) {
        const f32v step = splat(scale[b]), base = splat(offset[b]), middle = splat(zero[b]);
        const float* x = blocks + b * size;
        for (int64_t k = 0, end = size; k < end; k += kLanes)
          store_bytes(codes + column + k, grid.code((load(x + k, end - k) - base) / step, middle));
      }
      write(codes + width, uint64_t{0});
      if (bits < 8) pack_in_place(codes, width, grid.bits);
      std::memcpy(out + row * row_bytes, codes, row_bytes);
    }
  });
}

// Activations in E4M3, with a float32 scale for each `size` of a row, as quantizers/activations.py has them.
QMOE_EXPORT int qmoe_quantize_groups(const void* x, DType dtype, int64_t rows, int64_t width, int64_t size,
                                     uint8_t* codes, float* scales, int64_t bits, int64_t mantissa_bits,
                                     int64_t least_exponent, float largest) {
  const int64_t across = ceil_div(width, size);
  with_float_type(dtype, [&]<class T>(T) {
#pragma omp parallel for if (rows * width > 1 << 15)
    for (int64_t group = 0; group < rows * across; ++group) {
      const Grid grid(bits, mantissa_bits, least_exponent, largest);
      const int64_t first = group % across * size, count = std::min(size, width - first);
      const T* from = static_cast<const T*>(x) + group / across * width + first;
      u32v peak{};  // As bits, so that NaN wins.
      for (int64_t k = 0; k < count; k += kLanes) {
        const u32v sizes = u32v(abs(load(from + k, count - k)));
        peak = sizes > peak ? sizes : peak;
      }
      const float scale = scales[group] = std::max(std::bit_cast<float>(reduce_max(peak)) / largest, 0x1p-126f);
      for (int64_t k = 0; k < count; k += kLanes) {
        uint8_t bytes[kLanes];
        store_bytes(bytes, grid.code(load(from + k, count - k) / scale, f32v{}));
        uint8_t* to = codes + group / across * width + first + k;
        if (count - k >= kLanes) std::memcpy(to, bytes, kLanes);
        else std::memcpy(to, bytes, count - k);
      }
    }
  });
  return 0;
}

// Each lane follows one candidate through the block, so no sum crosses lanes.
QMOE_EXPORT int qmoe_fit_levels(const float* blocks, int64_t count, int64_t size, const float* importance,
                                int64_t period, int64_t candidates, int64_t fit_offset, float* error,
                                float* new_scale, float* new_offset, const float* scale, const float* offset,
                                const float* zero, int64_t bits, int64_t mantissa_bits, int64_t least_exponent,
                                float largest) {
#pragma omp parallel for
  for (int64_t b = 0; b < count; ++b) {
    const Grid grid(bits, mantissa_bits, least_exponent, largest);
    const float *x = blocks + b * size, *weights = importance + b % period * size;
    for (int64_t at = b * candidates, left = candidates; left > 0; at += kLanes, left -= kLanes) {
      const f32v step = load(scale + at, left), base = load(offset + at, left), middle = load(zero + at, left);
      const f32v inverse = 1.f / step, backward = -step;
      f32v squared_miss{}, miss_sum{}, miss_steps{}, step_sum{}, squares{};
      float total = 0;
      for (int64_t k = 0; k < size; ++k) {
        const f32v shifted = x[k] - base, steps = grid.nearest(shifted * inverse, middle);
        const f32v miss = fma(steps, backward, shifted), weight = splat(weights[k]);
        const f32v weighted_miss = weight * miss, weighted_steps = weight * steps;
        squared_miss = fma(weighted_miss, miss, squared_miss);
        miss_steps = fma(weighted_miss, steps, miss_steps);
        squares = fma(weighted_steps, steps, squares);
        miss_sum += weighted_miss, step_sum += weighted_steps, total += weights[k];
      }
      if (!fit_offset) miss_sum = step_sum = f32v{};
      const f32v spread = squares - step_sum * step_sum / total;
      const f32v slope = spread > 1e-4f * squares ? (miss_steps - miss_sum * step_sum / total) / spread : f32v{};
      store(error + at, squared_miss, left);
      store(new_scale + at, step + slope, left);
      store(new_offset + at, base + (miss_sum - slope * step_sum) / total, left);
    }
  }
  return 0;
}

// Each lane is a row. Several vectors go together, to hide the latency of the sum over earlier columns.
QMOE_EXPORT int qmoe_feed_back(const float* columns, int64_t count, int64_t rows, const float* coupling,
                               float* rounded, const float* scale, const float* offset, const float* zero,
                               int64_t bits, int64_t mantissa_bits, int64_t least_exponent, float largest) {
  constexpr int kVectors = 8;
  return guarded([&] {
    const Buffer<f32v> scratch(omp_get_max_threads() * count * kVectors);
#pragma omp parallel for
    for (int64_t first = 0; first < rows; first += kVectors * kLanes) {
      const Grid grid(bits, mantissa_bits, least_exponent, largest);
      f32v* const change = scratch.get() + omp_get_thread_num() * count * kVectors;
      for (int64_t j = 0; j < count; ++j) {
        f32v taken[kVectors] = {};
        for (int64_t i = 0; i < j; ++i) {
          const f32v share = splat(coupling[j * count + i]);
          unroll<kVectors>([&](auto v) { taken[v] = fma(share, change[i * kVectors + v], taken[v]); });
        }
        unroll<kVectors>([&](auto v) {
          const int64_t row = std::min(first + v * kLanes, rows), left = rows - row;
          const f32v x = load(columns + j * rows + row, left);
          const f32v step = load(scale + row, left), base = load(offset + row, left);
          const f32v value = grid.nearest((x + taken[v] - base) / step, load(zero + row, left)) * step + base;
          store(rounded + j * rows + row, value, left);
          change[j * kVectors + v] = x - value;
        });
      }
    }
  });
}

}  // namespace qmoe

// Rounds activations to int8. A group stays in registers, so the work on several groups overlaps.
#include "decoders.h"
#include "inputs.h"

#if defined(QMOE_INT8)
namespace qmoe {
namespace {

// A group is refined if most of its values, zeros aside, are this many times smaller than its largest.
constexpr float kInputSpread = 16, kIntermediateSpread = 64;

constexpr int kUnitVectors = kUnit / kLanes;
constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

struct Rounding {
  __m128i order;  // of a unit's columns
  int zero;
  float factor, spread;

  Rounding(const Format& format, float spread)
      : zero(constant_zero(format, Product::INT8)), factor(constant_factor(format)), spread(spread) {
    int8_t columns[kUnit];
    QMOE_UNROLL (at, kUnit) columns[at] = int8_column(format.bits, at / 4, at % 4);
    order = read<__m128i>(columns);
  }

  // Writes values of at most 127 as one plane of a group.
  template <int N>
  QMOE_INLINE void write_plane(const f32v (&values)[N], float scale, char* out) const {
    __m128i sums{};
    QMOE_UNROLL (unit, N / kUnitVectors) {
      i32v levels[kUnitVectors];
      QMOE_UNROLL (v, kUnitVectors) levels[v] = i32v(values[unit * kUnitVectors + v] + kRounder);
      const __m128i bytes = low_bytes(levels);
      sums += _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), __m128i{});
      write(out + sizeof(GroupHeader) + unit * kUnit, _mm_shuffle_epi8(bytes, order));
    }
    const int32_t bias = 128 * N * kLanes / 2, first = sums[0] - bias, second = sums[1] - bias;
    write(out, GroupHeader{scale, Int8Sums::starting_at(-zero * first, -zero * second),
                           float(first + second) * scale});
  }

  // Gives whether the group is refined.
  template <int N, class T>
  QMOE_INLINE bool write_group(const T* from, char* out, int64_t plane_bytes) const {
    f32v values[N];
    i32v peaks = (16 << 23) + i32v{};  // Magnitudes order as their bits do, with NaN above all.
    QMOE_UNROLL (v, N) {
      values[v] = load(from + v * kLanes);
      peaks = peaks > i32v(abs(values[v])) ? peaks : i32v(abs(values[v]));
    }
    const float peak = std::bit_cast<float>(reduce_max(peaks));
    const float scale = peak / 127 * factor + (peak - peak);  // NaN unless the peak is finite
    int nonzero = 0, large = 0;
    QMOE_UNROLL (v, N) {
      nonzero += count_above(abs(values[v]), 0), large += count_above(abs(values[v]), peak / spread);
      values[v] *= 127 / peak;
    }
    write_plane(values, scale, out);
    if (2 * large >= nonzero) return false;
    QMOE_UNROLL (v, N) values[v] = (values[v] - round(values[v])) * 254;
    write_plane(values, scale / 254, out + plane_bytes);
    return true;
  }
};

}  // namespace

void InputLayout::prepare_int8(const void* values, DType dtype, int64_t first, int64_t count,
                               char* row) const {
  const Rounding rounding(format_, role_ == Role::EXPERT_INPUT ? kInputSpread : kIntermediateSpread);
  char *out = row + first / group * group_bytes, *mark = row + groups * group_bytes + first / group;
  const auto run = [&]<class T>(const T* from) {
    unroll<kMaxInt8Group / kUnit>([&](auto less) {
      constexpr int kGroup = (less + 1) * kUnit;
      if (group != kGroup) return;
      for (int64_t left = count; left > 0;
           left -= kGroup, from += kGroup, out += sizeof(GroupHeader) + kGroup) {
        T padded[kGroup];
        if (left < kGroup) [[unlikely]] {
          std::fill(std::copy_n(from, left, padded), padded + kGroup, T{});
        }
        *mark++ = rounding.write_group<kGroup / kLanes>(left < kGroup ? padded : from, out, plane_bytes);
      }
    });
  };
  if (dtype == DType::F32) run(static_cast<const float*>(values));
  else run(static_cast<const bf16*>(values));
  if (first + count == format_.columns) std::memset(mark, 0, -groups & 7);
}

}  // namespace qmoe
#endif

// Rounds activations to int8 or int16, each group as finely as the weights that it will meet require.
//
// A value's size says little of how much it matters, since its weights may make up for it. But rounding moves
// the outputs by about sqrt(sum of power * residual^2), and they are about sqrt(sum of power * value^2),
// where `power` is that of the value's column of weights (format.h). So the error is within a tolerance if
//
//     the sum of power * excess is negative, where excess = residual^2 - (tolerance * value)^2.
//
// That speaks of the outputs as a whole. A huge value may swell some of them while it blurs the others, so
// outliers are also dealt with whatever their weights.
#include "decoders.h"
#include "inputs.h"

namespace qmoe {
namespace {

// An expert's error is at most about that of its intermediate values and 1.6 times that of its inputs, in
// quadrature.
constexpr float kInputTolerance = 0.012f, kIntermediateTolerance = 0.02f, kInt16Tolerance = 0.001f;

// Zeros aside, an int8 group is refined if half of its values are this many times smaller than its largest,
constexpr float kInputSpread = 16, kIntermediateSpread = 64;
// and any group is left unrounded if three quarters are this many times smaller.
constexpr float kMassiveSpread = 2048;

// One group of a run.
struct Group {
  const float* values;
  char* out;
  float* excess;  // for each value, in steps squared
  float step;     // between the first plane's levels, or 0 if nothing was rounded
  Precision precision;
};

// No group's peak counts as less, so that no step is subnormal.
constexpr float kLeastPeak = 0x1p-111f;

// Magnitudes order as their bits do, with NaN above all.
QMOE_INLINE float peak_of(const float* values, int size) {
  i32v peaks = i32v(splat(kLeastPeak));
  QMOE_UNROLL (v, size / kLanes) {
    const i32v bits = i32v(abs(load(values + v * kLanes)));
    peaks = peaks > bits ? peaks : bits;
  }
  return std::bit_cast<float>(reduce_max(peaks));
}

// Whether fewer than one in `share` of the nonzero values are above `limit`.
QMOE_INLINE bool few_above(const float* values, int size, int share, float limit) {
  const auto count = [=](float bound) QMOE_LAMBDA {
    int found = 0;
    QMOE_UNROLL (v, size / kLanes) found += count_above(abs(load(values + v * kLanes)), bound);
    return found;
  };
  const int above = share * count(limit);
  return above < size && above < count(0);
}

QMOE_INLINE bool is_massive(const float* values, int size, float peak) {
  return few_above(values, size, 4, peak / kMassiveSpread) && peak - peak == 0;
}

template <int N>
QMOE_INLINE void write_excess(const f32v (&residuals)[N], const f32v (&values)[N], float tolerance,
                              float* out) {
  QMOE_UNROLL (v, N)
    store(out + v * kLanes,
          fma(residuals[v], residuals[v], values[v] * values[v] * -(tolerance * tolerance)));
}

// Scales of zero hide the planes from the integer kernels, and their room holds the values.
void leave_unrounded(const InputLayout& layout, Group& group) {
  for (int half = 0; half < 2; ++half) {
    char* out = group.out + half * layout.plane_bytes;
    write(out, GroupHeader{});
    store_as(layout.unrounded_type(), out + sizeof(GroupHeader), 0, group.values + half * layout.group / 2,
             layout.group / 2);
  }
  std::fill_n(group.excess, layout.group, 0.f);
  group.step = 0, group.precision = Precision::UNROUNDED;
  layout.has_unrounded.store(true, std::memory_order_relaxed);
}

// With its size known a group stays in registers, so the work on several groups overlaps.
template <int Size>
class Int16Rounding {
 public:
  // Float32 sums would lose what a second plane for outliers kept.
  static constexpr Precision kFinest = Precision::PLAIN;
  static constexpr int size = Size;

  Int16Rounding(const Format& format, const InputLayout& layout)
      : layout_(layout), zero_(constant_zero(format, Product::INT16)), factor_(constant_factor(format)) {}

  QMOE_INLINE void write_group(Group& group) const {
    const float peak = peak_of(group.values, Size);
    if (is_massive(group.values, Size, peak)) return leave_unrounded(layout_, group);
    // The peak lands in [2^14, 2^15).
    const int exponent = std::bit_cast<int32_t>(peak) >> 23;
    const float factor = std::bit_cast<float>((127 + 141 - exponent) << 23);
    const float step = std::bit_cast<float>((exponent - 14) << 23) + (peak - peak);  // NaN unless finite
    f32v values[kVectors], residuals[kVectors];
    QMOE_UNROLL (v, kVectors) values[v] = load(group.values + v * kLanes) * factor;
    write_plane(values, step * factor_, group.out, residuals);
    write_excess(residuals, values, kInt16Tolerance, group.excess);
    if (layout_.planes == 2) {
      QMOE_UNROLL (v, kVectors) values[v] = residuals[v] * 0x1p15f;
      write_plane(values, step * factor_ * 0x1p-15f, group.out + layout_.plane_bytes, residuals);
    }
    group.step = peak > kLeastPeak ? step : 0;
  }

 private:
  static constexpr int kVectors = Size / kLanes;

  QMOE_INLINE void write_plane(const f32v (&values)[kVectors], float scale, char* out,
                               f32v (&residuals)[kVectors]) const {
    alignas(64) uint32_t levels[Size];
    i32v sums{};
    QMOE_UNROLL (v, kVectors) {
      const f32v rounded = round(max(min(values[v], splat(32767)), splat(-32767)));  // NaN becomes a number.
      const i32v level = __builtin_convertvector(rounded, i32v);
      residuals[v] = values[v] - rounded;
      write(levels + v * kLanes, level);
      sums += level;
    }
    const int32_t sum = reduce_sum(sums);
    write(out, GroupHeader{scale, -zero_ * sum, float(sum) * scale});
    using Half = Vector<uint32_t, kUnit / 2>;
    QMOE_UNROLL (unit, Size / kUnit) {
      const uint32_t* from = levels + unit * kUnit;
      const Half pairs = (read<Half>(from) & 0xffff) | read<Half>(from + kUnit / 2) << 16;
      write(out + sizeof(GroupHeader) + unit * sizeof pairs, pairs);
    }
  }

  const InputLayout& layout_;
  const int zero_;
  const float factor_;
};

#if defined(QMOE_INT8)
template <int Size>
class Int8Rounding {
 public:
  static constexpr Precision kFinest = Precision::REFINED;
  static constexpr int size = Size;

  Int8Rounding(const Format& format, const InputLayout& layout, Role role)
      : layout_(layout),
        zero_(constant_zero(format, Product::INT8)),
        factor_(constant_factor(format)),
        spread_(role == Role::COARSE ? kInputSpread : kIntermediateSpread),
        tolerance_(role == Role::COARSE ? kInputTolerance : kIntermediateTolerance) {
    int8_t columns[kUnit];
    QMOE_UNROLL (at, kUnit) columns[at] = int8_column(format.bits, at / 4, at % 4);
    order_ = read<Bytes>(columns);
  }

  QMOE_INLINE void write_group(Group& group) const {
    const float peak = peak_of(group.values, Size), step = peak / 127 + (peak - peak);  // NaN unless finite
    if (few_above(group.values, Size, 2, peak / spread_)) {
      if (is_massive(group.values, Size, peak)) return leave_unrounded(layout_, group);
      group.precision = Precision::REFINED;
    }
    f32v values[kVectors], residuals[kVectors];
    QMOE_UNROLL (v, kVectors) {
      values[v] = load(group.values + v * kLanes) * (127 / peak);
      residuals[v] = values[v] - round(values[v]);
    }
    write_plane(values, step * factor_, group.out);
    if (group.precision == Precision::REFINED) {
      QMOE_UNROLL (v, kVectors) residuals[v] *= 254;
      write_plane(residuals, step * factor_ / 254, group.out + layout_.plane_bytes);
      QMOE_UNROLL (v, kVectors) residuals[v] = (residuals[v] - round(residuals[v])) * (1.f / 254);
    }
    write_excess(residuals, values, tolerance_, group.excess);
    group.step = peak > kLeastPeak ? step : 0;
  }

 private:
  static constexpr int kVectors = Size / kLanes, kUnitVectors = kUnit / kLanes;
  static constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

  // For values of at most 127.
  QMOE_INLINE void write_plane(const f32v (&values)[kVectors], float scale, char* out) const {
    decltype(sum_halves(Bytes{})) sums{};
    QMOE_UNROLL (unit, Size / kUnit) {
      i32v levels[kUnitVectors];
      QMOE_UNROLL (v, kUnitVectors) levels[v] = i32v(values[unit * kUnitVectors + v] + kRounder);
      const Bytes bytes = low_bytes(levels);
      sums += sum_halves(bytes);
      write(out + sizeof(GroupHeader) + unit * kUnit, reorder(bytes, order_));
    }
    const int32_t bias = 128 * Size / 2, first = sums[0] - bias, second = sums[1] - bias;
    write(out, GroupHeader{scale, Int8Sums::starting_at(-zero_ * first, -zero_ * second),
                           float(first + second) * scale});
  }

  const InputLayout& layout_;
  const int zero_;
  const float factor_, spread_, tolerance_;
  Bytes order_;  // of a unit's columns
};
#endif

// Its lanes add up to the sum of power * excess.
QMOE_INLINE f32v weigh(const float* excess, const char* powers, int size) {
  f32v sum{};
  QMOE_UNROLL (v, size / kLanes)
    sum = fma(load(excess + v * kLanes), f32v(load_bytes(powers + v * kLanes) << kPowerShift), sum);
  return sum;
}

}  // namespace

template <class Rounding>
void InputLayout::round_with(const Rounding rounding, const Run& run) const {
  constexpr int size = Rounding::size;
  const int count = ceil_div(run.count, size);
  const int64_t first = run.first / size;
  alignas(64) float excess[kMaxRun];
  Group all[kMaxRun / kUnit];
  float widest = 0;
  for (int g = 0; g < count; ++g) {
    all[g] = {run.values + g * size, run.row + (first + g) * group_bytes, excess + g * size, 0,
              Precision::PLAIN};
    rounding.write_group(all[g]);
    widest = std::max(widest, all[g].step);
  }

  // Groups share the tolerance, except where threads cut a row as they please.
  const bool together = role_ != Role::EXPERT_INTERMEDIATE && widest > 0;
  float shares[kMaxRun / kUnit];
  for (int g = 0; together && g < count; ++g) {
    const float share = all[g].step / widest * 0x1p45f;  // Powers are tiny numbers.
    shares[g] = share * share;
  }
  for (const int64_t expert : run.experts)
    for (int half = 0; half < 2 && expert >= 0; ++half) {
      const char* powers = weights_ + format_.powers_offset(expert, half) + run.first;
      const auto weighed = [&](int g)
                               QMOE_LAMBDA { return weigh(excess + g * size, powers + g * size, size); };
      f32v total{};
      for (int g = 0; together && g < count; ++g) total = fma(weighed(g), splat(shares[g]), total);
      if (together && reduce_sum(total) < 0) continue;
      for (int g = 0; g < count; ++g)
        while (all[g].step > 0 && reduce_sum(weighed(g)) >= 0) {
          if (all[g].precision == Rounding::kFinest) leave_unrounded(*this, all[g]);
          else all[g].precision = Precision::REFINED, rounding.write_group(all[g]);
        }
    }

  char* mark = run.row + groups * group_bytes + first;
  for (int g = 0; g < count; ++g) *mark++ = char(all[g].precision);
  if (first + count == groups) std::memset(mark, 0, -groups & 7);
}

void InputLayout::round_run(const Run& run) const {
  unroll<kMaxSpan / kUnit>([&](auto less) {
    constexpr int kGroup = (less + 1) * kUnit;
    if (group != kGroup) return;
#if defined(QMOE_INT8)
    if constexpr (kGroup <= kMaxInt8Group)
      if (product == Product::INT8) return round_with(Int8Rounding<kGroup>(format_, *this, role_), run);
#endif
    round_with(Int16Rounding<kGroup>(format_, *this), run);
  });
}

}  // namespace qmoe

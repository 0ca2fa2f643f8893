#include "inputs.h"

#include "decoders.h"

namespace qmoe {
namespace {

Product choose_product(const Format& format, [[maybe_unused]] DType activations, [[maybe_unused]] Role role) {
  if (format.element == Element::FLOAT) return Product::FLOAT32;
#if defined(QMOE_BF16)
  if (format.element == Element::E4M3 && activations == DType::BF16) return Product::BFLOAT16;
#endif
  if (format.element == Element::E4M3) return Product::FLOAT32;
#if defined(QMOE_INT8)
  // Elsewhere the error of int8 would show beside the weights' own, or beside the activations' rounding.
  if (role != Role::DENSE && activations == DType::BF16 && format.bits <= Int8Sums::kMostBits &&
      !format.weight_only)
    return Product::INT8;
#endif
  return Product::INT16;
}

int longest_group([[maybe_unused]] const Format& format, [[maybe_unused]] Product product) {
#if defined(QMOE_INT8)
  if (product == Product::INT8)
    return std::min<int>(kMaxInt8Group, Int8Sums::longest_group(constant_zero(format, product)));
#endif
  // A float sum cannot be split, but those of successive groups overlap if they are short.
  return product == Product::BFLOAT16 ? kMaxSpan / 2 : kMaxSpan;
}

// Rounds one group to int16. `values` becomes what is left, scaled for the next plane.
void round_to_int16(const Format& format, float* values, int count, float factor, float scale, char* out) {
  alignas(64) uint32_t levels[kMaxSpan];
  i32v sums{};
  for (int k = 0; k < count; k += kLanes) {
    const f32v wanted = load(values + k) * factor;
    const f32v rounded = round(max(min(wanted, splat(32767)), splat(-32767)));  // NaN becomes a number.
    const i32v level = __builtin_convertvector(rounded, i32v);
    store(values + k, wanted - rounded);
    write(levels + k, level);
    sums += level;
  }
  const int32_t sum = reduce_sum(sums);
  write(out, GroupHeader{scale, -constant_zero(format, Product::INT16) * sum, float(sum) * scale});
  using Half = Vector<uint32_t, kUnit / 2>;
  for (int k = 0; k < count; k += kUnit) {
    const Half pairs = (read<Half>(levels + k) & 0xffff) | read<Half>(levels + k + kUnit / 2) << 16;
    write(out + sizeof(GroupHeader) + 2 * k, pairs);
  }
}

}  // namespace

InputLayout::InputLayout(const Format& format, DType activations, Role role)
    : product(choose_product(format, activations, role)),
      planes(product == Product::INT16 && activations == DType::F32 ? 2 : 1),
      format_(format),
      role_(role) {
  group = longest_group(format, product) / kUnit * kUnit;
  while (format.span % group) group -= kUnit;
  groups = ceil_div(format.columns, group);
  group_bytes = group * (product == Product::FLOAT32 ? 4 : product == Product::INT8 ? 1 : 2);
  if (format.element != Element::FLOAT) group_bytes += sizeof(GroupHeader);
  span_bytes = format.span / group * group_bytes;
  const bool refines = product == Product::INT8;
  plane_bytes = round_up(groups * group_bytes + refines * round_up(groups, 8), 64);
  // An odd number of cache lines spreads the rows of a tile over the cache's sets.
  row_bytes = (planes + refines) * plane_bytes | 64;
}

void InputLayout::prefetch(int64_t first, int64_t count, char* row) const {
  const char *start = row + first / group * group_bytes, *stop = start + ceil_div(count, group) * group_bytes;
  for (const char* line = start; line < stop + 64; line += 64) __builtin_prefetch(line, 1);
  __builtin_prefetch(marks(row), 1);
}

void InputLayout::prepare(const void* values, DType dtype, int64_t first, int64_t count, char* row) const {
#if defined(QMOE_INT8)
  if (product == Product::INT8) return prepare_int8(values, dtype, first, count, row);
#endif
  int64_t index = first / group;
  for (int64_t done = 0; done < count; done += group, ++index) {
    char* out = row + index * group_bytes;
    const int real = std::min(group, count - done), padded = round_up(real, kUnit);
    alignas(64) float floats[kMaxSpan];
    i32v peaks{};  // Magnitudes order as their bits do, with NaN above all.
    with_float_type(dtype, [&]<class T>(T) {
      for (int k = 0; k < padded; k += kLanes) {
        const f32v v = k < real ? load(static_cast<const T*>(values) + done + k, real - k) : f32v{};
        store(floats + k, v);
        peaks = peaks > i32v(abs(v)) ? peaks : i32v(abs(v));
      }
    });
    if (format_.element == Element::FLOAT) {
      std::memcpy(out, floats, padded * sizeof(float));
    } else if (format_.element == Element::E4M3) {
      write(out, GroupHeader{constant_factor(format_), 0, 0});
      store_as(product == Product::FLOAT32 ? DType::F32 : DType::BF16, out + sizeof(GroupHeader), 0, floats,
               padded);
    } else {
      // The peak lands in [2^14, 2^15).
      const int exponent = std::max(reduce_max(peaks) >> 23, 16);
      const float factor = std::bit_cast<float>((127 + 141 - exponent) << 23);
      float scale = exponent == 255 ? __builtin_nanf("") : std::bit_cast<float>((exponent - 14) << 23);
      scale *= constant_factor(format_);
      round_to_int16(format_, floats, padded, factor, scale, out);
      if (planes == 2) round_to_int16(format_, floats, padded, 0x1p15f, scale * 0x1p-15f, out + plane_bytes);
    }
  }
}

// The arithmetic that a weight gets, for reports.
QMOE_EXPORT int qmoe_product(const Format* format, DType activations, int64_t of_experts, Product* out) {
  *out = choose_product(*format, activations, of_experts ? Role::EXPERT_INPUT : Role::DENSE);
  return 0;
}

}  // namespace qmoe

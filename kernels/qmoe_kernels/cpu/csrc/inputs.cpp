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

}  // namespace

InputLayout::InputLayout(const Format& format, const char* weights, DType activations, Role role)
    : product(choose_product(format, activations, role)),
      planes(product == Product::INT16 && activations == DType::F32 ? 2 : 1),
      format_(format),
      weights_(weights),
      role_(role) {
  group = longest_group(format, product) / kUnit * kUnit;
  while (format.span % group) group -= kUnit;
  groups = ceil_div(format.columns, group);
  group_bytes = group * (product == Product::FLOAT32 ? 4 : product == Product::INT8 ? 1 : 2);
  if (format.element != Element::FLOAT) group_bytes += sizeof(GroupHeader);
  span_bytes = format.span / group * group_bytes;
  plane_bytes = round_up(groups * group_bytes + is_integer() * round_up(groups, 8), 64);
  // An odd number of cache lines spreads the rows of a tile over the cache's sets.
  row_bytes = (1 + is_integer()) * plane_bytes | 64;
}

void InputLayout::prefetch(int64_t first, int64_t count, char* row) const {
  const char *start = row + first / group * group_bytes, *stop = start + ceil_div(count, group) * group_bytes;
  for (const char* line = start; line < stop + 64; line += 64) __builtin_prefetch(line, 1);
  __builtin_prefetch(row + groups * group_bytes, 1);
}

void InputLayout::prefetch_powers(int64_t first, int64_t count, int64_t expert) const {
  for (int half = 0; half < 2 && is_integer() && expert >= 0; ++half)
    for (int64_t k = first; k < first + count; k += 64)
      __builtin_prefetch(weights_ + format_.powers_offset(expert, half) + k);
}

void InputLayout::prepare(const void* values, DType dtype, int64_t first, int64_t count, Experts experts,
                          char* row) const {
  const int64_t most = kMaxRun / group * group;
  for (int64_t done = 0; done < count; done += most) {
    const int64_t real = std::min(most, count - done), padded = round_up(real, group);
    alignas(64) float floats[kMaxRun];
    with_float_type(dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < padded; k += kLanes)
        store(floats + k, k < real ? load(static_cast<const T*>(values) + done + k, real - k) : f32v{});
    });
    if (is_integer()) {
      round_run({floats, first + done, real, experts, row});
      continue;
    }
    char* out = row + (first + done) / group * group_bytes;
    const int header = format_.element == Element::FLOAT ? 0 : sizeof(GroupHeader);
    for (int64_t k = 0; k < real; k += group, out += group_bytes) {
      if (header) write(out, GroupHeader{constant_factor(format_), 0, 0});
      store_as(product == Product::FLOAT32 ? DType::F32 : DType::BF16, out + header, 0, floats + k, group);
    }
  }
}

// The arithmetic that a weight gets, for reports.
QMOE_EXPORT int qmoe_product(const Format* format, DType activations, int64_t coarse, Product* out) {
  *out = choose_product(*format, activations, coarse ? Role::COARSE : Role::DENSE);
  return 0;
}

}  // namespace qmoe

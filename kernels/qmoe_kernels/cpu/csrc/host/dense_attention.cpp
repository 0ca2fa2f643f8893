// One token's attention over keys and values that lie as transformers keeps them.
#include <omp.h>

#include <limits>

#include "simd.h"

namespace qmoe {
namespace {

constexpr int kHeads = 4;  // that share one pass over a key head

// `_Past` in dense_attention.py. Keys and values are [sequences, heads, capacity, size], of which `length`
// tokens are in use. The mask, if any, is [sequences, length].
struct Past {
  void *keys, *values;
  const bool* mask;
  DType dtype;
  int64_t sequences, heads, capacity, length, key_size, value_size;
};

// H queries of the key head `head`, counted through the sequences. `scratch` has room for them as floats,
// and then for their scores.
template <class T, int H>
void attend(const Past& past, int64_t head, const T* query, float scale, T* out, float* scratch) {
  const int64_t length = past.length, size = past.key_size, width = past.value_size;
  const int64_t padded = round_up(size, kLanes), stride = round_up(length, kLanes);
  const T* keys = static_cast<const T*>(past.keys) + head * past.capacity * size;
  const T* values = static_cast<const T*>(past.values) + head * past.capacity * width;
  const bool* mask = past.mask ? past.mask + head / past.heads * length : nullptr;
  float* scores = scratch + H * padded;
  for (int h = 0; h < H; ++h) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(scratch + h * padded + i, load(query + h * size + i, size - i) * scale);
    std::fill_n(scores + h * stride, stride, -kInfinity);
  }
  for (int64_t token = 0; token < length; ++token) {
    if (mask && !mask[token]) continue;
    f32v sums[H] = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      __builtin_prefetch(keys + (token + 16) * size + i),
          __builtin_prefetch(values + token * width + i, 0, 2);
      const f32v key = load(keys + token * size + i, size - i);
      QMOE_UNROLL (h, H) sums[h] = fma(key, load(scratch + h * padded + i), sums[h]);
    }
    QMOE_UNROLL (h, H) scores[h * stride + token] = reduce_sum(sums[h]);
  }
  float totals[H];
  for (int h = 0; h < H; ++h) {
    float* row = scores + h * stride;
    f32v greatest = splat(std::numeric_limits<float>::lowest()), total{};
    for (int64_t i = 0; i < length; i += kLanes) greatest = max(load(row + i), greatest);
    const float top = reduce_max(greatest);
    for (int64_t i = 0; i < length; i += kLanes)
      store(row + i, exp(load(row + i) - top)), total += load(row + i);
    totals[h] = std::max(reduce_sum(total), 1.f);  // Less only if every token is masked.
  }
  for (int64_t first = 0; first < width; first += 4 * kLanes) {
    f32v sums[H][4] = {};
    for (int64_t token = 0; token < length; ++token) {
      if (mask && !mask[token]) continue;
      QMOE_UNROLL (v, 4) {
        const int64_t i = first + v * kLanes;
        if (i >= width) continue;
        const f32v value = load(values + token * width + i, width - i);
        QMOE_UNROLL (h, H) sums[h][v] = fma(value, splat(scores[h * stride + token]), sums[h][v]);
      }
    }
    QMOE_UNROLL (h, H) {
      QMOE_UNROLL (v, 4) {
        const int64_t i = first + v * kLanes;
        if (i < width) store(out + h * width + i, sums[h][v] / totals[h], width - i);
      }
    }
  }
}

}  // namespace

// query [sequences, heads, group, key_size] -> out [sequences, heads, group, value_size]. Unless they are
// null, key and value [sequences, heads, size] are first written as the last token in use.
QMOE_EXPORT int qmoe_dense_attention(const void* address, const void* query, const void* key,
                                     const void* value, void* out, int64_t group, float scale) {
  return guarded([&] {
    const Past& past = *static_cast<const Past*>(address);
    if (past.length < 1 || past.length > past.capacity) throw std::out_of_range("the cache has no room");
    const int64_t heads = past.sequences * past.heads, parts = ceil_div(group, kHeads);
    const int64_t room = kHeads * (round_up(past.key_size, kLanes) + round_up(past.length, kLanes));
    const Buffer<float> scratch(omp_get_max_threads() * room);
    with_float_type(past.dtype, [&]<class T>(T) {
      const auto append = [&](const void* from, void* to, int64_t size) {
        for (int64_t head = 0; from && head < heads; ++head)
          std::copy_n(static_cast<const T*>(from) + head * size, size,
                      static_cast<T*>(to) + (head * past.capacity + past.length - 1) * size);
      };
      append(key, past.keys, past.key_size), append(value, past.values, past.value_size);
#pragma omp parallel for
      for (int64_t job = 0; job < heads * parts; ++job) {
        const int64_t head = job / parts, first = job % parts * kHeads, row = head * group + first;
        unroll<kHeads>([&](auto less) {
          if (less + 1 == std::min<int64_t>(kHeads, group - first))
            attend<T, less + 1>(past, head, static_cast<const T*>(query) + row * past.key_size, scale,
                                static_cast<T*>(out) + row * past.value_size,
                                scratch.get() + omp_get_thread_num() * room);
        });
      }
    });
  });
}

}  // namespace qmoe

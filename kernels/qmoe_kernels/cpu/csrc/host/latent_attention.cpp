// Causal attention over a compressed cache (MLA): one vector for each token is every head's key, and its
// first values are every head's value.
//
// The cache holds that vector once, so it cannot lie both ways as attention.cpp's tiles do. Instead the lanes
// are query rows. Both products then broadcast the cache's scalars, and the softmax stays within a lane.
#include <omp.h>

#include <limits>
#include <vector>

#include "batch.h"
#include "matrix.h"

namespace qmoe {
namespace {

constexpr int kRows = 16;  // query rows in a task
constexpr int kVectors = kRows / kLanes;
constexpr int kBand = 8 / kVectors;  // results of a product that are summed side by side
constexpr int kChunk = 16;           // keys between updates of the softmax

// sums[j] = sums[j] * keep + the sum over k of a[j * across + k * along] * b[k], for kBand values of j.
// sums[j], keep and b[k] have a lane for each query row. Without `keep`, the sums start from zero.
QMOE_INLINE void multiply(const float* a, int64_t across, int64_t along, const float* b, int64_t depth,
                          const f32v* keep, float* sums) {
  f32v totals[kBand * kVectors];
  QMOE_UNROLL(i, kBand * kVectors) totals[i] = keep ? load(sums + i * kLanes) * keep[i % kVectors] : f32v{};
  for (int64_t k = 0; k < depth; ++k)
    QMOE_UNROLL(i, kBand * kVectors) {
      const f32v scalar = splat(a[i / kVectors * across + k * along]);
      totals[i] = fma(scalar, load(b + k * kRows + i % kVectors * kLanes), totals[i]);
    }
  QMOE_UNROLL(i, kBand * kVectors) store(sums + i * kLanes, totals[i]);
}

// Up to kRows of one sequence's query rows. Row r is token r / heads and head r % heads.
struct Task {
  int64_t sequence, first_row, rows;
};

struct LatentAttention {
  const Batch& batch;
  const Matrix &cache, &query, &out;
  const int64_t heads;
  const float scale;
  const int64_t key_size = query.columns / heads, value_size = out.columns / heads;
  const int64_t block_size = cache.columns / key_size, padded = round_up(key_size, kRows);

  void run(const Matrix& appended) const {
    batch.check_pages(cache.rows, block_size, 0, true);
    std::vector<Task> tasks;
    for (int64_t s = batch.sequences - 1; s >= 0; --s)
      for (int64_t end = batch.queries(s) * heads; end > 0; end -= kRows)
        tasks.push_back({s, std::max<int64_t>(0, end - kRows), std::min<int64_t>(kRows, end)});
    const int64_t scratch_size = (2 * kRows + kChunk) * padded;
    const Buffer<float> scratch(omp_get_max_threads() * scratch_size);
#pragma omp parallel
    {
      float* own = scratch.get() + omp_get_thread_num() * scratch_size;
#pragma omp for
      for (int64_t token = 0; token < batch.tokens; ++token)
        if (const int64_t slot = batch.slots[token]; slot >= 0) {
          appended.read(token, 0, key_size, own);
          cache.write(slot / block_size, slot % block_size * key_size, key_size, own);
        }
#pragma omp for schedule(dynamic) nowait
      for (size_t i = 0; i < tasks.size(); ++i) attend(tasks[i], own);
    }
  }

  void attend(const Task& task, float* scratch) const {
    // queries and sums are [padded, kRows], and keys is [kChunk, padded].
    float *queries = scratch, *sums = queries + padded * kRows, *keys = sums + padded * kRows;
    std::fill_n(scratch, (2 * kRows + kChunk) * padded, 0.f);
    const auto token_of = [&](int64_t r) {
      return batch.query_starts[task.sequence] + (task.first_row + r) / heads;
    };
    const auto head_of = [&](int64_t r) { return (task.first_row + r) % heads; };
    int32_t positions[kRows] = {};
    for (int64_t r = 0; r < task.rows; ++r) {
      positions[r] = batch.past(task.sequence) + (task.first_row + r) / heads;
      query.read(token_of(r), head_of(r) * key_size, key_size, keys);
      for (int64_t i = 0; i < key_size; ++i) queries[i * kRows + r] = keys[i] * scale;
    }

    f32v greatest[kVectors], total[kVectors] = {};
    QMOE_UNROLL(v, kVectors) greatest[v] = splat(std::numeric_limits<float>::lowest());
    const int32_t* table = batch.block_table + task.sequence * batch.table_width;
    const int64_t end = positions[task.rows - 1] + 1;
    for (int64_t first = 0; first < end; first += kChunk) {
      const int64_t count = std::min<int64_t>(kChunk, end - first);
      for (int64_t at = first; at < first + count; ++at)
        cache.read(table[at / block_size], at % block_size * key_size, key_size,
                   keys + (at - first) * padded);
      alignas(64) float scores[kChunk * kRows];
      for (int64_t j = 0; j < count; j += kBand)
        multiply(keys + j * padded, padded, 1, queries, key_size, nullptr, scores + j * kRows);

      f32v keep[kVectors];
      QMOE_UNROLL(v, kVectors) {
        const auto score = [&](int64_t j) QMOE_LAMBDA {
          const f32v hidden = splat(-std::numeric_limits<float>::infinity());
          return read<i32v>(positions + v * kLanes) >= int32_t(first + j)
                     ? load(scores + j * kRows + v * kLanes)
                     : hidden;
        };
        f32v top = greatest[v];
        for (int64_t j = 0; j < count; ++j) top = max(score(j), top);
        keep[v] = exp(greatest[v] - top);
        greatest[v] = top;
        total[v] *= keep[v];
        for (int64_t j = 0; j < count; ++j) {
          const f32v weight = exp(score(j) - top);
          store(scores + j * kRows + v * kLanes, weight);
          total[v] += weight;
        }
      }
      for (int64_t i = 0; i < value_size; i += kBand)
        multiply(keys + i, 1, padded, scores, count, keep, sums + i * kRows);
    }

    for (int64_t r = 0; r < task.rows; ++r) {
      const float share = 1 / total[r / kLanes][r % kLanes];
      for (int64_t i = 0; i < value_size; ++i) keys[i] = sums[i * kRows + r] * share;
      out.write(token_of(r), head_of(r) * value_size, value_size, keys);
    }
  }
};

}  // namespace

// Appends `keys` [tokens, key_size] to the cache [blocks, block_size * key_size], and attends.
// query is [tokens, heads * key_size], and out is [tokens, heads * value_size].
QMOE_EXPORT int qmoe_latent_attention(const Batch* batch, const Matrix* cache, const Matrix* query,
                                      const Matrix* keys, const Matrix* out, int64_t heads, float scale) {
  return guarded([&] { LatentAttention{*batch, *cache, *query, *out, heads, scale}.run(*keys); });
}

}  // namespace qmoe

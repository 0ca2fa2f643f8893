// Causal attention over a paged cache, with a running softmax.
//
// The cache is [blocks, kv_heads, block_size, 2 * head_size], read as tiles of 16 tokens. A tile holds its
// values as [16, head_size] and then its keys as [head_size, 16], so that both products are the same loop:
// scalars broadcast against rows of 16, with no sum across lanes.
//
// Where the CPU multiplies pairs of bfloat16, they are [8, head_size, 2] and [head_size / 2, 16, 2]:
// neighbours along each product's sum share a lane. The softmax's weights are then rounded to bfloat16, as on
// a GPU.
#include <omp.h>

#include <cmath>
#include <limits>
#include <vector>

#include "batch.h"
#include "panel.h"

namespace qmoe {
namespace {

constexpr int kTile = 16;  // tokens in a tile, and columns in a panel of a product
constexpr int kTiles = 4;
constexpr int kChunk = kTiles * kTile;  // keys between updates of the softmax
constexpr int kVectors = kTile / kLanes;
constexpr int kSums = kLanes == 16 ? 24 : 12;  // registers for a product's sums
constexpr int kRegisterRows = std::min(6, kSums / kVectors);
constexpr int kMostRows =
    kLanes == 16 ? 8 : kRegisterRows;  // if they are all of a task, which then reads the cache once
constexpr int kTaskRows = 48;          // query rows that share one pass over the cache

// A matrix: where it starts, and the distance between its rows.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};

// R rows of a product, in registers. The fewer the rows, the more panels run side by side.
template <int R, bool Paired>
struct Block {
  static constexpr int kPanels = std::min<int>(kTiles, std::bit_floor(unsigned(kSums / (R * kVectors))));
  static constexpr int kWidth = kPanels * kVectors;
  f32v sums[R * kWidth] = {};

  QMOE_INLINE void read(Rows<float> from) {
#pragma GCC unroll 24
    for (int i = 0; i < R * kWidth; ++i) sums[i] = load(from[i / kWidth] + i % kWidth * kLanes);
  }

  QMOE_INLINE void write(Rows<float> to, float factor) const {
#pragma GCC unroll 24
    for (int i = 0; i < R * kWidth; ++i) store(to[i / kWidth] + i % kWidth * kLanes, sums[i] * factor);
  }

  // Adds a [R, depth] @ b, where panel p of b is `panel(p)` [depth, 16]. Prefetches `ahead(p)` further on.
  QMOE_INLINE void add(Rows<float> a, int64_t depth, auto panel, auto ahead) {
    for (int64_t k = 0; k < depth; ++k)
#pragma GCC unroll 24
      for (int i = 0; i < R * kWidth; ++i) {
        const int row = i / kWidth, p = i % kWidth / kVectors, column = i % kVectors * kLanes;
        if (row == 0 && column == 0) __builtin_prefetch(panel(p)[k] + ahead(p), 0, 2);
        const f32v left = f32v(qmoe::read<int32_t>(a[row] + k) + i32v{}), right = load(panel(p)[k] + column);
#if defined(QMOE_BF16)
        if (Paired) sums[i] = _mm512_dpbf16_ps(sums[i], __m512bh(left), __m512bh(right));
#endif
        if (!Paired) sums[i] = fma(left, right, sums[i]);
      }
  }
};

// `_Layer` in host_ops.py. A window or cap of zero means none.
struct Layer {
  DType dtype;
  int64_t heads, kv_heads, head_size;
  void* cache;
  int64_t blocks, block_stride, block_size, window;
  const float* alibi_slopes;
  const void* sinks;
  DType sink_dtype;
  float scale, softcap;
};

// Some of one sequence's query rows for one KV head. Row r is token r / group and head r % group of the
// group.
struct Task {
  int64_t sequence, kv_head, first_row, rows;
};

template <class T, bool Paired>
class Attention : Layer, Batch {
  // What a lane holds of the cache. A pair is moved as if it were a float.
  using Lane = std::conditional_t<Paired, float, T>;
  static constexpr int kPer = Paired ? 2 : 1;

 public:
  Attention(const Layer& layer, const Batch& batch) : Layer(layer), Batch(batch) {}

  void run(Rows<const T> query, Rows<const T> key, Rows<const T> value, Rows<T> out) const {
    if (head_size < kTiles) throw std::invalid_argument("attention: a head needs at least 4 values");
    check_pages(blocks, block_size, window, key.data != nullptr);
    const std::vector<Task> tasks = split(omp_get_max_threads());
    const int64_t scratch_size =
        kTaskRows * 2 * padded_ + kMostRows * kChunk + Paired * kTiles * kTile * padded_;
    const Buffer<float> scratch(omp_get_max_threads() * scratch_size);
#pragma omp parallel
    {
      if (key.data) {
#pragma omp for collapse(2) schedule(static)
        for (int64_t head = 0; head < kv_heads; ++head)
          for (int64_t token = 0; token < tokens; ++token)
            append(slots[token], head, key[token] + head * head_size, value[token] + head * head_size);
      }
#pragma omp for schedule(dynamic) nowait
      for (size_t i = 0; i < tasks.size(); ++i)
        attend(tasks[i], query, out, scratch.get() + omp_get_thread_num() * scratch_size);
    }
  }

 private:
  const int64_t group_ = heads / kv_heads, padded_ = round_up(head_size, kChunk);

  int64_t first_visible(int64_t position) const {
    return window ? std::max<int64_t>(0, position + 1 - window) : 0;
  }

  T* tile(int64_t block, int64_t head, int64_t offset) const {
    return static_cast<T*>(cache) + block * block_stride +
           (head * block_size + offset / kTile * kTile) * 2 * head_size;
  }

  // Tasks as large as keep every thread busy, a sequence's later and longer rows first.
  std::vector<Task> split(int64_t threads) const {
    const int64_t size = std::clamp<int64_t>(query_starts[sequences] * heads / threads, 1, kTaskRows);
    std::vector<Task> tasks;
    for (int64_t s = sequences - 1; s >= 0; --s)
      for (int64_t head = 0; head < kv_heads; ++head)
        for (int64_t end = queries(s) * group_; end > 0; end -= size)
          tasks.push_back({s, head, std::max<int64_t>(0, end - size), std::min(size, end)});
    return tasks;
  }

  void append(int64_t slot, int64_t head, const T* key, const T* value) const {
    if (slot < 0) return;  // padding
    T* values = tile(slot / block_size, head, slot % block_size);
    const int64_t token = slot % kTile;
    for (int64_t i = 0; i < head_size; ++i) {
      values[(token / kPer * head_size + i) * kPer + token % kPer] = value[i];
      values[head_size * kTile + (i / kPer * kTile + token) * kPer + i % kPer] = key[i];
    }
  }

  // One query row's running softmax: the greatest score so far, and the sum of e^(score - greatest).
  struct Softmax {
    int64_t token, head, position;
    float greatest = std::numeric_limits<float>::lowest();
    f32v total = {};  // Its lanes add up to the sum.
  };

  Softmax start(const Task& task, int64_t row) const {
    const int64_t index = (task.first_row + row) / group_;
    Softmax softmax{query_starts[task.sequence] + index,
                    task.kv_head * group_ + (task.first_row + row) % group_, past(task.sequence) + index};
    if (sinks)  // A sink is one more score, whose value is zero.
      with_float_type(sink_dtype, [&]<class S>(S) {
        const float sink = to_float(static_cast<const S*>(sinks)[softmax.head]);
        softmax.greatest = std::max(softmax.greatest, sink);
        softmax.total[0] = std::exp(sink - softmax.greatest);
      });
    return softmax;
  }

  // Turns a row's scores for the keys from `first` on into weights, and rescales its sum to match.
  QMOE_INLINE void weigh(Softmax& row, int64_t first, float* scores, float* sum) const {
    if (softcap || alibi_slopes || first < first_visible(row.position) || first + kChunk > row.position + 1)
      adjust(row, first, scores);
    f32v greatest = splat(row.greatest), weights[kChunk / kLanes];
    QMOE_UNROLL (v, kChunk / kLanes) greatest = max(load(scores + v * kLanes), greatest);
    if (count_above(greatest, row.greatest)) {
      const float top = reduce_max(greatest);
      const f32v shrink = exp(splat(row.greatest - top));
      for (int64_t i = 0; i < padded_; i += kLanes) store(sum + i, load(sum + i) * shrink);
      row.total *= shrink;
      row.greatest = top;
    }
    f32v total = row.total;
    QMOE_UNROLL (v, kChunk / kLanes) total += weights[v] = exp(load(scores + v * kLanes) - row.greatest);
    row.total = total;
    QMOE_UNROLL (v, kChunk / kLanes / kPer) {
#if defined(QMOE_BF16)
      if constexpr (Paired) weights[v] = f32v(_mm512_cvtne2ps_pbh(weights[2 * v + 1], weights[2 * v]));
#endif
      store(scores + v * kLanes, weights[v]);
    }
  }

  // Caps, slopes and the mask.
  void adjust(const Softmax& row, int64_t first, float* scores) const {
    const i32v lanes = lane_numbers();
    const int32_t oldest = row.position - first_visible(row.position);
    for (int i = 0; i < kChunk; i += kLanes) {
      const i32v age = int32_t(row.position - first - i) - lanes;
      f32v score = load(scores + i);
      if (softcap)
        score = softcap - 2 * softcap / (exp(score * (2 / softcap)) + 1);  // softcap * tanh(score / softcap)
      if (alibi_slopes) score -= alibi_slopes[row.head] * to_floats(age);
      store(scores + i, u32v(age) <= uint32_t(oldest) ? score : splat(-kInfinity));
    }
  }

  // A tile of a chunk: which rows of its values are in use, and how far it is to the next chunk's.
  struct Tile {
    const Lane *keys, *values;
    int64_t first, count, ahead;
  };

  // For the tokens [first, first + count). Where that cuts a pair, the values are copied to `spare`
  // without the stale half, which a weight of zero would not hide if it were NaN.
  Tile open(const T* data, int64_t first, int64_t count, int64_t ahead, float* spare) const {
    const int64_t start = first / kPer, stop = count ? ceil_div(first + count, kPer) : start;
    Tile tile{reinterpret_cast<const Lane*>(data + kTile * head_size), reinterpret_cast<const Lane*>(data),
              start, stop - start, ahead / kPer};
    if constexpr (Paired) {
      if (!count || (first % 2 == 0 && count % 2 == 0)) return tile;
      for (int64_t pair = start; pair < stop; ++pair) {
        const uint32_t kept =
            (2 * pair >= first ? 0xffff : 0) | (2 * pair + 1 < first + count ? 0xffff0000 : 0);
        for (int64_t i = pair * head_size; i < pair * head_size + padded_; i += kLanes)
          write(spare + i, read<u32v>(tile.values + i) & kept);
      }
      tile.values = spare;
    }
    return tile;
  }

  template <int R>
  void score(const Tile* tiles, Rows<float> query, Rows<float> scores) const {
    using Product = Block<R, Paired>;
    for (int t = 0; t < kTiles; t += Product::kPanels) {
      if (std::none_of(tiles + t, tiles + t + Product::kPanels, [](auto& tile) { return tile.count; }))
        continue;
      const auto keys = [&](int p) { return Rows<const Lane>{tiles[t + p].keys, kTile}; };
      Product product;
      product.add(query, head_size / kPer, keys, [&](int p) { return tiles[t + p].ahead; });
      product.write({scores.data + t * kTile, kChunk}, scale);
    }
  }

  // Columns past head_size run on into the rest of the tile, and their sums are dropped.
  template <int R>
  void mix(const Tile* tiles, Rows<float> weights, Rows<float> sums) const {
    using Product = Block<R, Paired>;
    for (int64_t column = 0; column < head_size; column += Product::kPanels * kTile) {
      Product product;
      product.read({sums.data + column, padded_});
      for (int t = 0; t < kTiles; ++t) {
        const Tile& tile = tiles[t];
        const Lane* start = tile.values + tile.first * head_size + column;
        const auto values = [&](int p) { return Rows<const Lane>{start + p * kTile, head_size}; };
        product.add({weights.data + t * kTile / kPer + tile.first, kChunk}, tile.count, values,
                    [&](int) { return tile.ahead; });
      }
      product.write({sums.data + column, padded_}, 1);
    }
  }

  void attend(const Task& task, Rows<const T> query, Rows<T> out, float* scratch) const {
    const Rows<float> queries{scratch, padded_}, sums{queries[kTaskRows], padded_},
        scores{sums[kTaskRows], kChunk};
    Softmax rows[kTaskRows];
    for (int64_t r = 0; r < task.rows; ++r) {
      rows[r] = start(task, r);
      const T* from = query[rows[r].token] + rows[r].head * head_size;
      if (Paired) std::memcpy(queries[r], from, head_size * sizeof(T));
      else
        for (int64_t i = 0; i < head_size; i += kLanes) store(queries[r] + i, load(from + i, head_size - i));
    }
    std::fill_n(sums.data, task.rows * padded_, 0.f);

    // Only tokens begin..end are read. The rest of a tile is stale, and blocks before the window may be
    // reused.
    const int64_t begin = first_visible(rows[0].position), end = rows[task.rows - 1].position + 1;
    const int32_t* table = block_table + task.sequence * table_width;
    const auto tile_at = [&](int64_t at) {
      return tile(table[at / block_size], task.kv_head, at % block_size);
    };
    for (int64_t chunk = begin / kChunk * kChunk; chunk < end; chunk += kChunk) {
      Tile tiles[kTiles];
      for (int t = 0; t < kTiles; ++t) {
        // An unused tile stands on a used one, and its scores are masked.
        const int64_t at = chunk + t * kTile, first = std::clamp(at, begin, end - 1);
        const int64_t count = std::max<int64_t>(0, std::min(at + kTile, end) - std::max(at, begin));
        const T* data = tile_at(first);
        const int64_t ahead = at + kChunk < end ? tile_at(at + kChunk) - data : 0;
        tiles[t] = open(data, first % kTile, count, ahead, scores[kMostRows] + Paired * t * kTile * padded_);
      }
      for_even_runs(0, task.rows, task.rows <= kMostRows ? kMostRows : kRegisterRows,
                    [&](int64_t row, int count) {
                      unroll<kMostRows>([&](auto last) {
                        if (last != count - 1) return;
                        score<last + 1>(tiles, {queries[row], padded_}, scores);
                        for (int r = 0; r <= last; ++r) weigh(rows[row + r], chunk, scores[r], sums[row + r]);
                        mix<last + 1>(tiles, scores, {sums[row], padded_});
                      });
                    });
    }

    for (int64_t r = 0; r < task.rows; ++r) {
      T* to = out[rows[r].token] + rows[r].head * head_size;
      const float total = reduce_sum(rows[r].total);
      for (int64_t i = 0; i < head_size; i += kLanes) store(to + i, load(sums[r] + i) / total, head_size - i);
    }
  }
};

}  // namespace

// Appends key and value to the cache, unless they are null, and attends. Each token's heads are contiguous.
QMOE_EXPORT int qmoe_paged_attention(const void* layer, const void* batch, const void* query,
                                     int64_t query_stride, const void* key, int64_t key_stride,
                                     const void* value, int64_t value_stride, void* out) {
  return guarded([&] {
    const Layer& shape = *static_cast<const Layer*>(layer);
    const auto run = [&]<class T>(T, auto paired) {
      Attention<T, paired>(shape, *static_cast<const Batch*>(batch))
          .run({static_cast<const T*>(query), query_stride}, {static_cast<const T*>(key), key_stride},
               {static_cast<const T*>(value), value_stride},
               {static_cast<T*>(out), shape.heads * shape.head_size});
    };
#if defined(QMOE_BF16)
    if (shape.dtype == DType::BF16 && shape.head_size % 8 == 0) return run(bf16{}, std::true_type{});
#endif
    with_float_type(shape.dtype, [&](auto type) { run(type, std::false_type{}); });
  });
}

}  // namespace qmoe

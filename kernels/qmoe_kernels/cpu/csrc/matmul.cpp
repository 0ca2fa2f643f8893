// `matmul` and `grouped_matmul`: prepare every row once, then share out blocks of rows times runs of panels.
#include <algorithm>
#include <cstring>

#include "jobs.h"
#include "projection.h"
#include "transposed.h"

namespace qmoe {
namespace {

// Below this many multiplications, waking other threads costs more than it saves.
constexpr int64_t kThreadedWork = 1 << 16;

void multiply_blocks(const Projection& weight, const std::vector<Block>& blocks, const char* x, DType dtype,
                     int64_t tokens, void* out) {
  if (blocks.empty()) return;
  const Format& format = weight.format;
  const int64_t row_bytes = weight.inputs.row_bytes, panels = format.panels(), count = blocks.size();
  Jobs all_jobs(count * panels, panels, panels, tokens);
  const Buffer<char> prepared(tokens * row_bytes);
  std::vector<int64_t> experts(tokens, -1);
  for (const Block& block : blocks) std::fill_n(&experts[block.first], block.count, block.expert);
  weight.inputs.prefetch_powers(0, format.columns, experts[0]);

#pragma omp parallel if (tokens * format.rows * format.columns > kThreadedWork)
  {
#pragma omp for
    for (int64_t token = 0; token < tokens; ++token)
      weight.inputs.prepare(x + token * format.columns * float_bytes(dtype), dtype, 0, format.columns,
                            {&experts[token], 1}, prepared.get() + token * row_bytes);

    Jobs::Taker jobs(all_jobs);
    while (const auto job = jobs.take()) {
      const Block& block = blocks[job.first / panels];
      const char* rows[kMaxTokens];
      for (int m = 0; m < block.count; ++m) rows[m] = prepared.get() + (block.first + m) * row_bytes;
      for (int64_t panel = job.first % panels, stop = panel + job.count; panel < stop; ++panel) {
        const Place place{block.expert, panel}, next{block.expert, std::min(panel + 1, panels - 1)};
        const int64_t column = panel * kPanel, width = format.rows - column;
        with_float_type(dtype, [&]<class T>(T) {
          T* corner = static_cast<T*>(out) + block.first * format.rows + column;
          weight.multiply(place, next, rows, block.count, nullptr, [&](int m, int n, f32v value) {
            if (n < width) store(corner + m * format.rows + n, value, width - n);
          });
        });
      }
    }
  }
}

// The same for `x @ w`, with runs of spans in place of panels.
void multiply_transposed(const Transposed& weight, const std::vector<Block>& blocks, const char* x,
                         int64_t tokens, void* out) {
  if (blocks.empty()) return;
  const Format& format = weight.format;
  const int64_t spans = format.spans(), height = std::ranges::max(blocks, {}, &Block::count).count;
  const int64_t most = weight.most_spans(height), stride = most * format.span + kUnit;
  Jobs all_jobs(blocks.size() * spans, spans, most, tokens);
  const FloatRows inputs(tokens, format.rows);
  const Buffer<float> scratches(omp_get_max_threads() * height * stride);

#pragma omp parallel if (tokens * format.rows * format.columns > kThreadedWork)
  {
#pragma omp for
    for (int64_t token = 0; token < tokens; ++token) inputs.fill(token, x, weight.activations);

    float* scratch = scratches.get() + omp_get_thread_num() * height * stride;
    Jobs::Taker jobs(all_jobs);
    while (const auto job = jobs.take()) {
      const Block& block = blocks[job.first / spans];
      const int64_t first = job.first % spans * format.span,
                    width = std::min(job.count * format.span, format.columns - first);
      const float* rows[kMaxTokens];
      float* totals[kMaxTokens];
      for (int m = 0; m < block.count; ++m)
        rows[m] = inputs[block.first + m], totals[m] = scratch + m * stride;
      std::fill_n(scratch, block.count * stride, 0.f);
      weight.multiply(block.expert, rows, block.count, first, width, totals);
      for (int m = 0; m < block.count; ++m)
        store_as(weight.activations, out, (block.first + m) * format.columns + first, totals[m], width);
    }
  }
}

// `_Product` in ops.py. A TRANSPOSED product has no bias.
enum class Kind : int64_t { PLAIN, COARSE, TRANSPOSED };

void multiply(Kind kind, const Format& format, const char* weights, const float* row_scale, const char* bias,
              DType bias_dtype, const std::vector<Block>& blocks, const char* x, DType dtype, int64_t tokens,
              void* out) {
  if (kind == Kind::TRANSPOSED)
    return multiply_transposed({format, weights, row_scale, dtype}, blocks, x, tokens, out);
  const Role role = kind == Kind::COARSE ? Role::COARSE : Role::DENSE;
  multiply_blocks({format, weights, row_scale, bias, bias_dtype, dtype, role}, blocks, x, dtype, tokens, out);
}

}  // namespace

QMOE_EXPORT int qmoe_matmul(const Format* format, const char* weights, const float* row_scale,
                            const char* bias, DType bias_dtype, const char* x, DType dtype, int64_t tokens,
                            char* out, Kind kind) {
  return guarded([&] {
    std::vector<Block> blocks;
    add_blocks(blocks, 0, 0, tokens);
    multiply(kind, *format, weights, row_scale, bias, bias_dtype, blocks, x, dtype, tokens, out);
  });
}

QMOE_EXPORT int qmoe_grouped_matmul(const Format* format, const char* weights, const float* row_scale,
                                    const char* bias, DType bias_dtype, const char* x, DType dtype,
                                    int64_t tokens, char* out, const void* offsets, DType offsets_dtype,
                                    const void* ids, DType ids_dtype, int64_t groups, Kind kind) {
  return guarded([&] {
    const Indices edges{offsets, offsets_dtype}, experts{ids, ids_dtype};
    const int64_t out_bytes =
        (kind == Kind::TRANSPOSED ? format->columns : format->rows) * float_bytes(dtype);
    std::vector<Block> blocks;
    int64_t covered = 0;
    const auto clear_until = [&](int64_t row) {
      std::memset(out + covered * out_bytes, 0, (row - covered) * out_bytes);
    };
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t start = edges[group], stop = edges[group + 1], expert = experts[group];
      if (start < covered || stop < start || stop > tokens)
        throw std::out_of_range("offsets " + std::to_string(start) + " and " + std::to_string(stop) +
                                " are out of order or out of range for " + std::to_string(tokens) + " rows");
      if (!is_expert(expert, format->matrices)) continue;
      clear_until(start);
      add_blocks(blocks, expert, start, stop);
      covered = stop;
    }
    clear_until(tokens);
    multiply(kind, *format, weights, row_scale, bias, bias_dtype, blocks, x, dtype, tokens, out);
  });
}

}  // namespace qmoe

// `embedding`: weights decode a vector of rows at a time, so neighbouring ids share the work.
#include "dequantize.h"
#include "projection.h"

namespace qmoe {
namespace {

// The tokens [start, stop).
void look_up(const Format& format, const char* weights, const float* row_scale, Indices ids, int64_t start,
             int64_t stop, DType dtype, char* out) {
  for (int64_t first = 0; first < format.columns; first += format.span) {
    const int64_t count = std::min(format.span, format.columns - first);
    f32v columns[kMaxSpan];
    for (int64_t token = start; token < stop; ++token) {
      const int64_t id = ids[token];
      alignas(64) float values[kMaxSpan];
      if (format.element == Element::FLOAT) {
        with_float_type(DType(format.scale), [&]<class T>(T) {
          const T* row = reinterpret_cast<const T*>(weights) + id * format.columns + first;
          for (int k = 0; k < count; k += kLanes) store(values + k, load(row + k, count - k));
        });
      } else {
        if (token == start || id / kLanes != ids[token - 1] / kLanes)
          dequantize_columns(format, weights, 0, id / kLanes * kLanes, first, count, columns);
        for (int k = 0; k < round_up(count, kUnit); ++k) values[k] = columns[k][id % kLanes];
      }
      const float scale = row_scale ? row_scale[id] : 1;
      for (int k = 0; k < count; k += kLanes) store(values + k, load(values + k) * scale);
      store_as(dtype, out, token * format.columns + first, values, count);
    }
  }
}

}  // namespace

QMOE_EXPORT int qmoe_embedding(const Format* format, const char* weights, const float* row_scale,
                               const void* ids, DType ids_dtype, int64_t tokens, char* out, DType dtype) {
  return guarded([&] {
    const Indices rows{ids, ids_dtype};
    for (int64_t token = 0; token < tokens; ++token)
      if (rows[token] < 0 || rows[token] >= format->rows)
        throw std::out_of_range("token id " + std::to_string(rows[token]) + " is out of range for " +
                                std::to_string(format->rows) + " rows");
#pragma omp parallel for if (tokens > kBand)
    for (int64_t start = 0; start < tokens; start += kBand)
      look_up(*format, weights, row_scale, rows, start, std::min(start + kBand, tokens), dtype, out);
  });
}

}  // namespace qmoe

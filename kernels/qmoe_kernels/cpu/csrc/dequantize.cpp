#include "dequantize.h"

#include <sys/mman.h>

namespace qmoe {
namespace {

// In the order of operations of `QuantizedTensor.dequantize`.
template <Element E, int Bits>
void dequantize_units(const Format& format, const char* header, int skipped, int vector, int count,
                      f32v* out) {
  using Code = ExactDecoder<E, Bits>;
  const float factor = constant_factor(format);
  const int64_t ahead = std::min<int64_t>(format.band_bytes, 4096);
  Code decoder;
  for (int k = 0; k < count; header += format.span_bytes(), skipped = 0) {
    const SpanTerms terms(format, header, vector);
    const auto real = [&](f32v code)
                          QMOE_LAMBDA { return (code - terms.zero) * factor * terms.scale + terms.offset; };
    const char* unit = header + format.header_bytes + skipped / kUnit * Code::kBytes;
    for (const int stop = std::min<int64_t>(count, k + format.span - skipped); k < stop;
         k += kUnit, unit += Code::kBytes) {
      QMOE_UNROLL (line, (Code::kBytes + 63) / 64) __builtin_prefetch(unit + ahead + line * 64);
      QMOE_UNROLL (step, Code::Sums::kSteps) {
        if (E == Element::E4M3 && vector) decoder.decode(unit, step, 0);  // which fills the decoder's buffer
        const i32v codes = decoder.decode(unit, step, vector);
        f32v* at = out + k + Code::position(step);
        if constexpr (E == Element::E4M3) *at = real(f32v(codes));
        else at[0] = real(to_floats(codes & 0xffff)), at[kUnit / 2] = real(to_floats(codes >> 16));
      }
    }
  }
}

// Faulting in small pages would take longer than all the decoding.
void ask_for_huge_pages(char* start, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (bytes >= 16 * kHugePage)
    madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

void dequantize_columns(const Format& format, const char* weights, int64_t matrix, int64_t row, int64_t first,
                        int count, f32v* out) {
  const char* header = weights + format.band_offset(matrix, row) + first / format.span * format.span_bytes();
  with_code(format, [&](auto element, auto bits) {
    dequantize_units<element, bits>(format, header, first % format.span, row % kBand / kLanes, count, out);
  });
}

// A whole quantized weight.
QMOE_EXPORT int qmoe_dequantize(const Format* of, const char* weights, const float* row_scale, char* out,
                                DType dtype) {
  const Format format = *of;
  const int64_t vectors = ceil_div(format.rows, kLanes),
                size = format.matrices * format.rows * format.columns;
  with_float_type(dtype, [&]<class T>(T) {
    ask_for_huge_pages(out, size * sizeof(T));
#pragma omp parallel for if (size > 1 << 16)
    for (int64_t job = 0; job < format.matrices * vectors; ++job) {
      const int64_t matrix = job / vectors, row = job % vectors * kLanes, height = format.rows - row;
      for (int64_t first = 0; first < format.columns; first += kMaxSpan) {
        T* corner = reinterpret_cast<T*>(out) + (matrix * format.rows + row) * format.columns + first;
        const int count = std::min<int64_t>(kMaxSpan, format.columns - first);
        // Rows that are a power of two apart share a set of the cache, so each is written in one go.
        f32v tile[kLanes][kMaxSpan / kLanes];
        dequantize_rows(format, weights, row_scale, matrix, row, first, count,
                        [&](int i, int k, f32v values) QMOE_LAMBDA { tile[i][k / kLanes] = values; });
        for (int i = 0; i < std::min<int64_t>(height, kLanes); ++i, corner += format.columns)
          for (int k = 0; k < count; k += kLanes) {
            __builtin_prefetch(corner + kMaxSpan + k, 1, 2);
            store(corner + k, tile[i][k / kLanes], count - k);
          }
      }
    }
  });
  return 0;
}

}  // namespace qmoe

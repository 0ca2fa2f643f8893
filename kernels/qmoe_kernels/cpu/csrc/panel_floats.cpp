// Float weights, read where they lie: lanes run along K and are summed at the end.
#include "panel.h"
#include "simd.h"

namespace qmoe {
namespace {

constexpr int kRows = 4;
constexpr int kRowGap =
    kPanel / kRows;  // A tile's rows lie far apart, so that each is part of a long stream.
constexpr int kTokens = kLanes == 16 ? 6 : 3;

// Adds columns [k, k + count) of kRows rows of weights times M rows of inputs.
template <class T, int M>
QMOE_INLINE void add_columns(const T* const (&weights)[kRows], const char* const* rows, int64_t k,
                             int64_t count, f32v (&sums)[M][kRows]) {
  f32v x[M];
  QMOE_UNROLL (m, M) x[m] = load(reinterpret_cast<const float*>(rows[m]) + k);
  QMOE_UNROLL (r, kRows) {
    const f32v weight = load(weights[r] + k, count);
    QMOE_UNROLL (m, M) sums[m][r] = fma(weight, x[m], sums[m][r]);
  }
}

template <class T, int M>
void tiles(const T* weights, int64_t columns, int height, const char* const* rows, PanelRow* out) {
  for (int first = 0; first < std::min(height, kRowGap); ++first) {
    const T* w[kRows];
    f32v sums[M][kRows];
    QMOE_UNROLL (r, kRows) {
      w[r] = weights + std::min(first + r * kRowGap, height - 1) * columns;
      QMOE_UNROLL (m, M) sums[m][r] = f32v{};
    }
    // The ragged end goes first, which keeps its scratch memory out of the main loop.
    const int64_t whole = columns - columns % kLanes;
    if (whole < columns) add_columns(w, rows, whole, columns - whole, sums);
    for (int64_t k = 0; k < whole; k += kLanes) {
      if (k * sizeof(T) % 64 == 0) {
        QMOE_UNROLL (r, kRows) __builtin_prefetch(w[r] + k + kPrefetchBytes / sizeof(T));
      }
      add_columns(w, rows, k, kLanes, sums);
    }
    QMOE_UNROLL (m, M) {
      QMOE_UNROLL (r, kRows) out[m][first + r * kRowGap] = reduce_sum(sums[m][r]);
    }
  }
}

}  // namespace

void multiply_floats(const Format& format, const char* weights, int height, const char* const* rows,
                     int count, PanelRow* out) {
  if (height < kPanel) std::memset(out, 0, count * sizeof(PanelRow));
  with_float_type(DType(format.scale), [&]<class T>(T) {
    for_even_runs(0, count, kTokens, [&](int first, int size) {
      unroll<kTokens>([&](auto less) {
        if (size == less + 1)
          tiles<T, less + 1>(reinterpret_cast<const T*>(weights), format.columns, height, rows + first,
                             out + first);
      });
    });
  });
}

}  // namespace qmoe

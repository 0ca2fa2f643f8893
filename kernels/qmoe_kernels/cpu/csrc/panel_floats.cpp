// Float weights, read where they lie: lanes run along K and are summed at the end.
#include "panel.h"
#include "simd.h"

namespace qmoe {
namespace {

constexpr int kRows = 4;
constexpr int kTokens = kLanes == 16 ? 6 : 3;

template <class T, int M>
void tiles(const T* weights, int64_t columns, int height, const char* const* rows, PanelRow* out) {
  for (int first = 0; first < height; first += kRows) {
    const T* w[kRows];
    for (int r = 0; r < kRows; ++r) w[r] = weights + std::min(first + r, height - 1) * columns;
    f32v sums[M][kRows] = {};
    const auto step = [&](int64_t k, int64_t count) QMOE_LAMBDA {
      f32v x[M];
      unroll<M>([&](auto m) QMOE_LAMBDA { x[m] = load(reinterpret_cast<const float*>(rows[m]) + k); });
      unroll<kRows>([&](auto r) QMOE_LAMBDA {
        const f32v weight = load(w[r] + k, count);
        unroll<M>([&](auto m) QMOE_LAMBDA { sums[m][r] = fma(weight, x[m], sums[m][r]); });
      });
    };
    int64_t k = 0;
    for (; k + kLanes <= columns; k += kLanes) step(k, kLanes);
    if (k < columns) step(k, columns - k);
    unroll<M>([&](auto m) QMOE_LAMBDA {
      unroll<kRows>([&](auto r) QMOE_LAMBDA { out[m][first + r] = reduce_sum(sums[m][r]); });
    });
  }
}

}  // namespace

void multiply_floats(const Format& format, const char* weights, int height, const char* const* rows, int count,
                     PanelRow* out) {
  if (height < kPanel) std::memset(out, 0, count * sizeof(PanelRow));
  with_float_type(DType(format.scale), [&]<class T>(T) {
    for_even_runs(0, count, kTokens, [&](int first, int size) {
      unroll<kTokens>([&](auto less) {
        if (size == less + 1)
          tiles<T, less + 1>(reinterpret_cast<const T*>(weights), format.columns, height, rows + first, out + first);
      });
    });
  });
}

}  // namespace qmoe

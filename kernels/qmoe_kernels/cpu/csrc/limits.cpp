// Loops that run at the machine's limits, for benchmarks to compare with.
#include <omp.h>

#include "decoders.h"
#include "huge_pages.h"

namespace qmoe {
namespace {

constexpr int kChains = 12;

template <class Steps>
void multiply_registers(int64_t rounds) {
  const volatile typename Steps::Input unknown = 0;  // so that no chain can stand in for another
  [[maybe_unused]] volatile float sink;
  const typename Steps::Weights zeros{}, operand = unknown - zeros;
  typename Steps::Sums sums[kChains];
  QMOE_UNROLL for (int i = 0; i < kChains; ++i) sums[i].start(0), sums[i].add(unknown - zeros, operand);
  do {
    QMOE_UNROLL for (int i = 0; i < kChains; ++i) sums[i].add(operand, operand);
  } while (--rounds > 0);
  QMOE_UNROLL for (int i = 0; i < kChains; ++i) sink = sums[i].total()[0];
}

}  // namespace

// Gives memory the pages that packed weights get, and touches it.
QMOE_EXPORT int qmoe_fill_memory(char* data, int64_t bytes) {
  advise_huge_pages(data, bytes);
#pragma omp parallel for
  for (int64_t at = 0; at < bytes; at += 4096) data[at] = 1;
  return 0;
}

// Reads every cache line once. Each thread follows four streams, which is faster than one.
QMOE_EXPORT int qmoe_read_memory(const char* data, int64_t bytes) {
  const int64_t quarter = bytes / 4;
#pragma omp parallel
  {
    i32v seen{};
#pragma omp for nowait
    for (int64_t at = 0; at <= quarter - 64; at += 64)
      QMOE_UNROLL for (int part = 0; part < 4 * 64; part += sizeof seen)
        seen ^= read<i32v>(data + part / 64 * quarter + at + part % 64);
    [[maybe_unused]] volatile int32_t sink = reduce_max(seen);
  }
  return 0;
}

// Does `products` multiply-adds on registers, in int16 or float32, shared among the threads.
QMOE_EXPORT int qmoe_multiply_registers(int64_t integer, int64_t products) {
#pragma omp parallel
  {
    const int64_t rounds = products / (omp_get_num_threads() * kChains * kLanes);
    if (integer) multiply_registers<IntegerSteps>(rounds / 2);
    else multiply_registers<FloatSteps>(rounds);
  }
  return 0;
}

}  // namespace qmoe

// Loops that run at the machine's limits, for benchmarks to compare with.
#include <omp.h>

#include "decoders.h"

namespace qmoe {
namespace {

constexpr int kChains = 12;

template <class Steps>
void multiply_registers(int64_t rounds) {
  const volatile typename Steps::Input unknown = 0;  // so that no chain can stand in for another
  [[maybe_unused]] volatile float sink;
  const typename Steps::Weights zeros{}, operand = unknown - zeros;
  typename Steps::Sums sums[kChains];
  QMOE_UNROLL (i, kChains) sums[i].start(0), sums[i].add(unknown - zeros, operand);
  do {
    QMOE_UNROLL (i, kChains) sums[i].add(operand, operand);
  } while (--rounds > 0);
  QMOE_UNROLL (i, kChains) sink = sums[i].total()[0];
}

}  // namespace

// The exclusive or of every word of a multiple of 256 bytes. Four streams for each thread are faster than
// one.
QMOE_EXPORT int qmoe_read_memory(const char* data, int64_t bytes, int32_t* checksum) {
  const int64_t quarter = bytes / 4;
#pragma omp parallel
  {
    i32v seen{};
#pragma omp for nowait
    for (int64_t at = 0; at <= quarter - 64; at += 64) {
      QMOE_UNROLL (stream, 4) {
        QMOE_UNROLL (v, 64 / sizeof seen) seen ^= read<i32v>(data + stream * quarter + at + v * sizeof seen);
      }
    }
    const int32_t word = reduce(seen, [](auto a, auto b) { return a ^ b; });
#pragma omp atomic
    *checksum ^= word;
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

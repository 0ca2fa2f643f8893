// Loops that run at the machine's limits, for benchmarks to compare with.
#include <omp.h>

#include "products.h"

namespace qmoe {
namespace {

constexpr int kChains = 12;

template <class Sums>
void multiply_registers(int64_t products) {
  int64_t rounds = products / (omp_get_num_threads() * kChains * kLanes * kUnit / Sums::kSteps);
  const volatile int32_t unknown = 0;  // so that no chain can stand in for another
  [[maybe_unused]] volatile float sink;
  const i32v zeros{}, operand = unknown - zeros;
  Sums sums[kChains];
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

// Does `products` multiply-adds on registers, shared among the threads.
QMOE_EXPORT int qmoe_multiply_registers(Product product, int64_t products) {
#pragma omp parallel
  {
    if (product == Product::FLOAT32) multiply_registers<Float32Sums>(products);
    if (product == Product::INT16) multiply_registers<Int16Sums>(products);
#if defined(QMOE_INT8)
    if (product == Product::INT8) multiply_registers<Int8Sums>(products);
#endif
#if defined(QMOE_BF16)
    if (product == Product::BFLOAT16) multiply_registers<Bfloat16Sums>(products);
#endif
  }
  return 0;
}

}  // namespace qmoe

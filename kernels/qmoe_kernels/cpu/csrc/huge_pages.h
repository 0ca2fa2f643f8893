#pragma once

#include <sys/mman.h>

#include "abi.h"

namespace qmoe {

// Asks for huge pages, before the memory is first written. Streaming over them misses the TLB far less.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kPage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(data);
  const int64_t start = round_up(address, kPage), stop = (address + bytes) / kPage * kPage;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

}  // namespace qmoe

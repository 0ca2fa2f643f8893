// The system calls behind numa.py and pages.py.
#include <sys/syscall.h>
#include <unistd.h>

#include "abi.h"

// `start` is on a page's edge, and `nodes` has a bit for each. Where the system refuses, nothing changes.
QMOE_EXPORT int qmoe_interleave(void* start, int64_t bytes, uint64_t nodes) {
  constexpr long kDefault = 0, kInterleave = 3;  // from linux/mempolicy.h
  int policy = -1;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) == 0 && policy == kDefault)
    syscall(SYS_mbind, start, bytes, kInterleave, &nodes, 64L, 0L);
  return 0;
}

// Threads that filled one page together would all wait for the one that faults it in.
QMOE_EXPORT int qmoe_touch(char* start, int64_t bytes) {
#pragma omp parallel for
  for (int64_t at = 0; at < bytes; at += 4096) start[at] = 0;
  return 0;
}

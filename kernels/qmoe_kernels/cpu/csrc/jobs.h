// Hands out a range of items to threads. Early jobs are long, so that weights stream without a break, and
// late ones short, so that the threads finish together.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace qmoe {

class Jobs {
 public:
  struct Job {
    int64_t first, count;
    explicit operator bool() const { return count > 0; }
  };

  // A job has at most `most` items, and crosses no multiple of `period`.
  Jobs(int64_t items, int64_t period, int64_t most) : items_(items), period_(period), most_(most) {}

  Job take() {
    int64_t first = next_.load(std::memory_order_relaxed), count;
    do {
      const int64_t left = items_ - first,
                    share = std::max<int64_t>(left * 4 / (5 * omp_get_num_threads()), 1);
      count = std::min({left, share, most_, period_ - first % period_});
    } while (count && !next_.compare_exchange_weak(first, first + count, std::memory_order_relaxed));
    return {first, count};
  }

 private:
  const int64_t items_, period_, most_;
  alignas(64) std::atomic<int64_t> next_{0};
};

}  // namespace qmoe

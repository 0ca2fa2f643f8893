// Hands out a range of items to threads. Early jobs are long, so that weights stream without a break, and
// late ones short, so that the threads finish together.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace qmoe {

// With no more tokens than this, every item takes about as long as reading its weights.
constexpr int kFewTokens = 4;

class Jobs {
 public:
  struct Job {
    int64_t first, count;
    explicit operator bool() const { return count > 0; }
  };

  // A job has at most `most` items, and crosses no multiple of `period`.
  Jobs(int64_t items, int64_t period, int64_t most) : Jobs(0, items, period, most, true) {}

  // The calling thread's equal part of the items, for itself alone. It suits few tokens, since the breaks
  // between short jobs then cost more than their balance gains.
  Jobs own_part() const {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    return {stop_ * thread / threads, stop_ * (thread + 1) / threads, period_, most_, false};
  }

  Job take() {
    int64_t first = next_.load(std::memory_order_relaxed), count;
    do {
      const int64_t left = stop_ - first,
                    share = shared_ ? std::max<int64_t>(left * 4 / (5 * omp_get_num_threads()), 1) : left;
      count = std::min({left, share, most_, period_ - first % period_});
    } while (count && !next_.compare_exchange_weak(first, first + count, std::memory_order_relaxed));
    return {first, count};
  }

 private:
  Jobs(int64_t start, int64_t stop, int64_t period, int64_t most, bool shared)
      : stop_(stop), period_(period), most_(most), shared_(shared), next_(start) {}

  const int64_t stop_, period_, most_;
  const bool shared_;
  alignas(64) std::atomic<int64_t> next_;
};

}  // namespace qmoe

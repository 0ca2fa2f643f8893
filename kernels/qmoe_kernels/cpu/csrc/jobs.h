// Hands out a range of items to threads. Early jobs are long, so that weights stream without a break, and
// late ones short, so that the threads finish together. With few tokens the breaks between short jobs cost
// more than that balance gains, so each thread keeps to an equal part.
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
  Jobs(int64_t items, int64_t period, int64_t most, int64_t tokens)
      : items_(items), period_(period), most_(most), on_demand_(tokens > kFewTokens) {}

  // Each thread of the parallel region makes one.
  class Taker {
   public:
    explicit Taker(Jobs& jobs)
        : jobs_(jobs),
          threads_(omp_get_num_threads()),
          own_(jobs.items_ * omp_get_thread_num() / threads_),
          own_stop_(jobs.items_ * (omp_get_thread_num() + 1) / threads_) {}

    Job take() {
      if (jobs_.on_demand_) return jobs_.take_shared(threads_);
      const Job job = jobs_.cut(own_, own_stop_ - own_);
      own_ += job.count;
      return job;
    }

   private:
    Jobs& jobs_;
    int64_t threads_, own_, own_stop_;
  };

 private:
  static constexpr int kFewTokens = 4;

  Job cut(int64_t first, int64_t wanted) const {
    return {first, std::min({wanted, items_ - first, most_, period_ - first % period_})};
  }

  Job take_shared(int64_t threads) {
    int64_t first = next_.load(std::memory_order_relaxed);
    Job job;
    do job = cut(first, std::max<int64_t>((items_ - first) * 4 / (5 * threads), 1));
    while (job && !next_.compare_exchange_weak(first, first + job.count, std::memory_order_relaxed));
    return job;
  }

  const int64_t items_, period_, most_;
  const bool on_demand_;
  alignas(64) std::atomic<int64_t> next_{0};
};

}  // namespace qmoe

// Hands out a range of items to threads. Early jobs are long, so that weights stream without a break, and
// late ones short, so that the threads finish together. With few tokens those breaks cost more, so each
// thread works through an equal part from its start, and only then helps with the ends of the others'.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace qmoe {

class Jobs {
 public:
  struct Job {
    int64_t first, count;
    explicit operator bool() const { return count > 0; }
  };

  // A job has at most `most` items, and crosses no multiple of `period`.
  Jobs(int64_t items, int64_t period, int64_t most, int64_t tokens)
      : items_(items), period_(period), most_(most), parts_(tokens > kFewTokens ? 0 : omp_get_max_threads()) {
    for (size_t i = 0; i < parts_.size(); ++i)
      parts_[i].left = {int32_t(items * i / parts_.size()), int32_t(items * (i + 1) / parts_.size())};
  }

  // Each thread of the parallel region makes one.
  class Taker {
   public:
    explicit Taker(Jobs& jobs) : jobs_(jobs), own_(omp_get_thread_num()) {}

    Job take() {
      const size_t parts = jobs_.parts_.size();
      if (!parts) return jobs_.take_shared(omp_get_num_threads());
      for (; done_ < parts; ++done_)
        if (const Job job = jobs_.take_from(jobs_.parts_[(own_ + done_) % parts], done_ > 0)) return job;
      return {};
    }

   private:
    Jobs& jobs_;
    size_t own_, done_ = 0;
  };

 private:
  static constexpr int kFewTokens = 4;

  struct alignas(8) Range {
    int32_t first, stop;
  };
  struct alignas(64) Part {
    std::atomic<Range> left;
  };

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

  Job take_from(Part& part, bool from_end) const {
    Range left = part.left.load(std::memory_order_relaxed), rest;
    Job job;
    do {
      const int64_t count = left.stop - left.first;
      if (count <= 0) return {};
      if (from_end) {
        rest = left, rest.stop -= std::min({(count + 1) / 2, most_, (left.stop - 1) % period_ + 1});
        job = {rest.stop, left.stop - rest.stop};
      } else {
        job = cut(left.first, count - count / 8);
        rest = left, rest.first += job.count;
      }
    } while (!part.left.compare_exchange_weak(left, rest, std::memory_order_relaxed));
    return job;
  }

  const int64_t items_, period_, most_;
  std::vector<Part> parts_;
  alignas(64) std::atomic<int64_t> next_{0};
};

}  // namespace qmoe

// Sums and gathers among the ranks of one machine, through memory that they share.
//
// A rank has a counter and two buffers. In a round it fills one buffer, raises its counter, waits for the
// others' and reads their buffers. No rank can be two rounds ahead, so no buffer is refilled while it is
// read.
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>

#include "simd.h"

namespace qmoe {
namespace {

constexpr int64_t kCounterBytes = 128;

// `_Group` in shared_ranks.py. While rank r lives, it holds a lock on byte r of the `file`.
struct Group {
  char* memory;
  int64_t rank, ranks, buffer_bytes, file;

  // Gives the round's number, once every rank has published its bytes.
  int64_t exchange(const char* from, int64_t bytes) const {
    const int64_t round = counter(rank).load(std::memory_order_relaxed) + 1;
    std::memcpy(buffer(rank, round), from, bytes);
    counter(rank).store(round, std::memory_order_release);
    for (int64_t other = 0; other < ranks; ++other) wait(other, round);
    return round;
  }

  char* buffer(int64_t of, int64_t round) const {
    return place(of) + kCounterBytes + round % 2 * buffer_bytes;
  }

 private:
  char* place(int64_t of) const { return memory + of * (kCounterBytes + 2 * buffer_bytes); }
  std::atomic_ref<int64_t> counter(int64_t of) const {
    return std::atomic_ref(*reinterpret_cast<int64_t*>(place(of)));
  }

  // Spins, then lets whatever shares the core run, then sleeps.
  void wait(int64_t other, int64_t round) const {
    const auto is_late = [&] { return counter(other).load(std::memory_order_acquire) < round; };
    for (int64_t tries = 0; is_late(); ++tries) {
      if (tries < 20'000) continue;
      if (tries < 22'000) sched_yield();
      else if (usleep(50), tries % 1000 == 0 && !is_alive(other) && is_late())
        throw std::runtime_error("rank " + std::to_string(other) + " has stopped");
    }
  }

  bool is_alive(int64_t other) const {
    struct flock lock = {};
    lock.l_type = F_WRLCK, lock.l_start = other, lock.l_len = 1;
    return fcntl(file, F_GETLK, &lock) || lock.l_type != F_UNLCK;
  }
};

}  // namespace

// In place. The sum is float32, in the ranks' order, so each gets the same bits.
QMOE_EXPORT int qmoe_all_reduce(const void* of, char* x, DType dtype, int64_t count) {
  return guarded([&] {
    const Group group = *static_cast<const Group*>(of);
    with_float_type(dtype, [&]<class T>(T) {
      for (int64_t done = 0, most = group.buffer_bytes / sizeof(T); done < count; done += most) {
        const int64_t size = std::min(most, count - done),
                      round = group.exchange(x + done * sizeof(T), size * sizeof(T));
        for (int64_t i = 0; i < size; i += kLanes) {
          f32v sum{};
          for (int64_t r = 0; r < group.ranks; ++r)
            sum += load(reinterpret_cast<const T*>(group.buffer(r, round)) + i, size - i);
          store(reinterpret_cast<T*>(x) + done + i, sum, size - i);
        }
      }
    });
  });
}

// `out` is [ranks, bytes].
QMOE_EXPORT int qmoe_all_gather(const void* of, const char* x, int64_t bytes, char* out) {
  return guarded([&] {
    const Group group = *static_cast<const Group*>(of);
    for (int64_t done = 0; done < bytes; done += group.buffer_bytes) {
      const int64_t size = std::min(group.buffer_bytes, bytes - done), round = group.exchange(x + done, size);
      for (int64_t r = 0; r < group.ranks; ++r)
        std::memcpy(out + r * bytes + done, group.buffer(r, round), size);
    }
  });
}

}  // namespace qmoe

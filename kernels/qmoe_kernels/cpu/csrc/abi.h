// What every exported function shares: element types, errors and scratch memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#define QMOE_EXPORT extern "C" __attribute__((visibility("default")))
#define QMOE_INLINE inline __attribute__((always_inline))
#define QMOE_LAMBDA __attribute__((always_inline))

namespace qmoe {

enum class DType : int64_t { F32, BF16, F16, I32, I64 };

struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};

// Calls `body` with a value of the float type that `dtype` names.
template <class Body>
QMOE_INLINE void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::BF16) body(bf16{});
  else if (dtype == DType::F16) body(f16{});
  else body(float{});
}

// A contiguous tensor of int32 or int64.
struct Indices {
  const void* data;
  DType dtype;

  int64_t operator[](int64_t i) const {
    return dtype == DType::I32 ? static_cast<const int32_t*>(data)[i] : static_cast<const int64_t*>(data)[i];
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Uninitialised memory that starts on a cache line. Allocate it outside parallel regions, which cannot throw.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

void set_error(const char* message);

// The status that an exported function returns: 1 if `body` threw, and then qmoe_error() has the message.
template <class Body>
int guarded(Body&& body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    set_error("the CPU kernels ran out of memory");
  } catch (const std::exception& error) {
    set_error(error.what());
  }
  return 1;
}

}  // namespace qmoe

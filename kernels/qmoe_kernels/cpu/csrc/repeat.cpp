// Repeats recorded calls of the exported functions, with no Python between them.
#include <utility>

#include "abi.h"

namespace {

constexpr int kMostWords = 20;

// `_Recorded` in library.py.
struct Recorded {
  void* function;
  int64_t words[kMostWords];
  float number;
};

template <size_t>
using Word = int64_t;

// On x86-64 and 64-bit ARM, addresses and integers are passed alike and apart from floats, and a function
// ignores the arguments that it lacks.
template <size_t... I>
int call(const Recorded& recorded, std::index_sequence<I...>) {
  return reinterpret_cast<int (*)(Word<I>..., float)>(recorded.function)(recorded.words[I]...,
                                                                         recorded.number);
}

}  // namespace

// Stops at the first that fails.
QMOE_EXPORT int qmoe_repeat(const void* calls, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    if (call(static_cast<const Recorded*>(calls)[i], std::make_index_sequence<kMostWords>{})) return 1;
  return 0;
}

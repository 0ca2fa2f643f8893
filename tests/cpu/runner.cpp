// Serves calls into a build of the kernels over standard input and output; see foreign.py.
// Each tensor gets an allocation of exactly its size, so that AddressSanitizer sees any access past it.
#include <dlfcn.h>
#include <omp.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

int64_t read_number() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

void write_bytes(const void* data, int64_t size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size) std::fwrite(data, 1, size, stdout);
}

// Calls go through `qmoe_repeat`, which can make any of them, and is so tested with each.
struct Recorded {
  void* function;
  int64_t words[20];
  float number;
};

}  // namespace

// GCC 12's leak check crashes on the thread-local storage of a library that was loaded at run time.
extern "C" const char* __asan_default_options() { return "intercept_tls_get_addr=0"; }

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const auto error = reinterpret_cast<const char* (*)()>(dlsym(library, "qmoe_error"));
  const auto repeat = reinterpret_cast<int (*)(const void*, int64_t)>(dlsym(library, "qmoe_repeat"));
  for (;;) {
    omp_set_num_threads(read_number());
    // The function's name, its integers, its float, then whatever those point to.
    std::vector<std::vector<char>> buffers(read_number());
    for (auto& buffer : buffers) {
      buffer = std::vector<char>(read_number());
      if (!buffer.empty() && !std::fread(buffer.data(), buffer.size(), 1, stdin)) return 1;
    }
    for (int64_t pointers = read_number(); pointers > 0; --pointers) {
      const int64_t holder = read_number(), place = read_number(), target = read_number();
      const char* address = buffers[target].data() + read_number();
      std::memcpy(&buffers[holder][place], &address, sizeof address);
    }
    Recorded call{dlsym(library, buffers[0].data())};
    std::memcpy(call.words, buffers[1].data(), sizeof call.words);
    std::memcpy(&call.number, buffers[2].data(), sizeof call.number);
    const int failed = repeat(&call, 1);
    write_bytes(error(), failed ? std::strlen(error()) : 0);
    for (const auto& buffer : buffers) write_bytes(buffer.data(), buffer.size());
    std::fflush(stdout);
  }
}

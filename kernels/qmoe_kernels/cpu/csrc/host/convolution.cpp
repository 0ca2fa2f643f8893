// A short causal convolution over tokens, with a filter for each channel.
#include "batch.h"
#include "matrix.h"

namespace qmoe {
namespace {

constexpr int kMaxWidth = 8;
constexpr int kChannels = 256;  // in one task

struct Convolution {
  const Batch& batch;
  const Matrix &x, &weight, *bias, &states, &out;
  bool silu;

  void run(int64_t first) const {
    const int64_t channels = x.columns, count = std::min<int64_t>(kChannels, channels - first);
    const int64_t width = weight.columns;
    // `window` is a ring of a sequence's last inputs. Before that, it holds the filters as they are stored.
    alignas(64) float taps[kMaxWidth][kChannels], window[kMaxWidth * kChannels], start[kChannels] = {};
    alignas(64) float sums[kChannels];
    weight.read(first, 0, count * width, window);
    for (int64_t tap = 0; tap < width; ++tap) {
      for (int64_t i = 0; i < count; ++i) taps[tap][i] = window[i * width + tap];
      std::fill(taps[tap] + count, taps[tap] + kChannels, 0.f);
    }
    if (bias) bias->read(0, first, count, start);

    for (int64_t s = 0; s < batch.sequences; ++s) {
      const int64_t block = batch.state_block(s), queries = batch.queries(s);
      if (!queries) continue;
      float* inputs[kMaxWidth];  // oldest first
      for (int64_t tap = 0; tap < width; ++tap) inputs[tap] = window + tap * kChannels;
      for (int64_t tap = 0; tap < width - 1; ++tap)
        if (batch.past(s)) states.read(block, tap * channels + first, count, inputs[tap]);
        else std::fill_n(inputs[tap], kChannels, 0.f);
      for (int64_t token = batch.query_starts[s]; token < batch.query_starts[s + 1]; ++token) {
        x.read(token, first, count, inputs[width - 1]);
        for (int64_t i = 0; i < count; i += kLanes) {
          f32v sum = load(start + i);
          for (int64_t tap = 0; tap < width; ++tap)
            sum = fma(load(taps[tap] + i), load(inputs[tap] + i), sum);
          store(sums + i, silu ? sum * sigmoid(sum) : sum);
        }
        out.write(token, first, count, sums);
        std::rotate(inputs, inputs + 1, inputs + width);
      }
      for (int64_t tap = 0; tap < width - 1; ++tap)
        states.write(block, tap * channels + first, count, inputs[tap]);
    }
  }
};

}  // namespace

// x and out are [tokens, channels], and weight is a contiguous [channels, width]. A row of `states` is a
// sequence's last width - 1 inputs.
QMOE_EXPORT int qmoe_causal_convolution(const Batch* batch, const Matrix* x, const Matrix* weight,
                                        const Matrix* bias, const Matrix* states, const Matrix* out,
                                        int64_t silu) {
  return guarded([&] {
    if (weight->columns < 1 || weight->columns > kMaxWidth)
      throw std::invalid_argument("a convolution spans 1 to " + std::to_string(kMaxWidth) + " tokens, not " +
                                  std::to_string(weight->columns));
    batch->check_states(states->rows);
    const Convolution convolution{*batch, *x, *weight, bias, *states, *out, silu != 0};
#pragma omp parallel for
    for (int64_t first = 0; first < x->columns; first += kChannels) convolution.run(first);
  });
}

}  // namespace qmoe

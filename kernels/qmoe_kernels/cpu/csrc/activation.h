// The nonlinearity between an expert's projections, as activation.py defines it. NaN stays NaN.
#pragma once

#include "simd.h"

namespace qmoe {

enum class Nonlinearity : int64_t { SILU, GELU, GELU_TANH, RELU, RELU2 };

// `_Activation` in ops.py.
struct Activation {
  Nonlinearity function;
  int64_t gated;
  float alpha, limit, up_offset;

  QMOE_INLINE f32v operator()(f32v x) const {
    switch (function) {
      case Nonlinearity::SILU: return x / (1.f + exp(x * -alpha));
      case Nonlinearity::GELU: return x * normal_cdf(x);
      case Nonlinearity::GELU_TANH:
        return x / (1.f + exp(fma(x * x, splat(0.044715f), splat(1)) * x * -1.59576912f));
      case Nonlinearity::RELU: return max(f32v{}, x);
      default: return max(f32v{}, x) * max(f32v{}, x);
    }
  }

  QMOE_INLINE f32v operator()(f32v gate, f32v up) const {
    return (*this)(min(splat(limit), gate)) * (max(splat(-limit), min(splat(limit), up)) + up_offset);
  }

 private:
  // Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
  static QMOE_INLINE f32v normal_cdf(f32v x) {
    const f32v z = abs(x) * 0.70710678f, t = 1.f / fma(z, splat(0.3275911f), splat(1));
    f32v series = fma(splat(1.061405429f), t, splat(-1.453152027f));
    series = fma(fma(fma(series, t, splat(1.421413741f)), t, splat(-0.284496736f)), t, splat(0.254829592f));
    const f32v tail = series * t * exp(-z * z) * 0.5f;
    return x < 0.f ? tail : 1.f - tail;
  }
};

}  // namespace qmoe

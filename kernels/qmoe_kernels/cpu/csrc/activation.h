// The nonlinearity between an expert's projections, as activation.py defines it. NaN stays NaN.
#pragma once

#include "simd.h"

namespace qmoe {

enum class Nonlinearity : int64_t { SILU, GELU, GELU_TANH, RELU, RELU2 };

// `_Activation` in moe.py.
struct Activation {
  Nonlinearity function;
  int64_t gated;
  float alpha, limit, up_offset, limit_after, gate_cap, up_cap;

  // Overwrites `count` gate values, and the rest of their last vector. `up` is read only if gated.
  void apply(float* gate, const float* up, int64_t count) const {
    const auto each = [*this, gate, up, count](auto function) QMOE_LAMBDA {
      const f32v before = splat(limit_after ? kNone : limit), after = splat(limit_after ? limit : kNone);
      for (int64_t i = 0; i < count; i += kLanes) {
        const f32v x = load(gate + i);
        if (!gated) store(gate + i, function(x));
        else {
          const f32v factor = max(splat(-limit), min(splat(limit), capped(load(up + i, count - i), up_cap)));
          store(gate + i, min(after, function(min(before, x))) * (factor + up_offset));
        }
      }
    };
    switch (function) {
      case Nonlinearity::SILU:
        return each([slope = -alpha, cap = gate_cap](f32v x)
                        QMOE_LAMBDA { return capped(x, cap) / (1.f + exp(x * slope)); });
      case Nonlinearity::GELU: return each([](f32v x) { return x * normal_cdf(x); });
      case Nonlinearity::GELU_TANH:
        return each([](f32v x) {
          return x / (1.f + exp(fma(x * x, splat(0.044715f), splat(1)) * x * -1.59576912f));
        });
      case Nonlinearity::RELU: return each([](f32v x) { return max(f32v{}, x); });
      default: return each([](f32v x) { return max(f32v{}, x) * max(f32v{}, x); });
    }
  }

  struct Slopes {
    f32v value, by_gate, by_up;
  };

  // The value and its derivatives, for an activation with neither caps nor `limit_after`.
  QMOE_INLINE Slopes slopes(f32v gate, f32v up) const {
    const f32v x = gated ? min(splat(limit), gate) : gate;
    f32v factor, growth;  // The function is x * factor, and `growth` is x times the factor's derivative.
    if (function == Nonlinearity::GELU) {
      factor = normal_cdf(x), growth = x * exp(x * x * -0.5f) * 0.39894228f;
    } else if (function == Nonlinearity::RELU || function == Nonlinearity::RELU2) {
      growth = function == Nonlinearity::RELU ? f32v{} : max(f32v{}, x);
      factor = function == Nonlinearity::RELU ? (x > 0.f ? splat(1) : f32v{}) : growth;
    } else {
      const f32v cubic = function == Nonlinearity::SILU ? f32v{} : x * x * 0.044715f;
      const f32v linear = x * (function == Nonlinearity::SILU ? alpha : 1.59576912f);
      factor = 1.f / (1.f + exp(-linear * (1.f + cubic)));
      growth = factor * (1.f - factor) * linear * (1.f + 3.f * cubic);
    }
    if (!gated) return {x * factor, factor + growth, f32v{}};
    const f32v other = max(splat(-limit), min(splat(limit), up)) + up_offset;
    return {x * factor * other, gate > limit ? f32v{} : (factor + growth) * other,
            abs(up) > limit ? f32v{} : x * factor};
  }

 private:
  static constexpr float kNone = __builtin_inff();

  // cap * tanh(x / cap). Near zero the exponential would cancel, so Taylor's series takes over.
  static QMOE_INLINE f32v capped(f32v x, float cap) {
    if (cap == kNone) return x;
    const f32v z = x * (1 / cap), square = z * z, e = exp(abs(z) * -2.f), size = (1.f - e) / (1.f + e) * cap;
    f32v series = fma(fma(splat(62.f / 2835), square, splat(-17.f / 315)), square, splat(2.f / 15));
    series = fma(fma(series, square, splat(-1.f / 3)), square, splat(1));
    return square < 0.09f ? x * series : x < 0.f ? -size : size;
  }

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

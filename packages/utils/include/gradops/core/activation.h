// Activations and their derivatives, for a CPU's vectors and a GPU's scalars. Each has torch's
// derivative at its kinks, and lets NaN through.
#pragma once

#include <gradops/core/relu.h>

#include <numbers>

namespace gradops {

enum class Activation { kNone, kRelu, kRelu6, kLeakyRelu, kSilu, kGelu, kGeluTanh, kHardswish };

// Calls f(std::integral_constant<Activation, activation>{}).
template <int Index = 0, class F>
void dispatch_activation(Activation activation, F&& f) {
  if (activation == Activation{Index})
    return f(std::integral_constant<Activation, Activation{Index}>{});
  if constexpr (Activation{Index} != Activation::kHardswish) {
    dispatch_activation<Index + 1>(activation, f);
  }
}

// `Math` is the device's arithmetic on values of type `Math::Value`, made of `Math::Scalar`s:
//   exp(x), for x <= 0;  reciprocal(x), for x >= 1;  erfc(x), needed only in float64.
template <Activation Kind, class Math>
struct Activate {
  using S = typename Math::Scalar;
  using V = typename Math::Value;

  S negative_slope;

  GRADOPS_INLINE V operator()(V z) const {
    using enum Activation;
    if constexpr (Kind == kNone) return z;
    if constexpr (Kind == kRelu) return relu(z);
    if constexpr (Kind == kRelu6) return relu6(z);
    if constexpr (Kind == kLeakyRelu) return z > 0 ? z : z * negative_slope;
    if constexpr (Kind == kSilu) return z * sigmoid(z).value;
    if constexpr (Kind == kGelu) return z * normal_cdf(z).value;
    if constexpr (Kind == kGeluTanh) return z * sigmoid(z * (kLinear + kCubic * z * z)).value;
    if constexpr (Kind == kHardswish) return z * (relu6(z + 3) * S(1. / 6));
  }

  // Returns the gradient of the input z, given that of the output.
  GRADOPS_INLINE V backward(V gradient, V z) const {
    using enum Activation;
    if constexpr (Kind == kNone) return gradient;
    if constexpr (Kind == kRelu) return relu_backward(gradient, z);
    if constexpr (Kind == kRelu6) return z >= 6 ? V{} : relu_backward(gradient, z);
    if constexpr (Kind == kLeakyRelu) return z > 0 ? gradient : gradient * negative_slope;
    if constexpr (Kind == kHardswish) {
      return z <= -3 ? V{} : z >= 3 ? gradient : gradient * (z * S(1. / 3) + S(0.5));
    }
    if constexpr (Kind == kSilu || Kind == kGelu) {
      const Gate gate = Kind == kSilu ? sigmoid(z) : normal_cdf(z);
      return gradient * (gate.value + z * gate.slope);
    }
    if constexpr (Kind == kGeluTanh) {
      const Gate gate = sigmoid(z * (kLinear + kCubic * z * z));
      const V change = z * gate.slope;  // It comes first, so that a huge z meets a zero.
      return gradient * (gate.value + change * kLinear + change * z * z * (3 * kCubic));
    }
  }

 private:
  // The smooth activations multiply z by a gate.
  struct Gate {
    V value, slope;
  };

  // (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the usual coefficients.
  static constexpr S kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr S kCubic = kLinear * 0.044715;

  GRADOPS_INLINE static V relu6(V z) { return z > 6 ? V{} + 6 : relu(z); }

  GRADOPS_INLINE static Gate sigmoid(V z) {
    const V power = Math::exp(z < 0 ? z : -z), upper = Math::reciprocal(1 + power);
    const V lower = power * upper;
    return {z < 0 ? lower : upper, lower * upper};
  }

  GRADOPS_INLINE static Gate normal_cdf(V z) {
    const V bell = Math::exp(S(-0.5) * z * z);
    const V density = bell * S(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    if constexpr (sizeof(S) == 8) {
      return {0.5 * Math::erfc(z * (-1 / std::numbers::sqrt2)), density};
    } else {
      // A minimax fit of the tail over the bell, within 1.3e-7 of it as far as float32 reaches.
      const V u = Math::reciprocal(1 + 0.3f * (z < 0 ? -z : z));
      V ratio = u * 0.0359323837f - 0.158278544f;
      ratio = ratio * u + 0.208210693f;
      ratio = ratio * u - 0.0553973192f;
      ratio = ratio * u + 0.129470879f;
      ratio = ratio * u + 0.0996370326f;
      ratio = ratio * u + 0.120798425f;
      ratio = ratio * u + 0.119626386f;
      const V tail = ratio * u * bell;
      return {z < 0 ? tail : 1 - tail, density};
    }
  }
};

}  // namespace gradops

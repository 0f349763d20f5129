// Sigmoid and tanh of vectors, to a few ulps. NaN goes through.
#pragma once

#include <gradops/cpu/simd.h>

#include <limits>
#include <numbers>

namespace gradops::rnn {

struct VectorMath {
  template <class V>
  static GRADOPS_INLINE V sigmoid(V x) {
    const auto [scale, excess] = exp(-x);
    return 1 / (scale * excess + (scale + 1));
  }

  template <class V>
  static GRADOPS_INLINE V tanh(V x) {
    const auto [scale, excess] = exp(x + x);
    const V expm1 = scale * excess + (scale - 1);
    return expm1 / (expm1 + 2);
  }

 private:
  // A power of two, times (1 + excess). Kept apart, they also give exp(x) - 1 without cancellation.
  template <class V>
  struct Exponential {
    V scale, excess;
  };

  template <class V>
  static GRADOPS_INLINE Exponential<V> exp(V x) {
    using T = cpu::Lane<V>;
    using Limits = std::numeric_limits<T>;
    constexpr int kFraction = Limits::digits - 1, kDegree = sizeof(T) == 4 ? 7 : 13;
    constexpr T kLargest = (Limits::max_exponent - 3) * std::numbers::ln2;
    // Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits.
    constexpr T kRounder = T(int64_t{3} << (kFraction - 1)) + (Limits::max_exponent - 1);
    // The first part is short enough for its product with that integer to be exact.
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;

    x = kLargest < x ? kLargest - V{} : x;
    x = -kLargest > x ? -kLargest - V{} : x;
    const V rounded = x * std::numbers::log2e_v<T> + kRounder, n = rounded - kRounder;
    const V r = x - n * kLn2High - n * kLn2Low;

    V series = inverse_factorial<T>(kDegree) - V{};
    cpu::unroll<kDegree - 2>([&](auto k) GRADOPS_INLINE_LAMBDA {
      constexpr T kCoefficient = inverse_factorial<T>(kDegree - 1 - k);
      series = series * r + kCoefficient;
    });
    using Bits = cpu::Vec<std::make_unsigned_t<cpu::Lane<cpu::Indices<V>>>, cpu::kLanes<V>>;
    return {V(Bits(rounded) << kFraction), series * (r * r) + r};
  }

  template <class T>
  static constexpr T inverse_factorial(int n) {
    double factorial = 1;
    while (n > 1) factorial *= n--;
    return 1 / factorial;
  }
};

}  // namespace gradops::rnn

// The activations of core/activation.h, on vectors.
#pragma once

#include <gradops/core/activation.h>
#include <gradops/cpu/exp.h>

#include <cmath>

namespace gradops::cpu {

template <class T>
struct VectorMath {
  using Scalar = T;
  using Value = Vec<T>;

  // A result below the normal numbers is zero, whatever `exp_parts` made of it.
  GRADOPS_INLINE static Value exp(Value x) {
    const auto [scale, excess] = exp_parts(x);
    return x < -kLargestExponent<T> ? Value{} : scale + scale * excess;
  }

  GRADOPS_INLINE static Value reciprocal(Value x) { return 1 / x; }

  static Value erfc(Value x) {
    for (int k = 0; k < kLanes<Value>; ++k) x[k] = std::erfc(x[k]);
    return x;
  }
};

}  // namespace gradops::cpu

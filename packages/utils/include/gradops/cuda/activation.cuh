// The activations of core/activation.h, on a GPU's scalars.
#pragma once

#include <cuda_runtime.h>
#include <gradops/core/activation.h>

#include <cmath>

namespace gradops::cuda {

template <class T>
struct ScalarMath {
  using Scalar = T;
  using Value = T;

  // The hardware's exponential errs by about as much as rounding x does. Without denormals, which
  // the CPU's drops too, it and the reciprocal are one instruction each.
  GRADOPS_INLINE static T exp(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * std::numbers::log2e_v<T>));
      return x;
    }
#endif
    return std::exp(x);
  }

  GRADOPS_INLINE static T reciprocal(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return 1 / x;
  }

  GRADOPS_INLINE static T erfc(T x) { return std::erfc(x); }
};

// Calls f(the activation), which it finds by bisection. All threads take the same three branches,
// where a kernel for each activation would multiply the time of a build.
template <class T, int First = 0, int Last = int(Activation::kHardswish), class F>
__device__ __forceinline__ void with_activation(Activation activation, T negative_slope, F&& f) {
  constexpr int kMiddle = (First + Last) / 2;
  if constexpr (First == Last) {
    f(Activate<Activation{First}, ScalarMath<T>>{negative_slope});
  } else if (int(activation) <= kMiddle) {
    with_activation<T, First, kMiddle>(activation, negative_slope, f);
  } else {
    with_activation<T, kMiddle + 1, Last>(activation, negative_slope, f);
  }
}

}  // namespace gradops::cuda

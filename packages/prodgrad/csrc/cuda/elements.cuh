// Loads and stores in an operand's own dtype. The branch on it is the same for every thread, and
// far cheaper than a kernel for each combination.
#pragma once

#include <cuda_runtime.h>

#include "../params.h"

namespace gradops::prodgrad {

// Calls f(T*) with the address of an operand's element.
template <class Float, class F>
__device__ __forceinline__ void at_element(const Params& p, Operand operand, int64_t offset,
                                           F&& f) {
  if constexpr (std::is_same_v<Float, float>) {
    if (p.dtype[operand] == DType::kBFloat16)
      return f(static_cast<BFloat16*>(p.data[operand]) + offset);
    if (p.dtype[operand] == DType::kFloat16)
      return f(static_cast<Float16*>(p.data[operand]) + offset);
  }
  f(static_cast<Float*>(p.data[operand]) + offset);
}

// N neighbouring elements, moved in the widest words there are.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  T element[N];

  // Null unless `count` elements, `stride` apart from `first` on, are exactly a Packed.
  static __device__ __forceinline__ Packed* at(T* first, int64_t stride, int count) {
    if (count < N || (stride != 1 && stride != -1)) return nullptr;
    T* const lowest = stride < 0 ? first - (N - 1) : first;
    return reinterpret_cast<uintptr_t>(lowest) % alignof(Packed)
               ? nullptr
               : reinterpret_cast<Packed*>(lowest);
  }
};

template <class T, class Float, int N>
__device__ __forceinline__ void load(T* first, int64_t stride, int count, Float (&values)[N]) {
  if (const auto* memory = Packed<T, N>::at(first, stride, count)) {
    const Packed<T, N> packed = *memory;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const T up = packed.element[k], down = packed.element[N - 1 - k];
      values[k] = widen(stride < 0 ? down : up);
    }
  } else {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) values[k] = widen(first[k * stride]);
    }
  }
}

template <class T, class Float, int N>
__device__ __forceinline__ void store(T* first, int64_t stride, int count,
                                      const Float (&values)[N]) {
  if (auto* memory = Packed<T, N>::at(first, stride, count)) {
    Packed<T, N> packed;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const Float up = values[k], down = values[N - 1 - k];
      packed.element[k] = narrow<T>(stride < 0 ? down : up);
    }
    *memory = packed;
  } else {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) first[k * stride] = narrow<T>(values[k]);
    }
  }
}

}  // namespace gradops::prodgrad

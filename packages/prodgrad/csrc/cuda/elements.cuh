// Loads and stores in an operand's own dtype. The branch on it is the same for every thread, and
// far cheaper than a kernel for each combination.
#pragma once

#include <cuda_runtime.h>

#include <gradops/cuda/packed.cuh>

#include "../params.h"

namespace gradops::prodgrad {

using cuda::Packed;

// Calls f(T*) with the address of an element.
template <class Float, class F>
__device__ __forceinline__ void at_element(void* data, DType dtype, int64_t offset, F&& f) {
  if constexpr (std::is_same_v<Float, float>) {
    if (dtype == DType::kBFloat16) return f(static_cast<BFloat16*>(data) + offset);
    if (dtype == DType::kFloat16) return f(static_cast<Float16*>(data) + offset);
  }
  f(static_cast<Float*>(data) + offset);
}

template <class Float, class F>
__device__ __forceinline__ void at_element(const Params& p, Operand operand, int64_t offset,
                                           F&& f) {
  at_element<Float>(p.data[operand], p.dtype[operand], offset, f);
}

// `count` elements, `stride` apart from `first` on. Vectors of `width` of them are aligned. That is
// negative if the stride is -1, and the elements then lie in each vector in reverse.
template <class T>
struct Elements {
  T* first;
  int64_t stride;
  int width, count;
};

// Calls f(first vector, stride, count) for the widest vectors that cover at most N elements. Where
// it can, it passes constants, for which f compiles to less.
template <int N, class T, class F>
__device__ __forceinline__ void in_vectors(Elements<T> elements, F&& f) {
  const auto attempt = [&]<int Width, int Stride>(Int<Width>, Int<Stride>) {
    if (elements.width * Stride < Width || elements.count % Width) return false;
    T* const lowest = Stride < 0 ? elements.first - (Width - 1) : elements.first;
    f(reinterpret_cast<Packed<T, Width>*>(lowest), Stride, elements.count);
    return true;
  };
  if constexpr (sizeof(T) == 2 && N >= 8) {
    if (attempt(Int<8>{}, Int<1>{}) || attempt(Int<8>{}, Int<-1>{})) return;
  }
  if constexpr (N >= 4) {
    if (attempt(Int<4>{}, Int<1>{}) || attempt(Int<4>{}, Int<-1>{})) return;
  }
  auto* const scalars = reinterpret_cast<Packed<T, 1>*>(elements.first);
  if (N == 16 && elements.count == N) return f(scalars, elements.stride, N);
  f(scalars, elements.stride, elements.count);
}

// The values past the last element are `padding`.
template <class T, class Float, int N>
__device__ __forceinline__ void load(Elements<T> from, Float (&values)[N], int padding) {
  in_vectors<N>(from, [&]<int Width>(Packed<T, Width>* vector, int64_t step, int count) {
    // nvcc unpacks 16-bit elements best if they stay in 32-bit words until they are
    // widened.
    constexpr bool kPaired = sizeof(T) == 2 && Width > 1;
    using Word = std::conditional_t<kPaired, uint32_t, T>;
    using Words = Packed<Word, Width / (1 + kPaired)>;
    const T fill = narrow<T>(padding);
    Words vectors[N / Width];
#pragma unroll
    for (int k = 0; k < N; k += Width, vector += step) {
      for (Word& word : vectors[k / Width].values) {
        if constexpr (kPaired) {
          word = uint32_t(fill) * 0x10001;
        } else {
          word = fill;
        }
      }
      if (k < count) vectors[k / Width] = *reinterpret_cast<Words*>(vector);
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const int lane = step < 0 ? Width - 1 - k % Width : k % Width;
      if constexpr (kPaired) {
        values[k] = widen(T(vectors[k / Width].values[lane / 2] >> lane % 2 * 16));
      } else {
        values[k] = widen(vectors[k / Width].values[lane]);
      }
    }
  });
}

template <class T, class Float, int N>
__device__ __forceinline__ void store(Elements<T> to, const Float (&values)[N]) {
  in_vectors<N>(to, [&]<int Width>(Packed<T, Width>* vector, int64_t step, int count) {
#pragma unroll
    for (int k = 0; k < N; k += Width, vector += step) {
      Packed<T, Width> packed;
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        packed.values[j] = narrow<T>(values[k + (step < 0 ? Width - 1 - j : j)]);
      }
      if (k < count) *vector = packed;
    }
  });
}

}  // namespace gradops::prodgrad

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

// Calls f(vector, stride, count) for the widest aligned vectors that cover `count` elements,
// `stride` apart from `first` on. With a negative stride, the elements lie in each vector in
// reverse. The vectors of a thread that has few elements are never wider than four.
template <int N, class T, class F>
__device__ __forceinline__ void in_vectors(T* first, int64_t stride, int count, F&& f) {
  const auto attempt = [&]<int Width, int Stride>(Int<Width>, Int<Stride>) {
    using Vector = Packed<T, Width>;
    T* const lowest = Stride < 0 ? first - (Width - 1) : first;
    const bool fits = stride == Stride && count % Width == 0 &&
                      reinterpret_cast<uintptr_t>(lowest) % alignof(Vector) == 0;
    if (fits) f(reinterpret_cast<Vector*>(lowest), Stride, count);
    return fits;
  };
  constexpr int kWidest = sizeof(T) == 2 && N >= 8 ? 8 : 4;
  if (attempt(Int<kWidest>{}, Int<1>{}) || attempt(Int<kWidest>{}, Int<-1>{})) return;
  if constexpr (kWidest > 4) {
    if (attempt(Int<4>{}, Int<1>{})) return;
  }
  auto* const scalars = reinterpret_cast<Packed<T, 1>*>(first);
  if (N > 8 && count == N) return f(scalars, stride, N);
  f(scalars, stride, count);
}

// The values past `count` are `padding`, which must be 0 or 1.
template <class T, class Float, int N>
__device__ __forceinline__ void load(T* first, int64_t stride, int count, Float (&values)[N],
                                     int padding) {
  in_vectors<N>(first, stride, count,
                [&]<int Width>(Packed<T, Width>* vector, int64_t step, int count) {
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
__device__ __forceinline__ void store(T* first, int64_t stride, int count,
                                      const Float (&values)[N]) {
  in_vectors<N>(first, stride, count,
                [&]<int Width>(Packed<T, Width>* vector, int64_t step, int count) {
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

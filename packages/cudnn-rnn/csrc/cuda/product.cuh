// One block's product of a vector with the same weights, step after step. A thread has four columns
// of a slice of the rows, and keeps the first of those in registers.
#pragma once

#include <gradops/cuda/launch.cuh>
#include <gradops/cuda/packed.cuh>

#include "runs.h"

namespace gradops::rnn {

using cuda::Quad;

// Sizes count quads.
struct Slicing {
  int rows, columns, depth, slices;

  Slicing(int64_t all_rows, int64_t all_columns)
      : rows(ceil_div(all_rows, kQuad)),
        columns(ceil_div(all_columns, kQuad)),
        depth(greater(ceil_div(rows, kMostResidentUnits / columns), 2)),
        slices(ceil_div(rows, depth)) {}

  int threads(int64_t units) const {
    return round_up(greater(columns * slices, units), cuda::kWarpSize);
  }

  int64_t shared_elements() const { return (rows + slices * columns) * kQuad; }
};

template <class T>
class BlockProduct {
 public:
  using Acc = Accumulator<T>;

  __device__ __forceinline__ BlockProduct(const Slicing& slicing, const void* weights,
                                          int direction)
      : slicing_(slicing), first_(threadIdx.x / slicing.columns * slicing.depth) {
    count_ = lesser(slicing.depth, slicing.rows - first_);
    const int row = count_ > 0 ? (direction * slicing.rows + first_) * kQuad : 0;
    weights_ = static_cast<const Quad<T>*>(weights) + row * slicing.columns +
               threadIdx.x % slicing.columns;
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (k < count_) load(k, kept_[k]);
    }
    __syncthreads();
    if (threadIdx.x == 0) vector()[slicing.rows - 1] = {};
    __syncthreads();
  }

  __device__ __forceinline__ void set(int row, Acc value) {
    cuda::shared_memory<Acc>()[row] = value;
  }

  // Every thread must call it, between those that set the vector and those that get the result.
  __device__ __forceinline__ void multiply() {
    __syncthreads();
    Quad<Acc> sums{};
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (k < count_) add(sums, k, kept_[k]);
    }
    // To and fro, so that weights too large for the cache start with the part that is still there.
    is_upward_ = !is_upward_;
#pragma unroll 1
    for (int k = kKept; k < count_; ++k) {
      const int place = is_upward_ ? count_ - 1 + kKept - k : k;
      Quad<T> rows[kQuad];
      load(place, rows);
      add(sums, place, rows);
    }
    if (count_ > 0) vector()[slicing_.rows + threadIdx.x] = sums;
    __syncthreads();
  }

  // The N columns that are `apart` from `first` on.
  template <int N>
  __device__ __forceinline__ void get(int first, int apart, Acc (&results)[N]) const {
    const Acc* parts = cuda::shared_memory<Acc>() + slicing_.rows * kQuad + first;
#pragma unroll(8 / N)
    for (int slice = 0; slice < slicing_.slices; ++slice, parts += slicing_.columns * kQuad) {
#pragma unroll
      for (int k = 0; k < N; ++k) results[k] += parts[k * apart];
    }
  }

 private:
  static constexpr int kKept = sizeof(Acc) == 4 ? 3 : 0;

  // The slices' results follow it.
  static __device__ __forceinline__ Quad<Acc>* vector() { return cuda::shared_memory<Quad<Acc>>(); }

  __device__ __forceinline__ void load(int k, Quad<T> (&rows)[kQuad]) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) rows[i] = weights_[(k * kQuad + i) * slicing_.columns];
  }

  __device__ __forceinline__ void add(Quad<Acc>& sums, int k, const Quad<T> (&rows)[kQuad]) const {
    const Quad<Acc> factors = vector()[first_ + k];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j)
        sums.values[j] += factors.values[i] * widen(rows[i].values[j]);
    }
  }

  const Slicing& slicing_;
  const Quad<T>* weights_;
  int first_, count_;
  bool is_upward_ = true;
  Quad<T> kept_[kKept ? kKept : 1][kQuad] = {};
};

}  // namespace gradops::rnn

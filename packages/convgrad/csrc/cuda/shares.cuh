// A sum with too few results to occupy a GPU is cut into shares. A second kernel adds them in
// order.
#pragma once

#include "../params.h"
#include "crew.cuh"

namespace gradops::convgrad {

// Where a kernel puts its share of each element of a dense result.
struct Shares {
  int64_t count, elements;
  void* result;
  void* partial;  // (count, elements) accumulators, unless count is 1.

  // For `blocks` blocks a share, which would each have `work` items if there were just one.
  static Shares of(void* result, DType dtype, int64_t elements, int64_t blocks, int64_t work,
                   const Workspace& workspace);

  // The first of a share's items, out of `work`.
  __device__ __forceinline__ int64_t begin(int64_t share, int64_t work) const {
    return work / count * share + lesser(share, work % count);
  }

  template <class T>
  __device__ __forceinline__ void put(int64_t share, int64_t offset, Accumulator<T> sum) const {
    if (count == 1) {
      static_cast<T*>(result)[offset] = narrow<T>(sum);
    } else {
      static_cast<Accumulator<T>*>(partial)[share * elements + offset] = sum;
    }
  }

  void finish(DType dtype, Stream stream) const;
};

}  // namespace gradops::convgrad

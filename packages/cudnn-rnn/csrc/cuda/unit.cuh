// A thread takes one unit of one sequence in one direction.
#pragma once

#include <gradops/cuda/assert.cuh>
#include <gradops/cuda/launch.cuh>

#include "steps.h"

namespace gradops::rnn {

using cuda::kThreads;

struct ScalarMath {
  static GRADOPS_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
  static GRADOPS_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
  static GRADOPS_INLINE float tanh(float x) { return tanhf(x); }
  static GRADOPS_INLINE double tanh(double x) { return ::tanh(x); }
};

__device__ __forceinline__ int64_t length_of(const Step& step, int64_t sequence) {
  const int64_t length = step.lengths ? step.lengths[sequence] : step.steps;
  assert(0 <= length && length <= step.steps && "lengths must be from 0 to T");
  return length;
}

struct Unit {
  int64_t index, direction;
  int64_t state;  // Its row of a (D, B, ...) array,
  int64_t kept;   // of a (D, N, ...) one,
  int64_t shown;  // and of an (N, D, ...) one. A packed sequence has neither past its end.
  bool has_row, is_live, is_reset;

  __device__ __forceinline__ Unit(const Step& step, int64_t flat, int64_t units) {
    index = cuda::peel(flat, units);
    const int64_t sequence = cuda::peel(flat, step.width);
    direction = flat;
    // Indexing an argument would move it to local memory.
    const auto own = [&](const int64_t (&both)[2]) { return direction ? both[1] : both[0]; };
    const int64_t row = own(step.first_row) + sequence;
    const int64_t length = length_of(step, sequence);

    state = direction * step.batch + sequence;
    kept = direction * step.rows + row;
    shown = row * step.directions + direction;
    has_row = sequence < own(step.count);
    is_live = has_row && own(step.time) < length;
    is_reset = is_live && step.resets && step.resets[row];
  }

  // Its element in that row of an array with rows of `width`.
  template <class T>
  __device__ __forceinline__ T& of(const void* array, int64_t row, int64_t width) const {
    return static_cast<T*>(const_cast<void*>(array))[row * width + index];
  }
};

template <class F>
__device__ __forceinline__ void for_each_unit(const Step& step, int64_t units, F&& f) {
  cuda::grid_stride(step.directions * step.width * units,
                    [&](int64_t flat) { f(Unit(step, flat, units)); });
}

template <class Params>
void launch_units(void (*kernel)(Params), const Params& p, int64_t units, Stream stream) {
  cuda::launch(kernel, {ceil_div(p.directions * p.width * units, kThreads), kThreads, 0, stream},
               p);
}

}  // namespace gradops::rnn

// A block is what one call of a microkernel (across.h or along.h) works on: a few thousand factors
// that stay in the cache. T, the type in memory, is float or double. The arithmetic is always in
// double.
#pragma once

#include "../algebra.h"
#include "../params.h"
#include "vector.h"

namespace gradops::prodgrad {

// One operand's part of a block, with contiguous rows. A row is a line if vectors run along the
// lines, and a step if they run across. Where few lines are evenly spaced in memory, a block stacks
// several such matrices as planes.
template <class T>
struct Matrix {
  T* data;
  int64_t stride, plane_stride;
  int64_t ahead;  // The prefetch distance: from an element to one that the next block needs.

  GRADOPS_INLINE T* at(int64_t row, int64_t column) const { return data + row * stride + column; }
  GRADOPS_INLINE void prefetch(int64_t row, int64_t column) const {
    cpu::prefetch(at(row, column), ahead);
  }
};

// A microkernel reads its carries (prefixes or adjoints) from an array of slots, and leaves the
// updated carries there for the next block. A slot serves one segment of one line, or of one vector
// of lines.
template <class A, class T>
struct Block {
  Matrix<T> input, direction, grad, grad_direction, result;
  int64_t planes, lines, segments;
  const int64_t* bounds;  // Segment k has the steps from bounds[k] to bounds[k + 1].
  bool is_tiny = false;   // A hint that the results are tiny.

  GRADOPS_INLINE typename A::Factor factor(int64_t row, int64_t column, Mask mask) const {
    return A::factor(mask.load(input.at(row, column)),
                     A::kDirected ? mask.load(direction.at(row, column)) : V{});
  }

  GRADOPS_INLINE typename A::Adjoint upstream(int64_t row, int64_t column, Mask mask) const {
    const bool has_tangent = A::kDirected && grad_direction.data;
    return A::upstream(mask.load(grad.at(row, column)),
                       has_tangent ? mask.load(grad_direction.at(row, column)) : V{});
  }

  GRADOPS_INLINE void emit(int64_t row, int64_t column, Mask mask, auto number) const {
    store_result(result.at(row, column), mask, A::to_float(number), is_tiny);
  }

  GRADOPS_INLINE void prefetch_factors(int64_t row, int64_t column) const {
    input.prefetch(row, column);
    if (A::kDirected) direction.prefetch(row, column);
  }

  // Calls f() with the matrices at each plane in turn.
  template <class F>
  GRADOPS_INLINE void for_each_plane(F&& f) {
    const auto advance = [](auto&... matrix) { ((matrix.data += matrix.plane_stride), ...); };
    while (true) {
      f();
      if (--planes == 0) break;
      advance(input, direction, grad, grad_direction, result);
    }
  }

  // Whether the k-th of consecutive vectors should prefetch: one for each cache line is enough.
  static constexpr bool starts_cache_line(int k) { return k * kLanes * sizeof(T) % 64 == 0; }
};

}  // namespace gradops::prodgrad

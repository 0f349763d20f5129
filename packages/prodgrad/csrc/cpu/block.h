// What a sweep works on: a few thousand factors that stay in the cache. T, the type in memory, is
// float or double, and the arithmetic is always in double.
#pragma once

#include <gradops/cpu/simd.h>

#include "../algebra.h"
#include "../params.h"

namespace gradops::prodgrad {

using V = cpu::Vec<double>;
inline constexpr int kLanes = cpu::kLanes<V>;

// The lanes of a vector that lie within the block.
using Mask = cpu::Prefix<V>;

// Independent products in flight, to hide the latency of a multiplication.
inline constexpr int kChains = 4;

// The same where the count does not change the result. Larger numbers take more registers, and have
// parallelism within them.
template <class Number>
inline constexpr int kAbreast = greater(kChains * sizeof(V) / sizeof(Number), 1);

// Rounding a result to a tiny float raises the underflow flag, which is a false alarm. AVX-512 can
// suppress it. Elsewhere it takes several instructions, so it is done only if `is_faint`.
template <class T>
GRADOPS_INLINE void store_result(T* to, Mask mask, V result, [[maybe_unused]] bool is_faint) {
  if constexpr (std::is_same_v<T, float>) {
#ifdef __AVX512F__
    const auto floats = _mm512_maskz_cvt_roundpd_ps(-1, result, _MM_FROUND_NO_EXC);
    return cpu::Prefix<cpu::Vec<float, kLanes>>(mask.count()).store(to, floats);
#else
    if (is_faint) [[unlikely]] {
      // Doubles near 2^-97 are spaced like the subnormal floats, so narrowing is then exact.
      using Bits = cpu::Indices<V>;
      const Bits sign = bits::cast<Bits>(result) & INT64_MIN;
      const V magnitude = bits::cast<V>(bits::cast<Bits>(result) ^ sign);
      const V lever = magnitude < 0x1p-126 ? V{} + 0x1p-97 : V{};
      result = bits::cast<V>(bits::cast<Bits>(magnitude + lever - lever) | sign);
    }
#endif
  }
  mask.store(to, result);
}

// Rows are contiguous. They are lines if vectors run along lines, and steps if across. Where lines
// come in short runs, a block is a stack of planes, with one run in each.
template <class T>
struct Matrix {
  T* data;
  int64_t stride, plane_stride;
  int64_t ahead;  // From an element to one that the next block will need.

  GRADOPS_INLINE T* at(int64_t row, int64_t column) const { return data + row * stride + column; }
  GRADOPS_INLINE void prefetch(int64_t row, int64_t column) const {
    cpu::prefetch(at(row, column), ahead);
  }
};

// A sweep keeps the prefix or adjoint of each segment of each line in a slot, which it takes in and
// hands on.
template <class A, class T>
struct Block {
  Matrix<T> input, direction, grad, grad_direction, result;
  int64_t planes, lines, segments;
  const int64_t* bounds;  // Segment k has the steps from bounds[k] to bounds[k + 1].
  bool is_faint = false;  // A hint that the results are tiny.

  GRADOPS_INLINE typename A::Factor factor(int64_t row, int64_t column, Mask mask) const {
    return A::factor(mask.load(input.at(row, column)),
                     A::kDirected ? mask.load(direction.at(row, column)) : V{});
  }

  GRADOPS_INLINE typename A::Adjoint weight(int64_t row, int64_t column, Mask mask) const {
    const bool moves = A::kDirected && grad_direction.data;
    return A::weight(mask.load(grad.at(row, column)),
                     moves ? mask.load(grad_direction.at(row, column)) : V{});
  }

  GRADOPS_INLINE void emit(int64_t row, int64_t column, Mask mask, auto number) const {
    store_result(result.at(row, column), mask, A::read(number), is_faint);
  }

  GRADOPS_INLINE void prefetch_factors(int64_t row, int64_t column) const {
    input.prefetch(row, column);
    if (A::kDirected) direction.prefetch(row, column);
  }

  // Calls f() with the matrices at each plane in turn.
  template <class F>
  GRADOPS_INLINE void for_each_plane(F&& f) {
    const auto advance = [](auto&... matrix) { ((matrix.data += matrix.plane_stride), ...); };
    while (f(), --planes) advance(input, direction, grad, grad_direction, result);
  }

  // Of several vectors in a row, those that should prefetch.
  static constexpr bool starts_cache_line(int vector) {
    return vector * kLanes * sizeof(T) % 64 == 0;
  }
};

}  // namespace gradops::prodgrad

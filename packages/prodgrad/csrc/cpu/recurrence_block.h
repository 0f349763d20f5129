// A block is what one call of a recurrence's microkernel works on: some steps of a few lines.
#pragma once

#include "../recurrence.h"
#include "vector.h"

namespace gradops::prodgrad::recurrence {

GRADOPS_INLINE V magnitude(V x) { return V(cpu::Indices<V>(x) & INT64_MAX); }
GRADOPS_INLINE V larger(V a, V b) { return a > b ? a : b; }

GRADOPS_INLINE bool any(cpu::Indices<V> mask) { return cpu::lane_sum(mask); }

// An operand's part of a block: a contiguous row of lines for each step.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
  int64_t ahead = 0;  // From an element to the one that the next block needs.

  explicit operator bool() const { return data; }
  GRADOPS_INLINE T* at(int64_t step, int64_t line) const { return data + step * stride + line; }
};

template <class T>
struct Block {
  int64_t steps, lines;
  bool reverse;
  Rows<T> gates{}, inputs{}, output{}, grad_inputs{}, grad_gates{};
  Rows<double>
      shared_gates{};  // In place of `gates`, if a vector's lanes would all have the same one.
  Rows<double> gate_terms{};  // In place of `grad_gates`, if they are to be summed.
};

// What a run of steps does. A state s that enters it leaves as scale * s + shift, and a gradient d
// that enters from its end leaves as scale * d + back_shift.
template <class F>
struct Summary {
  F scale = F{} + 1, shift{}, back_shift{};
  F growth{};         // The largest magnitude of a product of consecutive gates.
  F recent_growth{};  // The same, among the products that include the last gate.
  F upstream{};       // The sum of the upstream gradients' magnitudes.
};

}  // namespace gradops::prodgrad::recurrence

// Microkernels whose vectors run along one line. They compose a vector's steps in registers, so
// they are right only if no gate's magnitude exceeds 1. The interface is that of
// recurrence_across.h, but the rows are in the order of memory.
#pragma once

#include "lanes.h"
#include "recurrence_across.h"

namespace gradops::prodgrad::recurrence {

struct AlongLine : Native {
  static constexpr bool kIsAlong = true;

  static V forward(const Block<float> block, V* states) {
    return block.reverse ? forward<false>(block, *states) : forward<true>(block, *states);
  }

  static V backward(const Block<float> block, V* states, V* carries, V* history) {
    return block.reverse ? backward<false>(block, *states, *carries, history)
                         : backward<true>(block, *states, *carries, history);
  }

  static void summarise(Block<float> block, Summary<V>* run) {
    V scale = V{} + 1, largest{}, back_shift{}, unused;
    for_each_vector<true>(block, [&](int64_t step, Mask mask) GRADOPS_INLINE_LAMBDA {
      const V gate = gates(block, step, mask);
      scale *= gate;
      largest = larger(largest, magnitude(gate));
    });
    Block<float> of_adjoint = block;
    of_adjoint.inputs = block.output = {};
    if (block.inputs) forward(block, &run->shift);
    if (of_adjoint.output) backward(of_adjoint, &unused, &back_shift, nullptr);
    run->back_shift += run->scale * back_shift;
    run->scale *= lanes::reduce(scale, unused = V{});
    for (int k = 0; k < kLanes; ++k) run->growth[0] = largest[k] > 1 ? INFINITY : run->growth[0];
  }

 private:
  template <bool Up, class F>
  static GRADOPS_INLINE void for_each_vector(const Block<float>& block, F&& f) {
    const int64_t whole = block.steps & -kLanes;
    if (!Up && whole < block.steps) f(whole, Mask(block.steps & (kLanes - 1)));
    for (int64_t k = 0; k < whole; k += kLanes) f(Up ? k : whole - kLanes - k, Mask(kLanes));
    if (Up && whole < block.steps) f(whole, Mask(block.steps & (kLanes - 1)));
  }

  static GRADOPS_INLINE V load(Rows<float> rows, int64_t step, Mask mask) {
    cpu::prefetch(rows.data + step, rows.ahead);
    return mask.load(rows.data + step);
  }

  static GRADOPS_INLINE void store(Rows<float> rows, int64_t step, Mask mask, V value) {
    cpu::prefetch(rows.data + step, rows.ahead);
    store_result(rows.data + step, mask, value, false);
  }

  // Lanes past the block's end get a gate of 1, and so pass the carry on.
  static GRADOPS_INLINE V gates(const Block<float>& block, int64_t step, Mask mask) {
    const V own =
        block.shared_gates ? *block.shared_gates.data - V{} : load(block.gates, step, mask);
    return mask.count() == kLanes ? own : lanes::keep_first(mask.count(), own, V{} + 1);
  }

  template <bool Up>
  static V forward(const Block<float> block, V& slot) {
    V state = lanes::broadcast<0>(slot), largest{};
    for_each_vector<Up>(block, [&](int64_t step, Mask mask) GRADOPS_INLINE_LAMBDA {
      const V gate = gates(block, step, mask);
      largest = larger(largest, magnitude(gate));
      const V states = lanes::advance<Up>(gate, load(block.inputs, step, mask), state);
      if (block.output) store(block.output, step, mask, states);
    });
    slot = state;
    return largest;
  }

  template <bool Up>
  static V backward(const Block<float> block, V& state_slot, V& carry_slot, V* history) {
    if (block.inputs) {
      V state = lanes::broadcast<0>(state_slot);
      for_each_vector<Up>(block, [&](int64_t step, Mask mask) GRADOPS_INLINE_LAMBDA {
        const V before = state;
        const V states =
            lanes::advance<Up>(gates(block, step, mask), load(block.inputs, step, mask), state);
        history[step / kLanes] = lanes::moved<Up, 1>(states, before);
      });
      state_slot = state;
    }

    V carry = lanes::broadcast<0>(carry_slot), largest{};
    for_each_vector<!Up>(block, [&](int64_t step, Mask mask) GRADOPS_INLINE_LAMBDA {
      const V gate = gates(block, step, mask), upstream = load(block.output, step, mask),
              before = carry;
      largest = larger(largest, magnitude(gate));
      const V adjoints =
          lanes::moved<!Up, 1>(lanes::advance<!Up>(gate, gate * upstream, carry), before) +
          upstream;
      if (block.grad_inputs) store(block.grad_inputs, step, mask, adjoints);
      if (block.grad_gates) store(block.grad_gates, step, mask, adjoints * history[step / kLanes]);
      if (block.gate_terms)
        cpu::store(block.gate_terms.data + step, adjoints * history[step / kLanes]);
    });
    carry_slot = carry;
    return largest;
  }
};

}  // namespace gradops::prodgrad::recurrence

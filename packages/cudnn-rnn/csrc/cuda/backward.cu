#include "unit.cuh"

namespace gradops::rnn {
namespace {

// The gradient of the h that leaves the step. That of a sequence that is not live waits its turn.
template <class T>
__device__ __forceinline__ Accumulator<T> gather(const BackwardStep& p, const Unit& unit) {
  using Acc = Accumulator<T>;
  Acc& waiting = unit.of<Acc>(p.waiting, unit.state, p.outputs);
  const Acc grad = waiting + widen(unit.of<T>(p.returned, unit.state, p.outputs));
  waiting = unit.is_live ? 0 : grad;
  return unit.is_live ? grad + widen(unit.of<T>(p.grad_output, unit.shown, p.outputs)) : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) gather_units(const BackwardStep p) {
  for_each_unit(p, p.outputs, [&](const Unit& unit) {
    const T grad = narrow<T>(gather<T>(p, unit));
    unit.of<T>(p.projected, unit.state, p.outputs) = grad;
    if (unit.has_row) unit.of<T>(p.reserve.grad_output, unit.kept, p.outputs) = grad;
  });
}

template <Cell C, class T>
__global__ void __launch_bounds__(kThreads, 2) retreat_units(const BackwardStep p) {
  using Acc = Accumulator<T>;
  constexpr int kGates = gates_of(C), kSlots = slots_of(C);
  for_each_unit(p, p.hidden, [&](const Unit& unit) {
    const auto slot = [&](int k) -> T& {
      return unit.of<T>(p.reserve.slots, unit.kept * kSlots + k, p.hidden);
    };
    const bool projects = C == Cell::kLstm && p.projects();
    const Acc grad =
        projects ? widen(unit.of<T>(p.unprojected, unit.state, p.hidden)) : gather<T>(p, unit);

    // The zeros of padding keep it out of the weights' gradients.
    Acc slots[kSlots] = {}, output = 0;
    if (unit.is_live) {
      Acc memory = 0, grad_memory = 0;
#pragma unroll
      for (int k = 0; k < kSlots; ++k) slots[k] = widen(slot(k));
      if (has_memory(C)) {
        memory = unit.of<Acc>(p.reserve.memory, unit.kept, p.hidden);
        grad_memory = unit.of<Acc>(p.grad_memory, unit.state, p.hidden);
      }
      output = retreat<C, ScalarMath>(slots, memory, grad, grad_memory);
      if (has_memory(C))
        unit.of<Acc>(p.grad_memory, unit.state, p.hidden) = unit.is_reset ? 0 : grad_memory;
    }

#pragma unroll
    for (int g = 0; g < kGates; ++g) {
      unit.of<T>(p.gates, unit.state * kGates + g, p.hidden) =
          unit.is_reset ? T{} : narrow<T>(slots[recurrent_slot(C, g)]);
    }
    if (!unit.has_row) return;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) slot(k) = narrow<T>(slots[k]);
    if (projects) unit.of<Acc>(p.reserve.memory, unit.kept, p.hidden) = output;
  });
}

}  // namespace

void gather_step(const BackwardStep& p, Stream stream) {
  dispatch(p.dtype, [&]<class T>(T) { launch_units(gather_units<T>, p, p.outputs, stream); });
}

void retreat_step(const BackwardStep& p, Stream stream) {
  dispatch(p.dtype, [&]<class T>(T) {
    dispatch_cell(p.cell, [&]<Cell C>(CellKind<C>) {
      launch_units(retreat_units<C, T>, p, p.hidden, stream);
    });
  });
}

}  // namespace gradops::rnn

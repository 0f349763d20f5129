#include "unit.cuh"

namespace gradops::rnn {
namespace {

// A sequence that is not live keeps its state, and shows zeros.
template <class T>
__device__ __forceinline__ void emit(const ForwardStep& p, const Unit& unit, T value) {
  T& h = unit.of<T>(p.h, unit.state, p.outputs);
  if (p.reserve.entering) {
    unit.of<T>(p.reserve.entering, unit.kept, p.outputs) = unit.is_live && !unit.is_reset ? h : T{};
  }
  unit.of<T>(p.output, unit.shown, p.outputs) = unit.is_live ? value : T{};
  if (unit.is_live) h = value;
}

template <Cell C, class T>
__device__ __forceinline__ T advance_unit(const ForwardStep& p, const Unit& unit) {
  using Acc = Accumulator<T>;
  constexpr int kGates = gates_of(C), kSlots = slots_of(C);
  const auto bias = [&](int side, int gate) {
    const int64_t row = (unit.direction * 2 + side) * kGates + gate;
    return p.biases ? widen(unit.of<T>(p.biases, row, p.hidden)) : Acc{};
  };
  const auto slot = [&](int k) -> T& {
    return unit.of<T>(p.reserve.slots, unit.kept * kSlots + k, p.hidden);
  };

  Acc slots[kSlots] = {}, shares[kGates], memory = 0;
#pragma unroll
  for (int g = 0; g < kGates; ++g) {
    const Acc share = widen(unit.of<T>(p.shares, unit.state * kGates + g, p.hidden));
    slots[g] = widen(slot(g)) + bias(0, g);
    shares[g] = (unit.is_reset ? 0 : share) + bias(1, g);
  }
  if (has_memory(C) && !unit.is_reset) memory = unit.of<Acc>(p.memory, unit.state, p.hidden);
  if (p.reserve.memory) unit.of<Acc>(p.reserve.memory, unit.kept, p.hidden) = memory;

  const Acc output = advance<C, ScalarMath>(slots, shares, memory);
  if (has_memory(C)) unit.of<Acc>(p.memory, unit.state, p.hidden) = memory;
#pragma unroll
  for (int k = 0; k < kSlots; ++k) {
    if (p.reserve.entering) slot(k) = narrow<T>(slots[k]);
  }
  return narrow<T>(output);
}

template <Cell C, class T>
__global__ void __launch_bounds__(kThreads, 2) advance_units(const ForwardStep p) {
  for_each_unit(p, p.hidden, [&](const Unit& unit) {
    const T output = unit.is_live ? advance_unit<C, T>(p, unit) : T{};
    if (C == Cell::kLstm && p.projects()) {
      unit.of<T>(p.unprojected, unit.state, p.hidden) = output;
    } else if (unit.has_row) {
      emit(p, unit, output);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) emit_units(const ForwardStep p) {
  for_each_unit(p, p.outputs, [&](const Unit& unit) {
    if (unit.has_row) emit(p, unit, unit.of<T>(p.projected, unit.state, p.outputs));
  });
}

}  // namespace

void advance_step(const ForwardStep& p, Stream stream) {
  dispatch(p.dtype, [&]<class T>(T) {
    dispatch_cell(p.cell, [&]<Cell C>(CellKind<C>) {
      launch_units(advance_units<C, T>, p, p.hidden, stream);
    });
  });
}

void emit_step(const ForwardStep& p, Stream stream) {
  dispatch(p.dtype, [&]<class T>(T) { launch_units(emit_units<T>, p, p.outputs, stream); });
}

}  // namespace gradops::rnn

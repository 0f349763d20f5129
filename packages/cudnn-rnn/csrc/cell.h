// One step of one hidden unit, for scalars on a GPU and vectors on the CPU.
//
// A step has a few `slots`. They come in holding the input's share of each gate, go out holding
// what the gradient needs, and after that hold the gates' gradients. `memory` is what passes to the
// next step without going through a weight: an LSTM's c, or a GRU's h.
#pragma once

#include <gradops/core/relu.h>

namespace gradops::rnn {

enum class Cell { kTanh, kRelu, kGru, kLstm };

GRADOPS_INLINE constexpr int gates_of(Cell cell) {
  return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1;
}

GRADOPS_INLINE constexpr bool has_memory(Cell cell) { return gates_of(cell) > 1; }
GRADOPS_INLINE constexpr int slots_of(Cell cell) { return has_memory(cell) ? 4 : 1; }

// Where the gradient of a gate's recurrent share is. Only a GRU's last differs from the input's.
GRADOPS_INLINE constexpr int recurrent_slot(Cell cell, int gate) {
  return cell == Cell::kGru && gate == 2 ? 3 : gate;
}

template <Cell C>
using CellKind = std::integral_constant<Cell, C>;

// Calls f(CellKind<cell>{}).
template <class F>
void dispatch_cell(Cell cell, F&& f) {
  if (cell == Cell::kTanh) return f(CellKind<Cell::kTanh>{});
  if (cell == Cell::kRelu) return f(CellKind<Cell::kRelu>{});
  if (cell == Cell::kGru) return f(CellKind<Cell::kGru>{});
  f(CellKind<Cell::kLstm>{});
}

// Returns the output, before any projection. `Math` has `sigmoid` and `tanh`.
template <Cell C, class Math, class V>
GRADOPS_INLINE V advance(V (&slots)[slots_of(C)], const V (&recurrent)[gates_of(C)], V& memory) {
  if constexpr (C == Cell::kLstm) {
    auto& [i, f, g, o] = slots;
    i = Math::sigmoid(i + recurrent[0]);
    f = Math::sigmoid(f + recurrent[1]);
    g = Math::tanh(g + recurrent[2]);
    o = Math::sigmoid(o + recurrent[3]);
    memory = f * memory + i * g;
    return o * Math::tanh(memory);
  } else if constexpr (C == Cell::kGru) {
    auto& [r, z, n, from_state] = slots;
    from_state = recurrent[2];
    r = Math::sigmoid(r + recurrent[0]);
    z = Math::sigmoid(z + recurrent[1]);
    n = Math::tanh(n + r * from_state);
    return memory = n + z * (memory - n);
  } else {
    const V sum = slots[0] + recurrent[0];
    return slots[0] = C == Cell::kTanh ? Math::tanh(sum) : relu(sum);
  }
}

// Takes `grad`, the output's gradient, and `grad_memory` back over the step that `memory` entered.
// For an LSTM it returns the output again, which a projection's gradient needs.
template <Cell C, class Math, class V>
GRADOPS_INLINE V retreat(V (&slots)[slots_of(C)], V memory, V grad, V& grad_memory) {
  if constexpr (C == Cell::kLstm) {
    const V i = slots[0], f = slots[1], g = slots[2], o = slots[3];
    const V squashed = Math::tanh(f * memory + i * g);
    const V grad_c = grad_memory + grad * o * (1 - squashed * squashed);
    slots[0] = grad_c * g * (i * (1 - i));
    slots[1] = grad_c * memory * (f * (1 - f));
    slots[2] = grad_c * i * (1 - g * g);
    slots[3] = grad * squashed * (o * (1 - o));
    grad_memory = grad_c * f;
    return o * squashed;
  } else if constexpr (C == Cell::kGru) {
    const V r = slots[0], z = slots[1], n = slots[2], from_state = slots[3];
    const V grad_h = grad + grad_memory, grad_n = grad_h * (1 - z) * (1 - n * n);
    slots[0] = grad_n * from_state * (r * (1 - r));
    slots[1] = grad_h * (memory - n) * (z * (1 - z));
    slots[2] = grad_n;
    slots[3] = grad_n * r;
    grad_memory = grad_h * z;
  } else {
    const V h = slots[0];
    slots[0] = C == Cell::kTanh ? grad * (1 - h * h) : gated(grad, h);
  }
  return V{};
}

}  // namespace gradops::rnn

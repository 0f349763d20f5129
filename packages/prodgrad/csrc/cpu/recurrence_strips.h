// The recurrence's microkernels. Each lane runs the plain loop of recurrence.h for its own line, in
// float64, and a strip of lanes stays in registers through a block of steps.
#pragma once

#include "../recurrence.h"
#include "vector.h"

namespace gradops::prodgrad::recurrence {

// The hardware's numbers. Their results are valid only if nothing leaves their range.
struct Native {
  using Number = V;
  static GRADOPS_INLINE V number(V x) { return x; }
  static GRADOPS_INLINE V to_float(V x) { return x; }
  static GRADOPS_INLINE V carried(V carry, V gate) { return carry * gate; }
  static GRADOPS_INLINE V gate_gradient(V adjoint, V state) { return adjoint * state; }
};

struct Extended {
  using Number = ExtendedFloat<V>;
  static GRADOPS_INLINE Number number(V x) { return extended::normalised(x); }
  static GRADOPS_INLINE V to_float(Number x) { return rounded(x); }
  static GRADOPS_INLINE Number carried(Number carry, Number gate) {
    return recurrence::carried(carry, gate);
  }
  static GRADOPS_INLINE Number gate_gradient(Number adjoint, Number state) {
    return recurrence::gate_gradient(adjoint, state);
  }
};

GRADOPS_INLINE V magnitude(V x) { return V(cpu::Indices<V>(x) & INT64_MAX); }
GRADOPS_INLINE V larger(V a, V b) { return a > b ? a : b; }

// An operand's part of a block: a contiguous row of lines for each step, in the order of the scan.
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
  Rows<T> gates, inputs, output, grad_inputs, grad_gates;
  Rows<double> shared_gates;  // In place of `gates`, if every line has the same ones.
  Rows<double> gate_terms;    // In place of `grad_gates`, if they are to be summed.
};

// N vectors of neighbouring lines.
template <int N>
struct Strip {
  int64_t first;
  Mask mask;

  template <class F>
  GRADOPS_INLINE void for_each(F&& f) const {
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(k, first + k * kLanes); });
  }

  template <class T>
  GRADOPS_INLINE V load(Rows<T> rows, int64_t step, int k) const {
    prefetch(rows, step, k);
    return mask.load(rows.at(step, first + k * kLanes));
  }

  template <class T>
  GRADOPS_INLINE void store(Rows<T> rows, int64_t step, int k, V value) const {
    prefetch(rows, step, k);
    store_result(rows.at(step, first + k * kLanes), mask, value, false);
  }

  template <class T>
  GRADOPS_INLINE V gate(const Block<T>& block, int64_t step, int k) const {
    return block.shared_gates ? *block.shared_gates.at(step, 0) - V{} : load(block.gates, step, k);
  }

 private:
  template <class T>
  GRADOPS_INLINE void prefetch(Rows<T> rows, int64_t step, int k) const {
    if (k * kLanes * sizeof(T) % 64 == 0)
      cpu::prefetch(rows.at(step, first + k * kLanes), rows.ahead);
  }
};

template <int Most, class F>
GRADOPS_INLINE void for_each_strip(int64_t lines, F&& f, int64_t line = 0) {
  if constexpr (Most > 1) {
    for (; line + Most * kLanes <= lines; line += Most * kLanes) f(Strip<Most>{line, Mask(kLanes)});
    for_each_strip<Most / 2>(lines, f, line);
  } else {
    for (; line < lines; line += kLanes) f(Strip<1>{line, Mask(lines - line)});
  }
}

template <class Numbers, class T>
struct Strips {
  using Number = typename Numbers::Number;
  static constexpr int kMost = std::is_same_v<Number, V> ? kChains : 1;

  // Advances the states through the block, and writes the output if it has one. Returns the largest
  // magnitudes of the gates.
  static V forward(const Block<T> block, Number* states) {
    V largest{};
    for_each_strip<kMost>(block.lines, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
      Number state[N];
      strip.for_each([&](auto k, int64_t line)
                         GRADOPS_INLINE_LAMBDA { state[k] = states[line / kLanes]; });
      for (int64_t step = 0; step < block.steps; ++step) {
        strip.for_each([&](auto k, int64_t) GRADOPS_INLINE_LAMBDA {
          const V gate = strip.gate(block, step, k);
          largest = larger(largest, magnitude(gate));
          state[k] = next(state[k], gate, strip.load(block.inputs, step, k));
          if (block.output) strip.store(block.output, step, k, Numbers::to_float(state[k]));
        });
      }
      strip.for_each([&](auto k, int64_t line)
                         GRADOPS_INLINE_LAMBDA { states[line / kLanes] = state[k]; });
    });
    return largest;
  }

  // Takes `carries`, the gradients of the states that leave the block, back to those of the
  // `states` that enter it, which it advances. `history` has room for a strip's states. Returns as
  // above.
  static V backward(const Block<T> block, Number* states, Number* carries, Number* history) {
    V largest{};
    for_each_strip<kMost>(block.lines, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
      if (block.inputs) {
        Number state[N];
        strip.for_each([&](auto k, int64_t line)
                           GRADOPS_INLINE_LAMBDA { state[k] = states[line / kLanes]; });
        for (int64_t step = 0; step < block.steps; ++step) {
          strip.for_each([&](auto k, int64_t) GRADOPS_INLINE_LAMBDA {
            history[step * N + k] = state[k];
            state[k] =
                next(state[k], strip.gate(block, step, k), strip.load(block.inputs, step, k));
          });
        }
        strip.for_each([&](auto k, int64_t line)
                           GRADOPS_INLINE_LAMBDA { states[line / kLanes] = state[k]; });
      }

      Number carry[N];
      strip.for_each([&](auto k, int64_t line)
                         GRADOPS_INLINE_LAMBDA { carry[k] = carries[line / kLanes]; });
      for (int64_t step = block.steps - 1; step >= 0; --step) {
        strip.for_each([&](auto k, int64_t line) GRADOPS_INLINE_LAMBDA {
          const Number adjoint = carry[k] + Numbers::number(strip.load(block.output, step, k));
          if (block.grad_inputs)
            strip.store(block.grad_inputs, step, k, Numbers::to_float(adjoint));
          if (block.inputs) {
            const V term =
                Numbers::to_float(Numbers::gate_gradient(adjoint, history[step * N + k]));
            if (block.gate_terms) {
              cpu::store(block.gate_terms.at(step, line), term);
            } else {
              strip.store(block.grad_gates, step, k, term);
            }
          }
          const V gate = strip.gate(block, step, k);
          largest = larger(largest, magnitude(gate));
          carry[k] = Numbers::carried(adjoint, Numbers::number(gate));
        });
      }
      strip.for_each([&](auto k, int64_t line)
                         GRADOPS_INLINE_LAMBDA { carries[line / kLanes] = carry[k]; });
    });
    return largest;
  }

 private:
  static GRADOPS_INLINE Number next(Number state, V gate, V input) {
    return Numbers::carried(state, Numbers::number(gate)) + Numbers::number(input);
  }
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

// Extends the summaries by the block. Its `output` is the upstream gradient, if it has one.
template <class T>
void summarise(const Block<T> block, Summary<V>* summaries) {
  for_each_strip<2>(block.lines, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
    Summary<V> runs[N];
    strip.for_each([&](auto k, int64_t line)
                       GRADOPS_INLINE_LAMBDA { runs[k] = summaries[line / kLanes]; });
    for (int64_t step = 0; step < block.steps; ++step) {
      strip.for_each([&](auto k, int64_t) GRADOPS_INLINE_LAMBDA {
        Summary<V>& run = runs[k];
        const V gate = strip.gate(block, step, k);
        run.scale *= gate;
        run.recent_growth = larger(run.recent_growth, V{} + 1) * magnitude(gate);
        run.growth = larger(run.growth, run.recent_growth);
        if (block.inputs) run.shift = run.shift * gate + strip.load(block.inputs, step, k);
        if (!block.output) return;
        const V upstream = strip.load(block.output, step, k);
        run.back_shift += run.scale * upstream;
        run.upstream += magnitude(upstream);
      });
    }
    strip.for_each([&](auto k, int64_t line)
                       GRADOPS_INLINE_LAMBDA { summaries[line / kLanes] = runs[k]; });
  });
}

}  // namespace gradops::prodgrad::recurrence

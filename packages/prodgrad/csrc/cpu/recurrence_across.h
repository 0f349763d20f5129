// Microkernels whose vectors run across lines. Each lane runs the plain loop of recurrence.h for
// its own line, in float64, and a strip of lanes stays in registers through a block. Its rows are
// in the order of the scan.
#pragma once

#include "recurrence_block.h"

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

// N vectors of neighbouring lines.
template <int N, bool SharesGates>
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
    return SharesGates ? *block.shared_gates.at(step, 0) - V{} : load(block.gates, step, k);
  }

 private:
  template <class T>
  GRADOPS_INLINE void prefetch(Rows<T> rows, int64_t step, int k) const {
    if (k * kLanes * sizeof(T) % 64 == 0)
      cpu::prefetch(rows.at(step, first + k * kLanes), rows.ahead);
  }
};

template <int Most, bool SharesGates, class F>
GRADOPS_INLINE void for_each_strip_from(int64_t line, int64_t lines, F&& f) {
  if constexpr (Most > 1) {
    for (; line + Most * kLanes <= lines; line += Most * kLanes)
      f(Strip<Most, SharesGates>{line, Mask(kLanes)});
    for_each_strip_from<Most / 2, SharesGates>(line, lines, f);
  } else {
    for (; line < lines; line += kLanes) f(Strip<1, SharesGates>{line, Mask(lines - line)});
  }
}

// Covers the block's lines with strips of up to `Most` vectors.
template <int Most, class T, class F>
GRADOPS_INLINE void for_each_strip(const Block<T>& block, F&& f) {
  block.shared_gates ? for_each_strip_from<Most, true>(0, block.lines, f)
                     : for_each_strip_from<Most, false>(0, block.lines, f);
}

template <class Numbers, class T>
struct AcrossLines : Numbers {
  using Number = typename Numbers::Number;
  static constexpr bool kIsAlong = false;
  static constexpr int kMost = std::is_same_v<Number, V> ? kChains : 1;

  // Advances the states through the block, and writes the output if it has one. Returns the largest
  // magnitudes of the gates.
  static V forward(const Block<T> block, Number* states) {
    V largest{};
    for_each_strip<kMost>(
        block, [&]<int N, bool Shares>(Strip<N, Shares> strip) GRADOPS_INLINE_LAMBDA {
          Number state[N];
          strip.for_each([&](auto k, int64_t line)
                             GRADOPS_INLINE_LAMBDA { state[k] = states[line / kLanes]; });
          V own[N] = {};
          for (int64_t step = 0; step < block.steps; ++step) {
            strip.for_each([&](auto k, int64_t) GRADOPS_INLINE_LAMBDA {
              const V gate = strip.gate(block, step, k);
              own[k] = larger(own[k], magnitude(gate));
              state[k] = next(state[k], gate, strip.load(block.inputs, step, k));
              if (block.output) [[likely]]
                strip.store(block.output, step, k, Numbers::to_float(state[k]));
            });
          }
          strip.for_each([&](auto k, int64_t line)
                             GRADOPS_INLINE_LAMBDA { states[line / kLanes] = state[k]; });
          for (const V each : own) largest = larger(largest, each);
        });
    return largest;
  }

  // Takes `carries`, the gradients of the states that leave the block, back to those of the
  // `states` that enter it, which it advances. `history` has room for a strip's states. Returns as
  // above.
  static V backward(const Block<T> block, Number* states, Number* carries, Number* history) {
    V largest{};
    for_each_strip<kMost>(
        block, [&]<int N, bool Shares>(Strip<N, Shares> strip) GRADOPS_INLINE_LAMBDA {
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
          V own[N] = {};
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
              own[k] = larger(own[k], magnitude(gate));
              carry[k] = Numbers::carried(adjoint, Numbers::number(gate));
            });
          }
          strip.for_each([&](auto k, int64_t line)
                             GRADOPS_INLINE_LAMBDA { carries[line / kLanes] = carry[k]; });
          for (const V each : own) largest = larger(largest, each);
        });
    return largest;
  }

  // Extends the summaries by the block. Its `output` is the upstream gradient, if it has one.
  static void summarise(const Block<T> block, Summary<V>* summaries) {
    for_each_strip<2>(block, [&]<int N, bool Shares>(Strip<N, Shares> strip) GRADOPS_INLINE_LAMBDA {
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

 private:
  static GRADOPS_INLINE Number next(Number state, V gate, V input) {
    return Numbers::carried(state, Numbers::number(gate)) + Numbers::number(input);
  }
};

}  // namespace gradops::prodgrad::recurrence

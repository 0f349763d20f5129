// Microkernels whose vectors run across lines. Each lane runs the recurrences of algebra.h for its
// own line, step by step, so a slot holds the carries of kLanes lines.
#pragma once

#include "block.h"

namespace gradops::prodgrad {

template <class A, class T>
struct AcrossLines {
  using Factor = typename A::Factor;
  using Adjoint = typename A::Adjoint;
  using Operands = Block<A, T>;

  static constexpr int kLinesPerSlot = kLanes;

  // Advances the prefixes to the end of the block. For a cumulative readout it also writes them
  // out.
  template <Readout Out>
  static void forward(Operands block, Factor* prefixes) {
    for_each_strip(block, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
      Factor prefix[N];
      strip.load(prefix, prefixes);
      advance<Out>(block, strip, prefix);
      strip.store(prefixes, prefix);
    });
  }

  // The forward pass of lines that lie wholly in the block, and so need no slots. Totals are the
  // result's one row.
  template <Readout Out>
  static void whole_lines(Operands block) {
    for_each_strip(block, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
      Factor prefix[N];
      strip.for_each([&](auto k, int64_t) GRADOPS_INLINE_LAMBDA { prefix[k] = A::one(); });
      advance<Out>(block, strip, prefix);
      if constexpr (Out == Readout::kTotal) {
        strip.for_each([&](auto k, int64_t line)
                           GRADOPS_INLINE_LAMBDA { block.emit(0, line, strip.mask, prefix[k]); });
      }
    });
  }

  // Takes the adjoints back to the start of the block. If `Emit`, it also writes the gradient: it
  // first recomputes each step's prefix, from the `prefixes` at the block's start, into
  // `step_prefixes`.
  template <Readout Out, bool Emit>
  static void backward(Operands block, const Factor* prefixes, Adjoint* adjoints,
                       Factor* step_prefixes) {
    for_each_strip(block, [&]<int N>(Strip<N> strip) GRADOPS_INLINE_LAMBDA {
      if constexpr (Emit) {
        Factor prefix[N];
        strip.load(prefix, prefixes);
        for (int64_t step = strip.first; step < strip.end; ++step, step_prefixes += N) {
          strip.for_each([&](auto k, int64_t line) GRADOPS_INLINE_LAMBDA {
            if (Operands::starts_cache_line(k)) block.prefetch_factors(step, line);
            step_prefixes[k] = prefix[k];
            prefix[k] = prefix[k] * block.factor(step, line, strip.mask);
          });
        }
      }

      Adjoint adjoint[N];
      strip.load(adjoint, adjoints);
      for (int64_t step = strip.end - 1; step >= strip.first; --step) {
        if constexpr (Emit) step_prefixes -= N;
        strip.for_each([&](auto k, int64_t line) GRADOPS_INLINE_LAMBDA {
          if (Operands::starts_cache_line(k)) {
            if (Out != Readout::kTotal) block.grad.prefetch(step, line);
            if (Emit) block.result.prefetch(step, line);
          }
          const Factor factor = block.factor(step, line, strip.mask);
          Adjoint r = adjoint[k];
          if constexpr (Out == Readout::kInclusive) r = r + block.upstream(step, line, strip.mask);
          if constexpr (Emit) block.emit(step, line, strip.mask, step_prefixes[k] * r);
          r = factor * r;
          if constexpr (Out == Readout::kExclusive) r = r + block.upstream(step, line, strip.mask);
          adjoint[k] = r;
        });
      }
      strip.store(adjoints, adjoint);
    });
  }

 private:
  // N neighbouring slots of one segment. Lanes past the last line read zeros, and raise no flag.
  template <int N>
  struct Strip {
    int64_t slot, line, first, end;
    Mask mask;

    template <class F>
    GRADOPS_INLINE void for_each(F&& f) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(k, line + k * kLanes); });
    }

    template <class Number>
    GRADOPS_INLINE void load(Number (&to)[N], const Number* slots) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { to[k] = slots[slot + k]; });
    }

    template <class Number>
    GRADOPS_INLINE void store(Number* slots, const Number (&from)[N]) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { slots[slot + k] = from[k]; });
    }
  };

  template <Readout Out, int N>
  static GRADOPS_INLINE void advance(const Operands& block, Strip<N> strip, Factor (&prefix)[N]) {
    for (int64_t step = strip.first; step < strip.end; ++step) {
      strip.for_each([&](auto k, int64_t line) GRADOPS_INLINE_LAMBDA {
        if (Operands::starts_cache_line(k)) block.prefetch_factors(step, line);
        const Factor next = prefix[k] * block.factor(step, line, strip.mask);
        if constexpr (Out != Readout::kTotal) {
          if (Operands::starts_cache_line(k)) block.result.prefetch(step, line);
          block.emit(step, line, strip.mask, Out == Readout::kExclusive ? prefix[k] : next);
        }
        prefix[k] = next;
      });
    }
  }

  template <class F>
  static GRADOPS_INLINE void for_each_strip(Operands& block, F&& f) {
    constexpr int kVectors = kInterleave<Factor>;
    int64_t slot = 0;
    block.for_each_plane([&]() GRADOPS_INLINE_LAMBDA {
      for (int64_t segment = 0; segment < block.segments; ++segment) {
        const int64_t first = block.bounds[segment], end = block.bounds[segment + 1];
        int64_t line = 0;
        if constexpr (kVectors > 1) {
          for (; line + kVectors * kLanes <= block.lines;
               line += kVectors * kLanes, slot += kVectors) {
            f(Strip<kVectors>{slot, line, first, end, Mask(kLanes)});
          }
        }
        for (; line < block.lines; line += kLanes, ++slot) {
          f(Strip<1>{slot, line, first, end, Mask(block.lines - line)});
        }
      }
    });
  }
};

}  // namespace gradops::prodgrad

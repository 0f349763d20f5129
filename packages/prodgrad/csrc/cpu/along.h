// Sweeps whose vectors run along a line. A slot is one segment of one line, with the same number in
// every lane. The interface is that of across.h.
#pragma once

#include "lanes.h"

namespace gradops::prodgrad {

template <class A, class T>
struct Along {
  using Factor = typename A::Factor;
  using Adjoint = typename A::Adjoint;
  using Cells = Block<A, T>;

  static constexpr int kLinesPerSlot = 1;

  template <Readout Out>
  static void forward(Cells block, Factor* prefixes) {
    for_each_span(block, [&](int64_t slot, Span span) GRADOPS_INLINE_LAMBDA {
      if constexpr (Out != Readout::kTotal) {
        prefixes[slot] = scan<Out>(span, prefixes[slot],
                                   [&](auto k, Spot spot, Factor prefix) GRADOPS_INLINE_LAMBDA {
                                     if (Cells::starts_cache_line(k))
                                       block.result.prefetch(span.line, spot.step);
                                     span.emit(spot, prefix);
                                   });
      } else if (span.is_long()) {
        prefixes[slot] = total<kChains>(span, prefixes[slot]);
      } else {
        prefixes[slot] = total<1>(span, prefixes[slot]);
      }
    });
  }

  template <Readout Out, bool Emit>
  static void backward(Cells block, const Factor* prefixes, Adjoint* adjoints, Factor* trail) {
    for_each_span(block, [&](int64_t slot, Span span) GRADOPS_INLINE_LAMBDA {
      if constexpr (Out != Readout::kTotal) {
        adjoints[slot] = scan_backward<Out, Emit>(span, prefixes[slot], adjoints[slot], trail);
      } else if (span.is_long()) {
        adjoints[slot] = total_backward<kChains>(span, prefixes[slot], adjoints[slot], trail);
      } else {
        adjoints[slot] = total_backward<1>(span, prefixes[slot], adjoints[slot], trail);
      }
    });
  }

 private:
  // One vector of a span. If it is ragged, it is padded with identities.
  struct Spot {
    int64_t step;
    int64_t count;
    bool is_ragged;
  };

  template <int N>
  struct Group {
    Spot first;

    // Each calls f(Int<k>, spot) for the N vectors.
    template <class F>
    GRADOPS_INLINE void up(F&& f) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(k, at(k)); });
    }
    template <class F>
    GRADOPS_INLINE void down(F&& f) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(Int<N - 1 - k>{}, at(N - 1 - k)); });
    }

    GRADOPS_INLINE Spot at(int k) const {
      return {first.step + k * kLanes, first.count, first.is_ragged};
    }
  };

  struct Span {
    const Cells& block;
    int64_t line, first, end;

    GRADOPS_INLINE bool is_long() const { return end - first >= 3 * kChains * kLanes; }

    // Calls f(group) for groups of N vectors, and then for single ones.
    template <int N, class F>
    GRADOPS_INLINE void ascend(F&& f) const {
      int64_t step = first;
      for (; step + N * kLanes <= end; step += N * kLanes) f(Group<N>{{step, kLanes, false}});
      for (; step < end; step += kLanes) f(Group<1>{{step, end - step, true}});
    }

    // The same calls in reverse.
    template <int N, class F>
    GRADOPS_INLINE void descend(F&& f) const {
      const int64_t grouped = first + ((end - first) & -(N * kLanes));
      for (int64_t step = first + ((end - first - 1) & -kLanes); step >= grouped; step -= kLanes) {
        f(Group<1>{{step, end - step, true}});
      }
      for (int64_t step = grouped - N * kLanes; step >= first; step -= N * kLanes) {
        f(Group<N>{{step, kLanes, false}});
      }
    }

    GRADOPS_INLINE Factor factor(Spot spot) const {
      const Factor factor = block.factor(line, spot.step, Mask(spot.count));
      return spot.is_ragged ? lanes::first(spot.count, factor, A::one()) : factor;
    }

    GRADOPS_INLINE Adjoint weight(Spot spot) const {
      return block.weight(line, spot.step, Mask(spot.count));
    }
    GRADOPS_INLINE void emit(Spot spot, auto number) const {
      block.emit(line, spot.step, Mask(spot.count), number);
    }
  };

  template <class F>
  static GRADOPS_INLINE void for_each_span(Cells& block, F&& f) {
    int64_t slot = 0;
    block.for_each_plane([&]() GRADOPS_INLINE_LAMBDA {
      for (int64_t line = 0; line < block.lines; ++line) {
        for (int64_t segment = 0; segment < block.segments; ++segment, ++slot) {
          f(slot, Span{block, line, block.bounds[segment], block.bounds[segment + 1]});
        }
      }
    });
  }

  // A total may be taken in any order, so each lane of N vectors multiplies a share of its own.
  // Calls visit(share) before each multiplication.
  template <int N, class F>
  static GRADOPS_INLINE void multiply_shares(Span span, Factor (&share)[N], F&& visit) {
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { share[k] = A::one(); });
    span.template ascend<N>([&](auto group) GRADOPS_INLINE_LAMBDA {
      group.up([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        if (Cells::starts_cache_line(k)) span.block.prefetch_factors(span.line, spot.step);
        visit(share[k]);
        share[k] = share[k] * span.factor(spot);
      });
    });
  }

  template <int N>
  static GRADOPS_INLINE Factor total(Span span, Factor prefix) {
    Factor share[N], unused = A::one();
    multiply_shares(span, share, [](Factor) {});
    cpu::unroll<N - 1>([&](auto k) GRADOPS_INLINE_LAMBDA { share[0] = share[0] * share[k + 1]; });
    return prefix * lanes::product(share[0], unused);
  }

  template <int N>
  static GRADOPS_INLINE Adjoint total_backward(Span span, Factor prefix, Adjoint adjoint,
                                               Factor* trail) {
    Factor share[N], earlier[N];
    multiply_shares(span, share, [&](Factor part) GRADOPS_INLINE_LAMBDA { *trail++ = part; });

    // Each share's adjoint starts as the product of all that lies outside the share.
    Factor all = A::one();
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { earlier[k] = all, all = all * share[k]; });
    Adjoint rest[N], later = prefix * adjoint;
    all = lanes::product(all, later);
    cpu::unroll<N>([&](auto back) GRADOPS_INLINE_LAMBDA {
      constexpr int k = N - 1 - back;
      rest[k] = earlier[k] * later, later = share[k] * later;
    });

    span.template descend<N>([&](auto group) GRADOPS_INLINE_LAMBDA {
      group.down([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        if (Cells::starts_cache_line(k)) span.block.result.prefetch(span.line, spot.step);
        const Factor factor = span.factor(spot);
        span.emit(spot, *--trail * rest[k]);
        rest[k] = factor * rest[k];
      });
    });
    return all * adjoint;
  }

  // Calls emit(Int<k>, spot, prefixes) for each vector, and returns the prefix at the end.
  template <Readout Out, class F>
  static GRADOPS_INLINE Factor scan(Span span, Factor prefix, F&& emit) {
    span.template ascend<kAbreast<Factor>>([&]<int N>(Group<N> group) GRADOPS_INLINE_LAMBDA {
      Factor within[N];
      group.up([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        if (Cells::starts_cache_line(k)) span.block.prefetch_factors(span.line, spot.step);
        within[k] = span.factor(spot);
      });
      lanes::scan_up(within, A::one());
      group.up([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        const Factor inclusive = prefix * within[k];
        emit(k, spot, Out == Readout::kInclusive ? inclusive : lanes::before<1>(inclusive, prefix));
        prefix = prefix * lanes::spread<kLanes - 1>(within[k]);
      });
    });
    return prefix;
  }

  template <Readout Out, bool Emit>
  static GRADOPS_INLINE Adjoint scan_backward(Span span, Factor prefix, Adjoint adjoint,
                                              Factor* trail) {
    if constexpr (Emit) {
      scan<Readout::kExclusive>(
          span, prefix, [&](auto, Spot, Factor part) GRADOPS_INLINE_LAMBDA { *trail++ = part; });
    }
    span.template descend<kAbreast<Factor>>([&]<int N>(Group<N> group) GRADOPS_INLINE_LAMBDA {
      Affine<A> within[N];
      group.down([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        if (Cells::starts_cache_line(k)) span.block.grad.prefetch(span.line, spot.step);
        const Factor factor = span.factor(spot);
        const Adjoint weight = span.weight(spot);
        within[k] = {factor, Out == Readout::kInclusive ? factor * weight : weight};
      });
      lanes::scan_down(within, Affine<A>::identity());
      group.down([&](auto k, Spot spot) GRADOPS_INLINE_LAMBDA {
        const Adjoint own = within[k](adjoint);
        if constexpr (Emit) {
          if (Cells::starts_cache_line(k)) span.block.result.prefetch(span.line, spot.step);
          const Adjoint next = lanes::after<1>(own, adjoint);
          span.emit(spot,
                    *--trail * (Out == Readout::kInclusive ? next + span.weight(spot) : next));
        }
        adjoint = lanes::spread<0>(own);
      });
    });
    return adjoint;
  }
};

}  // namespace gradops::prodgrad

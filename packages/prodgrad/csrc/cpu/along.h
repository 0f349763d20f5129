// Microkernels whose vectors run along a line. A cumulative readout scans each vector in registers
// (lanes.h), and multiplies it by the carry. A total keeps a partial product in each lane, and
// reduces them at the end. A slot holds the carry of one segment of one line, repeated in every
// lane. The interface is that of across.h.
#pragma once

#include "block.h"
#include "lanes.h"

namespace gradops::prodgrad {

template <class A, class T>
struct AlongLines {
  using Factor = typename A::Factor;
  using Adjoint = typename A::Adjoint;
  using Operands = Block<A, T>;

  static constexpr int kLinesPerSlot = 1;

  template <Readout Out>
  static void forward(Operands block, Factor* prefixes) {
    for_each_segment(block, [&](int64_t slot, LineSegment segment) GRADOPS_INLINE_LAMBDA {
      if constexpr (Out != Readout::kTotal) {
        prefixes[slot] = scan<Out>(segment, prefixes[slot],
                                   [&](auto k, Chunk chunk, Factor prefix) GRADOPS_INLINE_LAMBDA {
                                     if (Operands::starts_cache_line(k)) {
                                       block.result.prefetch(segment.line, chunk.step);
                                     }
                                     segment.emit(chunk, prefix);
                                   });
      } else if (segment.is_long()) {
        prefixes[slot] = total<kChains>(segment, prefixes[slot]);
      } else {
        prefixes[slot] = total<1>(segment, prefixes[slot]);
      }
    });
  }

  // A vector's worth of lines share the shuffles that reduce their lanes.
  template <Readout Out>
    requires(Out == Readout::kTotal)
  static void whole_lines(Operands block) {
    block.for_each_plane([&]() GRADOPS_INLINE_LAMBDA {
      cpu::for_each_vector<V>(block.lines, [&](int64_t first, Mask mask) GRADOPS_INLINE_LAMBDA {
        Factor partials[kLanes];
        for (int k = 0; k < kLanes; ++k) {
          const LineSegment line{block, first + k, 0, block.bounds[1]};
          partials[k] = k >= mask.count() ? A::one()
                        : line.is_long()  ? lane_products<kChains>(line)
                                          : lane_products<1>(line);
        }
        block.emit(0, first, mask, lanes::reduce_each(partials));
      });
    });
  }

  template <Readout Out, bool Emit>
  static void backward(Operands block, const Factor* prefixes, Adjoint* adjoints,
                       Factor* step_prefixes) {
    for_each_segment(block, [&](int64_t slot, LineSegment segment) GRADOPS_INLINE_LAMBDA {
      if constexpr (Out != Readout::kTotal) {
        adjoints[slot] =
            scan_backward<Out, Emit>(segment, prefixes[slot], adjoints[slot], step_prefixes);
      } else if (segment.is_long()) {
        adjoints[slot] =
            total_backward<kChains>(segment, prefixes[slot], adjoints[slot], step_prefixes);
      } else {
        adjoints[slot] = total_backward<1>(segment, prefixes[slot], adjoints[slot], step_prefixes);
      }
    });
  }

 private:
  // The steps that one vector holds. A ragged chunk may have fewer than kLanes, and is padded with
  // ones.
  struct Chunk {
    int64_t step;
    int64_t count;
    bool is_ragged;
  };

  template <int N>
  struct ChunkGroup {
    Chunk first;

    // Both call f(Int<k>, chunk) for each of the N consecutive chunks.
    template <class F>
    GRADOPS_INLINE void for_each(F&& f) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(k, at(k)); });
    }
    template <class F>
    GRADOPS_INLINE void for_each_reversed(F&& f) const {
      cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { f(Int<N - 1 - k>{}, at(N - 1 - k)); });
    }

    GRADOPS_INLINE Chunk at(int k) const {
      return {first.step + k * kLanes, first.count, first.is_ragged};
    }
  };

  struct LineSegment {
    const Operands& block;
    int64_t line, first, end;

    GRADOPS_INLINE bool is_long() const { return end - first >= 3 * kChains * kLanes; }

    // Calls f(group) for groups of N full chunks, and then for the remaining chunks one by one.
    template <int N, class F>
    GRADOPS_INLINE void for_each_group(F&& f) const {
      int64_t step = first;
      for (; step + N * kLanes <= end; step += N * kLanes) f(ChunkGroup<N>{{step, kLanes, false}});
      for (; step < end; step += kLanes) f(ChunkGroup<1>{{step, end - step, true}});
    }

    // The same calls in reverse.
    template <int N, class F>
    GRADOPS_INLINE void for_each_group_reversed(F&& f) const {
      const int64_t grouped = first + ((end - first) & -(N * kLanes));
      for (int64_t step = first + ((end - first - 1) & -kLanes); step >= grouped; step -= kLanes) {
        f(ChunkGroup<1>{{step, end - step, true}});
      }
      for (int64_t step = grouped - N * kLanes; step >= first; step -= N * kLanes) {
        f(ChunkGroup<N>{{step, kLanes, false}});
      }
    }

    GRADOPS_INLINE Factor factor(Chunk chunk) const {
      const Factor factor = block.factor(line, chunk.step, Mask(chunk.count));
      return chunk.is_ragged ? lanes::keep_first(chunk.count, factor, A::one()) : factor;
    }

    GRADOPS_INLINE Adjoint upstream(Chunk chunk) const {
      return block.upstream(line, chunk.step, Mask(chunk.count));
    }
    GRADOPS_INLINE void emit(Chunk chunk, auto number) const {
      block.emit(line, chunk.step, Mask(chunk.count), number);
    }
  };

  template <class F>
  static GRADOPS_INLINE void for_each_segment(Operands& block, F&& f) {
    int64_t slot = 0;
    block.for_each_plane([&]() GRADOPS_INLINE_LAMBDA {
      for (int64_t line = 0; line < block.lines; ++line) {
        for (int64_t k = 0; k < block.segments; ++k, ++slot) {
          f(slot, LineSegment{block, line, block.bounds[k], block.bounds[k + 1]});
        }
      }
    });
  }

  // A total may be multiplied in any order, so each lane of N vectors accumulates its own partial
  // product. Calls visit(partial) before each multiplication.
  template <int N, class F>
  static GRADOPS_INLINE void multiply_partials(LineSegment segment, Factor (&partial)[N],
                                               F&& visit) {
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { partial[k] = A::one(); });
    segment.template for_each_group<N>([&](auto group) GRADOPS_INLINE_LAMBDA {
      group.for_each([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
        if (Operands::starts_cache_line(k)) {
          segment.block.prefetch_factors(segment.line, chunk.step);
        }
        visit(partial[k]);
        partial[k] = partial[k] * segment.factor(chunk);
      });
    });
  }

  template <int N>
  static GRADOPS_INLINE Factor lane_products(LineSegment segment) {
    Factor partial[N];
    multiply_partials(segment, partial, [](Factor) {});
    cpu::unroll<N - 1>([&](auto k)
                           GRADOPS_INLINE_LAMBDA { partial[0] = partial[0] * partial[k + 1]; });
    return partial[0];
  }

  template <int N>
  static GRADOPS_INLINE Factor total(LineSegment segment, Factor prefix) {
    Factor unused = A::one();
    return prefix * lanes::reduce(lane_products<N>(segment), unused);
  }

  template <int N>
  static GRADOPS_INLINE Adjoint total_backward(LineSegment segment, Factor prefix, Adjoint adjoint,
                                               Factor* step_prefixes) {
    Factor partial[N], earlier[N];
    multiply_partials(segment, partial,
                      [&](Factor part) GRADOPS_INLINE_LAMBDA { *step_prefixes++ = part; });

    // Each partial product's adjoint starts as the product of everything outside that partial.
    Factor all = A::one();
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      earlier[k] = all;
      all = all * partial[k];
    });
    Adjoint rest[N], later = prefix * adjoint;
    all = lanes::reduce(all, later);
    cpu::unroll<N>([&](auto back) GRADOPS_INLINE_LAMBDA {
      constexpr int k = N - 1 - back;
      rest[k] = earlier[k] * later;
      later = partial[k] * later;
    });

    segment.template for_each_group_reversed<N>([&](auto group) GRADOPS_INLINE_LAMBDA {
      group.for_each_reversed([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
        if (Operands::starts_cache_line(k)) segment.block.result.prefetch(segment.line, chunk.step);
        const Factor factor = segment.factor(chunk);
        segment.emit(chunk, *--step_prefixes * rest[k]);
        rest[k] = factor * rest[k];
      });
    });
    return all * adjoint;
  }

  // Calls emit(Int<k>, chunk, prefixes) for each chunk, and returns the prefix at the segment's
  // end.
  template <Readout Out, class F>
  static GRADOPS_INLINE Factor scan(LineSegment segment, Factor prefix, F&& emit) {
    segment.template for_each_group<kInterleave<Factor>>(
        [&]<int N>(ChunkGroup<N> group) GRADOPS_INLINE_LAMBDA {
          Factor local[N];
          group.for_each([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
            if (Operands::starts_cache_line(k)) {
              segment.block.prefetch_factors(segment.line, chunk.step);
            }
            local[k] = segment.factor(chunk);
          });
          lanes::inclusive_scan(local, A::one());
          group.for_each([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
            const Factor inclusive = prefix * local[k];
            emit(k, chunk,
                 Out == Readout::kInclusive ? inclusive : lanes::shuffle_up<1>(inclusive, prefix));
            prefix = prefix * lanes::broadcast<kLanes - 1>(local[k]);
          });
        });
    return prefix;
  }

  // Each step is an affine map of the adjoint. A reverse scan composes the maps within a vector,
  // and the result is applied to the carry. Returns the adjoint at the segment's start.
  template <Readout Out, bool Emit>
  static GRADOPS_INLINE Adjoint scan_backward(LineSegment segment, Factor prefix, Adjoint adjoint,
                                              Factor* step_prefixes) {
    if constexpr (Emit) {
      scan<Readout::kExclusive>(segment, prefix,
                                [&](auto, Chunk, Factor part)
                                    GRADOPS_INLINE_LAMBDA { *step_prefixes++ = part; });
    }
    segment.template for_each_group_reversed<kInterleave<Factor>>(
        [&]<int N>(ChunkGroup<N> group) GRADOPS_INLINE_LAMBDA {
          Affine<A> local[N];
          group.for_each_reversed([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
            if (Operands::starts_cache_line(k)) {
              segment.block.grad.prefetch(segment.line, chunk.step);
            }
            const Factor factor = segment.factor(chunk);
            const Adjoint upstream = segment.upstream(chunk);
            local[k] = {factor, Out == Readout::kInclusive ? factor * upstream : upstream};
          });
          lanes::reverse_inclusive_scan(local, Affine<A>::identity());
          group.for_each_reversed([&](auto k, Chunk chunk) GRADOPS_INLINE_LAMBDA {
            const Adjoint own = local[k](adjoint);
            if constexpr (Emit) {
              if (Operands::starts_cache_line(k)) {
                segment.block.result.prefetch(segment.line, chunk.step);
              }
              const Adjoint next = lanes::shuffle_down<1>(own, adjoint);
              segment.emit(
                  chunk, *--step_prefixes *
                             (Out == Readout::kInclusive ? next + segment.upstream(chunk) : next));
            }
            adjoint = lanes::broadcast<0>(own);
          });
        });
    return adjoint;
  }
};

}  // namespace gradops::prodgrad

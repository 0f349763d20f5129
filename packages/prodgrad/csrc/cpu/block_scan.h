// Computes the products along a region of lines, or their gradients (algebra.h), block by block.
// A slot holds the carry of one segment of a line, or of a vector of lines (block.h).
//
// The forward pass carries each line's prefix from one block to the next. The backward pass visits
// the blocks last to first, so an upsweep first saves a checkpoint of the prefix after each block,
// and the prefixes within a block are recomputed from that.
//
// Several workers share a region by reduce-then-scan, as on CUDA. Each reduces its own partition of
// the steps (the upsweep), one thread scans those partials (the spine), and each then writes its
// partition's results from the carries that enter it (the downsweep).
#pragma once

#include <gradops/cpu/runtime.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "exponent_offset.h"
#include "range_flags.h"
#include "scan_workspace.h"
#include "stage.h"

namespace gradops::prodgrad {

// Replaces each factor by max(|x|, 1), so that their product bounds that of any subset of the true
// factors.
struct GrowthBound : NativeRange<V> {
  static GRADOPS_INLINE V factor(V x) {
    const V magnitude = x < 0 ? -x : x;
    return magnitude > 1 ? magnitude : V{} + 1;
  }
};

// `Microkernels` is AlongLines or AcrossLines, A is an algebra, and T is the type in memory. A scan
// returns whether its results are valid. With NativeRange numbers they may not be, and the caller
// must repeat it with ExtendedRange.
template <template <class, class> class Microkernels, class A, class T>
class BlockScan {
 public:
  BlockScan(const Params& p, const Plan& plan, const Stage<T>& stage, ScanWorkspace<A> workspace)
      : p_(p), plan_(plan), stage_(stage), workspace_(workspace) {}

  // The caller must have set the default floating-point environment.
  bool scan_serial(const Region& region) {
    begin(region);
    if constexpr (!A::kDirected) {
      if (is_total() && !p_.backward && !p_.is_segmented() && blocks_ == 1) return total_block();
    }
    restart();
    if (p_.backward) {
      if (blocks_ > 1) {
        upsweep(blocks_ - 1, false);
        restart();
      }
      seed_adjoints();
    } else if (is_total()) {
      upsweep(blocks_, false);
      write_totals();
    }
    downsweep();
    return is_valid();
  }

  // The regions have equally many workers, each of which takes a partition of the steps.
  static bool scan_parallel(std::span<BlockScan> workers, std::span<const Region> regions) {
    const int64_t partitions = workers.size() / regions.size();
    const auto on_each_worker = [&](auto&& work) {
      cpu::parallel_for(workers.size(), workers.size(), [&](int64_t, int64_t k) {
        const DefaultEnvironment environment;
        work(workers[k], k);
      });
      return std::ranges::max_element(workers, {}, &BlockScan::status_)->status_;
    };
    RangeStatus status = on_each_worker([&](BlockScan& worker, int64_t k) {
      const Region& region = regions[k / partitions];
      const int64_t steps = round_up(ceil_div(region.steps.count, partitions), worker.plan_.steps);
      worker.begin({region.panel, region.steps.piece(k % partitions, steps), region.segments});
      worker.restart();
      worker.upsweep(worker.blocks_, worker.p_.backward && !worker.is_total());
    });
    if (status == RangeStatus::kInvalid) return false;
    for (size_t k = 0; k < workers.size(); k += partitions)
      scan_spine(workers.subspan(k, partitions));
    status = on_each_worker([](BlockScan& worker, int64_t) { worker.downsweep(); });
    if (status == RangeStatus::kUnderflowed) {
      status =
          on_each_worker([&](BlockScan& worker, int64_t) { worker.resolve_underflow(partitions); });
    }
    return status == RangeStatus::kValid;
  }

 private:
  using Factor = typename A::Factor;
  using Adjoint = typename A::Adjoint;
  using Microkernel = Microkernels<A, T>;

  // Whether carries may take an exponent offset (see exponent_offset.h).
  static constexpr bool kMayRenormalise =
      std::is_same_v<Factor, V> && std::is_same_v<T, float> && Microkernel::kLinesPerSlot == 1;

  bool is_total() const { return p_.readout == Readout::kTotal; }

  Region block(int64_t k) const {
    return {region_.panel, region_.steps.piece(k, plan_.steps), region_.segments};
  }

  // Loads block k. `next_block` is 1 if the blocks are visited first to last, and -1 if last to
  // first.
  template <class B = A>
  Block<B, T> read(int64_t k, int next_block, bool with_grad, bool with_result) const {
    const Region part = block(k);
    if (blocks_ == 1) next_block = 0;
    const auto read_if = [&](bool is_wanted, Operand operand) {
      return is_wanted && p_.data[operand] ? stage_.read(operand, part, next_block) : Matrix<T>{};
    };
    return {read_if(true, kInput),
            read_if(B::kDirected, kDirection),
            read_if(with_grad, kOutput),
            read_if(with_grad, kGradDirection),
            with_result ? stage_.open(part, next_block) : Matrix<T>{},
            part.panel.planes,
            part.panel.lines,
            part.segments.count,
            stage_.bounds(part)};
  }

  // Loads block k with a matrix for its results, which `commit` then writes out.
  Block<A, T> open(int64_t k, [[maybe_unused]] const Factor* carry_in) const {
    Block<A, T> operands = read(k, p_.backward ? -1 : 1, p_.backward && !is_total(), true);
    if constexpr (kMayRenormalise) {
      // This hint only affects speed: a tiny carry predicts subnormal floats (see store_result).
      operands.is_tiny =
          std::abs(carry_in[0][0] * (is_total() ? workspace_.adjoints[0][0] : 1)) < 0x1p-64;
    }
    return operands;
  }

  void commit(int64_t k, const Block<A, T>& operands, [[maybe_unused]] int64_t offset) {
    if constexpr (kMayRenormalise) {
      if (offset > 0 && !are_all_zero(operands.result.data, operands.bounds[1])) {
        status_ = RangeStatus::kInvalid;
      }
    }
    if (stage_.is_in_place(operands.result)) return;
    // Narrowing a valid result to float16 may raise a range flag, which must not fail the scan.
    const bool may_raise = p_.dtype[p_.result()] == DType::kFloat16;
    if (may_raise) check_range();
    stage_.commit(block(k));
    if (may_raise) take_range_flags();
  }

  template <class Number>
  void reset(Number* slots, Number value) const {
    std::fill_n(slots, slots_, value);
  }

  void begin(const Region& region) {
    region_ = region;
    blocks_ = region.steps.count <= plan_.steps ? 1 : ceil_div(region.steps.count, plan_.steps);
    slots_ = plan_.slots(region.panel, region.segments.count);
    status_ = RangeStatus::kValid;
  }

  bool is_valid() {
    if (status_ == RangeStatus::kUnderflowed) resolve_underflow(1);
    return status_ == RangeStatus::kValid;
  }

  // The totals of a single block need no slots, which would cost more than short lines do. Nor do
  // they need a check for infinity and NaN, since within its range the hardware gets those right.
  bool total_block() {
    Block<A, T> operands = read(0, 0, false, false);
    operands.result = stage_.open_totals(region_);
    operands.is_tiny = region_.steps.count > 8;
    Microkernel::template whole_lines<Readout::kTotal>(operands);
    check_range();
    if (operands.result.data == stage_.totals(kOutput)) {
      stage_.write_totals(region_);
      take_range_flags();  // Narrowing a valid total may have raised one.
    }
    return is_valid();
  }

  void restart() {
    reset(workspace_.prefixes, A::one());
    prefix_offset_ = adjoint_offset_ = 0;
  }

  // Only a region with a single slot is renormalised, since the slots have no offsets of their own.
  void renormalise_carry(auto* slots, [[maybe_unused]] int64_t& offset) const {
    if constexpr (kMayRenormalise) {
      if (slots_ == 1) renormalise(slots[0], offset);
    }
  }

  // Multiplies the prefixes by the first `blocks` blocks, and saves checkpoints for a backward
  // pass. If `with_shifts`, (prefixes, shifts) become the Affine of those blocks.
  void upsweep(int64_t blocks, bool with_shifts) {
    auto [prefixes, step_prefixes, checkpoints, adjoints, shifts, checkpoint_offsets, bytes] =
        workspace_;
    if (p_.backward) reset(shifts, A::zero());
    for (int64_t k = 0; k < blocks; ++k) {
      const Block<A, T> operands = read(k, 1, with_shifts, false);
      if (with_shifts) {
        // From a zero adjoint, the backward pass yields this block's shift, which joins the total.
        reset(adjoints, A::zero());
        run_backward<false>(operands, prefixes);
        apply(workspace_, prefix_offset_, shifts);
      }
      Microkernel::template forward<Readout::kTotal>(operands, prefixes);
      if (blocks_ > 1) renormalise_carry(prefixes, prefix_offset_);
      if (p_.backward) {
        std::copy_n(prefixes, slots_, checkpoints + k * slots_);
        checkpoint_offsets[k] = prefix_offset_;
      }
    }
    check_carries(prefixes);
  }

  // Sets the adjoints at the end of the lines.
  void seed_adjoints() {
    if (!is_total()) return reset(workspace_.adjoints, A::zero());
    const T* const grad = stage_.read_totals(kOutput, region_, 1);
    const T* const tangent = A::kDirected ? stage_.read_totals(kGradDirection, region_, 0) : grad;
    for (int64_t s = 0; s < slots_; ++s) {
      const auto of_slot = [s](const T* totals) GRADOPS_INLINE_LAMBDA {
        return Mask(kLanes).load(totals + s * Microkernel::kLinesPerSlot,
                                 Microkernel::kLinesPerSlot > 1);
      };
      workspace_.adjoints[s] = A::upstream(of_slot(grad), of_slot(tangent));
    }
  }

  // Replaces each partition's partials by the carries that enter it.
  static void scan_spine(std::span<BlockScan> workers) {
    const DefaultEnvironment environment;
    BlockScan& last = workers.back();
    const bool is_backward = last.p_.backward, is_done = last.is_total() && !is_backward;
    if (is_backward) last.seed_adjoints();
    for (size_t k = workers.size() - 1; k > 0 && is_backward; --k) {
      workers[k - 1].take_adjoints_from(workers[k]);
    }
    for (int64_t s = 0; s < last.slots_; ++s) {
      Factor prefix = A::one();
      int64_t offset = 0;
      for (BlockScan& worker : workers) {
        prefix = prefix * std::exchange(worker.workspace_.prefixes[s], prefix);
        offset += std::exchange(worker.prefix_offset_, int64_t{offset});
        worker.renormalise_carry(&prefix, offset);
      }
      if (is_done) last.workspace_.prefixes[s] = prefix;
    }
    last.check_range();
    if (is_done) last.write_totals();
  }

  // Sets this partition's adjoints to those that leave the start of the next one.
  void take_adjoints_from(const BlockScan& next) {
    apply(next.workspace_, is_total() ? 0 : next.prefix_offset_, workspace_.adjoints);
    if (!is_total()) return;
    adjoint_offset_ = next.prefix_offset_ + next.adjoint_offset_;
    renormalise_carry(workspace_.adjoints, adjoint_offset_);
  }

  // Sets results = prefixes * adjoints + shifts. With an exponent offset the product is too large,
  // so the result is valid only if it still equals the shift.
  void apply(const ScanWorkspace<A>& partials, [[maybe_unused]] int64_t offset, Adjoint* results) {
    for (int64_t s = 0; s < slots_; ++s) {
      const Affine<A> run{partials.prefixes[s], partials.shifts[s]};
      results[s] = run(partials.adjoints[s]);
      if constexpr (kMayRenormalise) {
        if (offset > 0 && results[s][0] != run.shift[0]) status_ = RangeStatus::kInvalid;
      }
    }
  }

  // A total with an exponent offset is below 2^-299, so like its true value it rounds to a float 0.
  void write_totals() {
    for (int64_t s = 0; s < slots_; ++s) {
      store_result(stage_.totals(kOutput) + s * Microkernel::kLinesPerSlot, Mask(kLanes),
                   A::to_float(workspace_.prefixes[s]), false);
    }
    stage_.write_totals(region_);
    take_range_flags();  // Narrowing a valid total may have raised one.
  }

  // Writes the blocks' results, given the prefixes at the partition's start and the adjoints at its
  // end.
  void downsweep() {
    if (status_ == RangeStatus::kInvalid) return;
    if (p_.backward) {
      for (int64_t k = blocks_ - 1; k >= 0; --k) downsweep_backward(k);
      check_carries(workspace_.adjoints);
    } else if (!is_total()) {
      for (int64_t k = 0; k < blocks_; ++k) downsweep_forward(k);
      check_carries(workspace_.prefixes);
    }
  }

  void downsweep_forward(int64_t k) {
    const Block<A, T> operands = open(k, workspace_.prefixes);
    if (p_.readout == Readout::kInclusive) {
      Microkernel::template forward<Readout::kInclusive>(operands, workspace_.prefixes);
    } else {
      Microkernel::template forward<Readout::kExclusive>(operands, workspace_.prefixes);
    }
    commit(k, operands, prefix_offset_);
    if (k + 1 < blocks_) renormalise_carry(workspace_.prefixes, prefix_offset_);
  }

  void downsweep_backward(int64_t k) {
    Factor* carry_in = workspace_.prefixes;
    int64_t offset = prefix_offset_;
    if (k > 0) {
      carry_in = workspace_.checkpoints + (k - 1) * slots_;
      // A checkpoint counts from the partition's start, so it lacks the prefix that enters there.
      for (int64_t s = 0; s < slots_; ++s) carry_in[s] = workspace_.prefixes[s] * carry_in[s];
      offset += workspace_.checkpoint_offsets[k - 1];
      renormalise_carry(carry_in, offset);
    }

    const Block<A, T> operands = open(k, carry_in);
    run_backward<true>(operands, carry_in);
    commit(k, operands, offset + adjoint_offset_);
    if (k > 0 && is_total()) renormalise_carry(workspace_.adjoints, adjoint_offset_);
  }

  template <bool Emit>
  void run_backward(const Block<A, T>& operands, const Factor* prefixes) const {
    // A total has no shifts to compute, so its backward pass always emits.
    const auto microkernel = p_.readout == Readout::kInclusive
                                 ? Microkernel::template backward<Readout::kInclusive, Emit>
                             : p_.readout == Readout::kExclusive
                                 ? Microkernel::template backward<Readout::kExclusive, Emit>
                                 : Microkernel::template backward<Readout::kTotal, true>;
    microkernel(operands, prefixes, workspace_.adjoints, workspace_.step_prefixes);
  }

  void check_range() {
    const RangeStatus status = take_range_flags();
    // With extended-range numbers, a flag only means that a result really is out of range.
    if (!A::kNativeRange || status <= status_) return;
    // An underflow can be harmless only to a result that is narrower than double.
    status_ = std::is_same_v<T, double> ? RangeStatus::kInvalid : status;
  }

  // An infinity or NaN anywhere in a line survives to the end of its recurrence, so it is enough to
  // check the final carries.
  template <class Number>
  void check_carries(const Number* slots) {
    if constexpr (A::kNativeRange) {
      V zero{};
      for (int64_t s = 0; s < slots_; ++s) zero += A::to_float(slots[s]) * 0;
      bool is_finite = true;
      for (int k = 0; k < kLanes; ++k) is_finite &= zero[k] == 0;
      if (!is_finite) status_ = RangeStatus::kInvalid;
    }
    check_range();
  }

  // Decides whether an underflow was harmless. Its error is at most 2^-1075, which cannot show in a
  // float, whose ulp is at least 2^-149, unless something magnifies it. An upstream gradient and a
  // tangent magnify it by at most 2^128 each, and there are fewer than 2^128 such errors. So it is
  // harmless if no product of a line's factors exceeds 2^512, a budget that the partitions split.
  void resolve_underflow([[maybe_unused]] int64_t partitions) {
    if constexpr (A::kNativeRange && std::is_same_v<T, float>) {
      using Bound = Algebra<GrowthBound, false>;
      V* const growth = reinterpret_cast<V*>(workspace_.prefixes);
      reset(growth, Bound::one());
      for (int64_t k = 0; k < blocks_; ++k) {
        Microkernels<Bound, T>::template forward<Readout::kTotal>(read<Bound>(k, 1, false, false),
                                                                  growth);
      }
      V largest{};
      for (int64_t s = 0; s < slots_; ++s) largest = largest < growth[s] ? growth[s] : largest;
      bool is_harmless = take_range_flags() == RangeStatus::kValid;
      const double limit = std::ldexp(1.0, 512 / partitions);
      for (int k = 0; k < kLanes; ++k) is_harmless &= largest[k] <= limit;
      status_ = is_harmless ? RangeStatus::kValid : RangeStatus::kInvalid;
    }
  }

  const Params& p_;
  const Plan& plan_;
  const Stage<T>& stage_;
  ScanWorkspace<A> workspace_;
  Region region_{};
  int64_t blocks_ = 0, slots_ = 0;
  int64_t prefix_offset_ = 0, adjoint_offset_ = 0;
  RangeStatus status_ = RangeStatus::kValid;
};

}  // namespace gradops::prodgrad

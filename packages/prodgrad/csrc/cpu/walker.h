// Takes a bundle of lines through its blocks, on one worker or on several.
//
// The backward pass meets the blocks last to first, so it first walks forward to note the prefix
// between them, and then recomputes the prefixes within each. Workers that share a bundle each
// survey a part, learn from each other what enters it, and then finish it.
#pragma once

#include <gradops/cpu/runtime.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "debt.h"
#include "ledger.h"
#include "range_flags.h"
#include "stage.h"

namespace gradops::prodgrad {

// The product of these factors bounds that of any choice among the true ones.
struct Growth : Fast<V> {
  static GRADOPS_INLINE V factor(V x) {
    const V magnitude = x < 0 ? -x : x;
    return magnitude > 1 ? magnitude : V{} + 1;
  }
};

// Sweeps is Along or Across. With fast numbers a walk can fail, and must then be repeated with
// careful ones.
template <template <class, class> class Sweeps, class A, class T>
class Walker {
 public:
  Walker(const Params& p, const Plan& plan, const Stage<T>& stage, Ledger<A> ledger)
      : p_(p), plan_(plan), stage_(stage), ledger_(ledger) {}

  // Needs the default floating-point environment.
  bool walk_alone(const Bundle& bundle) {
    begin(bundle);
    if (p_.backward) {
      if (blocks_ > 1) survey(blocks_ - 1, false), restart();
      seed();
    } else if (is_total()) {
      survey(blocks_, false);
      write_totals();
    }
    finish();
    if (health_ == Health::kUnderflowed) excuse_underflow(1);
    return health_ == Health::kSound;
  }

  static bool walk_together(std::span<Walker> crew, const Bundle& bundle) {
    const auto each = [&](auto&& work) {
      cpu::run_workers(crew.size(), [&](int64_t k) {
        const DefaultEnvironment environment;
        work(crew[k], k);
      });
      return std::ranges::max_element(crew, {}, &Walker::health_)->health_;
    };
    const int64_t part = round_up(ceil_div(bundle.steps.count, crew.size()), crew[0].plan_.steps);
    Health health = each([&](Walker& walker, int64_t k) {
      walker.begin({bundle.panel, bundle.steps.piece(k, part), bundle.segments});
      walker.survey(walker.blocks_, walker.p_.backward && !walker.is_total());
    });
    if (health == Health::kBroken) return false;
    link(crew);
    health = each([](Walker& walker, int64_t) { walker.finish(); });
    if (health == Health::kUnderflowed) {
      health = each([&](Walker& walker, int64_t) { walker.excuse_underflow(crew.size()); });
    }
    return health == Health::kSound;
  }

 private:
  using Factor = typename A::Factor;
  using Adjoint = typename A::Adjoint;
  using Sweep = Sweeps<A, T>;

  static constexpr bool kMayBorrow =
      std::is_same_v<Factor, V> && std::is_same_v<T, float> && Sweep::kLinesPerSlot == 1;

  bool is_total() const { return p_.readout == Readout::kTotal; }

  Bundle block(int64_t k) const {
    return {bundle_.panel, bundle_.steps.piece(k, plan_.steps), bundle_.segments};
  }

  // `onward` is 1 on the way up, and -1 on the way down.
  template <class B = A>
  Block<B, T> read(int64_t k, int onward, bool with_grad, bool with_result) const {
    const Bundle part = block(k);
    if (blocks_ == 1) onward = 0;
    const auto read_if = [&](bool is_wanted, Operand operand) {
      return is_wanted && p_.data[operand] ? stage_.read(operand, part, onward) : Matrix<T>{};
    };
    return {read_if(true, kInput),
            read_if(B::kDirected, kDirection),
            read_if(with_grad, kOutput),
            read_if(with_grad, kGradDirection),
            with_result ? stage_.open(part, onward) : Matrix<T>{},
            part.panel.planes,
            part.panel.lines,
            part.segments.count,
            stage_.bounds(part)};
  }

  // A block whose results are to be emitted, and then committed.
  Block<A, T> open(int64_t k, [[maybe_unused]] const Factor* entering) const {
    Block<A, T> cells = read(k, p_.backward ? -1 : 1, p_.backward && !is_total(), true);
    if constexpr (kMayBorrow) {
      cells.is_faint =
          std::abs(entering[0][0] * (is_total() ? ledger_.adjoints[0][0] : 1)) < 0x1p-64;
    }
    return cells;
  }

  void commit(int64_t k, const Block<A, T>& cells, [[maybe_unused]] int64_t debt) {
    if constexpr (kMayBorrow) {
      if (debt > 0 && !are_all_zero(cells.result.data, cells.bounds[1])) health_ = Health::kBroken;
    }
    if (stage_.is_in_place(cells.result)) return;
    // A result that its dtype cannot hold is no fault, but narrowing it may raise a flag.
    const bool may_raise = p_.dtype[p_.result()] == DType::kFloat16;
    if (may_raise) check_range();
    stage_.commit(block(k));
    if (may_raise) take_range_flags();
  }

  template <class Number>
  void reset(Number* slots, Number value) const {
    std::fill_n(slots, slots_, value);
  }

  void begin(const Bundle& bundle) {
    bundle_ = bundle;
    blocks_ = bundle.steps.count <= plan_.steps ? 1 : ceil_div(bundle.steps.count, plan_.steps);
    slots_ = plan_.slots(bundle.panel, bundle.segments.count);
    health_ = Health::kSound;
    restart();
  }

  void restart() {
    reset(ledger_.prefixes, A::one());
    prefix_debt_ = adjoint_debt_ = 0;
  }

  // See debt.h. Only a line that is alone in its bundle runs any up.
  void settle_first(auto* slots, [[maybe_unused]] int64_t& debt) const {
    if constexpr (kMayBorrow) {
      if (slots_ == 1) settle(slots[0], debt);
    }
  }

  // Multiplies the prefixes by the first blocks. If `with_shifts`, (prefixes, shifts) become the
  // blocks' Affine.
  void survey(int64_t blocks, bool with_shifts) {
    auto [prefixes, trail, checkpoints, adjoints, shifts, debts, bytes] = ledger_;
    if (p_.backward) reset(shifts, A::nothing());
    for (int64_t k = 0; k < blocks; ++k) {
      const Block<A, T> cells = read(k, 1, with_shifts, false);
      if (with_shifts) {
        reset(adjoints, A::nothing());
        sweep_backward<false>(cells, prefixes);
        apply(ledger_, prefix_debt_, shifts);
      }
      Sweep::template forward<Readout::kTotal>(cells, prefixes);
      if (blocks_ > 1) settle_first(prefixes, prefix_debt_);
      if (p_.backward)
        std::copy_n(prefixes, slots_, checkpoints + k * slots_), debts[k] = prefix_debt_;
    }
    check(prefixes);
  }

  // Sets the adjoints at the end of the lines.
  void seed() {
    if (!is_total()) return reset(ledger_.adjoints, A::nothing());
    const T* const grad = stage_.read_totals(kOutput, bundle_, 1);
    const T* const slope = A::kDirected ? stage_.read_totals(kGradDirection, bundle_, 0) : grad;
    for (int64_t s = 0; s < slots_; ++s) {
      const auto of_slot = [s](const T* totals) GRADOPS_INLINE_LAMBDA {
        return Mask(kLanes).load(totals + s * Sweep::kLinesPerSlot, Sweep::kLinesPerSlot > 1);
      };
      ledger_.adjoints[s] = A::weight(of_slot(grad), of_slot(slope));
    }
  }

  // Replaces each walker's survey by what enters its part.
  static void link(std::span<Walker> crew) {
    const DefaultEnvironment environment;
    Walker& last = crew.back();
    const bool is_backward = last.p_.backward, is_done = last.is_total() && !is_backward;
    if (is_backward) last.seed();
    for (size_t k = crew.size() - 1; k > 0 && is_backward; --k) crew[k - 1].precede(crew[k]);
    for (int64_t s = 0; s < last.slots_; ++s) {
      Factor prefix = A::one();
      int64_t debt = 0;
      for (Walker& walker : crew) {
        prefix = prefix * std::exchange(walker.ledger_.prefixes[s], prefix);
        debt += std::exchange(walker.prefix_debt_, int64_t{debt});
        walker.settle_first(&prefix, debt);
      }
      if (is_done) last.ledger_.prefixes[s] = prefix;
    }
    last.check_range();
    if (is_done) last.write_totals();
  }

  // Takes as its adjoints what leaves the next part.
  void precede(const Walker& next) {
    apply(next.ledger_, is_total() ? 0 : next.prefix_debt_, ledger_.adjoints);
    if (!is_total()) return;
    adjoint_debt_ = next.prefix_debt_ + next.adjoint_debt_;
    settle_first(ledger_.adjoints, adjoint_debt_);
  }

  // Applies the Affine of a survey to its adjoints. A term with a debt is right only if it is lost.
  void apply(const Ledger<A>& surveyed, [[maybe_unused]] int64_t debt, Adjoint* results) {
    for (int64_t s = 0; s < slots_; ++s) {
      const Affine<A> run{surveyed.prefixes[s], surveyed.shifts[s]};
      results[s] = run(surveyed.adjoints[s]);
      if constexpr (kMayBorrow) {
        if (debt > 0 && results[s][0] != run.shift[0]) health_ = Health::kBroken;
      }
    }
  }

  void write_totals() {
    for (int64_t s = 0; s < slots_; ++s) {
      store_result(stage_.totals(kOutput) + s * Sweep::kLinesPerSlot, Mask(kLanes),
                   A::read(ledger_.prefixes[s]), false);
    }
    stage_.write_totals(bundle_);
    take_range_flags();
  }

  // Emits the blocks' results, given the prefixes at their start and the adjoints at their end.
  void finish() {
    if (health_ == Health::kBroken) return;
    if (p_.backward) {
      for (int64_t k = blocks_ - 1; k >= 0; --k) finish_backward(k);
      check(ledger_.adjoints);
    } else if (!is_total()) {
      for (int64_t k = 0; k < blocks_; ++k) finish_forward(k);
      check(ledger_.prefixes);
    }
  }

  void finish_forward(int64_t k) {
    const Block<A, T> cells = open(k, ledger_.prefixes);
    p_.readout == Readout::kInclusive
        ? Sweep::template forward<Readout::kInclusive>(cells, ledger_.prefixes)
        : Sweep::template forward<Readout::kExclusive>(cells, ledger_.prefixes);
    commit(k, cells, prefix_debt_);
    if (k + 1 < blocks_) settle_first(ledger_.prefixes, prefix_debt_);
  }

  void finish_backward(int64_t k) {
    Factor* entering = ledger_.prefixes;
    int64_t debt = prefix_debt_;
    if (k > 0) {
      entering = ledger_.checkpoints + (k - 1) * slots_;
      for (int64_t s = 0; s < slots_; ++s) entering[s] = ledger_.prefixes[s] * entering[s];
      settle_first(entering, debt += ledger_.debts[k - 1]);
    }

    const Block<A, T> cells = open(k, entering);
    sweep_backward<true>(cells, entering);
    commit(k, cells, debt + adjoint_debt_);
    if (k > 0 && is_total()) settle_first(ledger_.adjoints, adjoint_debt_);
  }

  template <bool Emit>
  void sweep_backward(const Block<A, T>& cells, const Factor* prefixes) const {
    const auto sweep =
        p_.readout == Readout::kInclusive   ? Sweep::template backward<Readout::kInclusive, Emit>
        : p_.readout == Readout::kExclusive ? Sweep::template backward<Readout::kExclusive, Emit>
                                            : Sweep::template backward<Readout::kTotal, true>;
    sweep(cells, prefixes, ledger_.adjoints, ledger_.trail);
  }

  void check_range() {
    const Health health = take_range_flags();
    // Careful numbers raise flags only for results, and with good reason.
    if (!A::kFast || health <= health_) return;
    // There is no excuse for an underflow if the result is itself a double.
    health_ = std::is_same_v<T, double> ? Health::kBroken : health;
  }

  // An infinity or NaN anywhere in a line is still there at the end of its recurrence.
  template <class Number>
  void check(const Number* slots) {
    if constexpr (A::kFast) {
      V zero{};
      for (int64_t s = 0; s < slots_; ++s) zero += A::read(slots[s]) * 0;
      bool is_finite = true;
      for (int k = 0; k < kLanes; ++k) is_finite &= zero[k] == 0;
      if (!is_finite) health_ = Health::kBroken;
    }
    check_range();
  }

  // An underflow errs by 2^-1075. That cannot show in a float, whose ulp is at least 2^-149, unless
  // something magnifies it. A gradient and a direction give 2^128 each at most, and there are fewer
  // than 2^128 such errors, so it is harmless if a line's factors cannot give 2^512.
  void excuse_underflow([[maybe_unused]] int64_t parts) {
    if constexpr (A::kFast && std::is_same_v<T, float>) {
      using Bound = Algebra<Growth, false>;
      V* const growth = reinterpret_cast<V*>(ledger_.prefixes);
      reset(growth, Bound::one());
      for (int64_t k = 0; k < blocks_; ++k) {
        Sweeps<Bound, T>::template forward<Readout::kTotal>(read<Bound>(k, 1, false, false),
                                                            growth);
      }
      V largest{};
      for (int64_t s = 0; s < slots_; ++s) largest = largest < growth[s] ? growth[s] : largest;
      bool is_harmless = take_range_flags() == Health::kSound;
      const double limit = std::ldexp(1.0, 512 / parts);
      for (int k = 0; k < kLanes; ++k) is_harmless &= largest[k] <= limit;
      health_ = is_harmless ? Health::kSound : Health::kBroken;
    }
  }

  const Params& p_;
  const Plan& plan_;
  const Stage<T>& stage_;
  Ledger<A> ledger_;
  Bundle bundle_{};
  int64_t blocks_ = 0, slots_ = 0;
  int64_t prefix_debt_ = 0, adjoint_debt_ = 0;
  Health health_ = Health::kSound;
};

}  // namespace gradops::prodgrad

// Where a walker keeps its numbers, within its worker's scratch.
#pragma once

#include "plan.h"

namespace gradops::prodgrad {

template <class A>
struct Ledger {
  typename A::Factor* prefixes;     // One for each slot.
  typename A::Factor* trail;        // The prefixes within a block.
  typename A::Factor* checkpoints;  // The slots' prefixes after each block.
  typename A::Adjoint *adjoints, *shifts;
  int64_t* debts;  // Of the checkpoints.
  int64_t bytes = 0;

  // For bundles of up to `steps`. With null memory, it only counts the bytes.
  Ledger(const Params& p, const Plan& plan, int64_t steps, char* memory = nullptr) {
    const auto take = [&]<class T>(T*& array, int64_t count) {
      array = memory ? reinterpret_cast<T*>(memory + bytes) : nullptr;
      bytes += count * sizeof(T);
    };
    const int64_t slots = plan.slots(plan.largest_panel(), plan.segments), back = p.backward;
    take(prefixes, slots);
    take(adjoints, back * slots);
    take(shifts, back * slots);
    take(trail,
         back * (plan.along ? ceil_div(plan.steps, kLanes) : plan.steps * lesser(slots, kChains)));
    take(checkpoints, back * plan.slots(plan.largest_panel(), 1) * ceil_div(steps, plan.steps));
    take(debts, back * ceil_div(steps, plan.steps));
  }
};

}  // namespace gradops::prodgrad

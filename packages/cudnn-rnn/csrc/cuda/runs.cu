// A thread keeps one unit's state in registers, and fetches each step's values a step early.
#include "product.cuh"
#include "unit.cuh"

namespace gradops::rnn {
namespace {

// A step as one sequence takes it. All of a block's threads agree on it.
struct Turn {
  int64_t row = 0;
  bool has_row = false, is_live = false, is_reset = false;
};

template <class Params>
class Sequence {
 public:
  // `forwards` is whether the first direction's time goes up.
  __device__ __forceinline__ Sequence(const Run<Params>& run, bool forwards)
      : direction(blockIdx.x % unsigned(run.p.directions)),
        unit(threadIdx.x),
        hidden(run.p.hidden),
        run_(run),
        index_(blockIdx.x / unsigned(run.p.directions)) {
    const int64_t length = length_of(run.p, index_), time = run.time[direction];
    const bool rises = forwards != direction;
    live_from_ = rises ? 0 : lesser(greater(time + 1 - length, 0), run.steps);
    live_to_ = rises ? lesser(greater(length - time, 0), run.steps) : run.steps;
  }

  __device__ __forceinline__ bool has_unit() const { return unit < hidden; }

  __device__ __forceinline__ Turn turn(int step) const {
    if (step == run_.steps || index_ >= run_.count[direction][step]) return {};
    const int64_t row = run_.first_row[direction][step] + index_;
    const bool is_live = live_from_ <= step && step < live_to_;
    return {row, true, is_live, is_live && run_.p.resets && run_.p.resets[row]};
  }

  // The unit's element of a (D, B, hidden) array,
  template <class T>
  __device__ __forceinline__ T& state(void* array) const {
    return static_cast<T*>(array)[(direction * run_.p.batch + index_) * hidden + unit];
  }

  // of a (D, N, Slots, hidden) one,
  template <class T, int Slots = 1>
  __device__ __forceinline__ T& kept(void* array, const Turn& turn, int slot = 0) const {
    const int64_t first = (direction * run_.p.rows + turn.row) * (Slots * hidden);
    return (static_cast<T*>(array) + first)[slot * hidden + unit];
  }

  // and of an (N, D, hidden) one.
  template <class T>
  __device__ __forceinline__ T& shown(T* array, const Turn& turn) const {
    return array[(turn.row * run_.p.directions + direction) * hidden + unit];
  }

  const int direction, unit, hidden;

 private:
  const Run<Params>& run_;
  int index_, live_from_, live_to_;
};

template <Cell C, class T>
__global__ void __launch_bounds__(kMostResidentUnits, 1)
    advance_sequences(const __grid_constant__ Run<ForwardStep> run,
                      const __grid_constant__ Slicing slicing) {
  using Acc = Accumulator<T>;
  constexpr int kGates = gates_of(C), kSlots = slots_of(C);
  const ForwardStep& p = run.p;
  const Sequence own(run, true);
  BlockProduct<T> product(slicing, run.weights, own.direction);

  T h{}, coming[kGates] = {};
  Acc memory = 0, biases[kSlots] = {};  // A gate's two add up, unless a slot keeps them apart.
  if (own.has_unit()) {
    h = own.template state<T>(p.h);
    if (has_memory(C)) memory = own.template state<Acc>(p.memory);
#pragma unroll
    for (int g = 0; g < kGates && p.biases; ++g) {
      const int first = (own.direction * 2 * kGates + g) * own.hidden + own.unit;
      const T* const bias = static_cast<const T*>(p.biases) + first;
      biases[g] += widen(bias[0]), biases[recurrent_slot(C, g)] += widen(bias[kGates * own.hidden]);
    }
  }

  const auto fetch = [&](int step) {
    const Turn turn = own.turn(step);
#pragma unroll
    for (int g = 0; g < kGates && turn.is_live && own.has_unit(); ++g) {
      coming[g] = own.template kept<T, kSlots>(p.reserve.slots, turn, g);
    }
    return turn;
  };
  Turn next = fetch(0);
  for (int step = 0; step < run.steps; ++step) {
    const Turn turn = next;
    Acc slots[kSlots] = {}, shares[kGates] = {};
#pragma unroll
    for (int g = 0; g < kGates; ++g) slots[g] = widen(coming[g]) + biases[g];
    if (C == Cell::kGru) shares[kGates - 1] = biases[kSlots - 1];
    next = fetch(step + 1);

    if (turn.is_reset) h = T{}, memory = 0;
    const bool recurs = turn.is_live && !turn.is_reset;
    if (recurs && own.has_unit()) product.set(own.unit, widen(h));
    if (recurs) product.multiply();
    if (!turn.has_row || !own.has_unit()) continue;
    if (recurs) product.get(own.unit, own.hidden, shares);

    if (p.reserve.entering) own.template kept<T>(p.reserve.entering, turn) = recurs ? h : T{};
    if (turn.is_live) {
      if (p.reserve.memory) own.template kept<Acc>(p.reserve.memory, turn) = memory;
      h = narrow<T>(advance<C, ScalarMath>(slots, shares, memory));
#pragma unroll
      for (int k = 0; k < kSlots && p.reserve.entering; ++k) {
        own.template kept<T, kSlots>(p.reserve.slots, turn, k) = narrow<T>(slots[k]);
      }
    }
    own.shown(static_cast<T*>(p.output), turn) = turn.is_live ? h : T{};
  }

  if (!own.has_unit()) return;
  own.template state<T>(p.h) = h;
  if (has_memory(C)) own.template state<Acc>(p.memory) = memory;
}

template <Cell C, class T>
__global__ void __launch_bounds__(kMostResidentUnits, 1)
    retreat_sequences(const __grid_constant__ Run<BackwardStep> run,
                      const __grid_constant__ Slicing slicing) {
  using Acc = Accumulator<T>;
  constexpr int kGates = gates_of(C), kSlots = slots_of(C);
  const BackwardStep& p = run.p;
  const Sequence own(run, false);
  BlockProduct<T> product(slicing, run.weights, own.direction);

  Acc waiting[1] = {}, grad_memory = 0;
  if (own.has_unit()) {
    waiting[0] = own.template state<Acc>(p.waiting);
    if (has_memory(C)) grad_memory = own.template state<Acc>(p.grad_memory);
  }

  struct Fetched {
    Turn turn;
    T slots[kSlots], grad_output;
    Acc memory;
  };
  const auto fetch = [&](int step) {
    Fetched fetched{own.turn(step), {}, {}, 0};
    if (!fetched.turn.is_live || !own.has_unit()) return fetched;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      fetched.slots[k] = own.template kept<T, kSlots>(p.reserve.slots, fetched.turn, k);
    }
    fetched.grad_output = own.shown(static_cast<const T*>(p.grad_output), fetched.turn);
    if (has_memory(C)) fetched.memory = own.template kept<Acc>(p.reserve.memory, fetched.turn);
    return fetched;
  };
  Fetched next = fetch(0);
  for (int step = 0; step < run.steps; ++step) {
    const Fetched now = next;
    const Turn& turn = now.turn;
    next = fetch(step + 1);

    // The zeros of padding keep it out of the weights' gradients.
    Acc slots[kSlots];
#pragma unroll
    for (int k = 0; k < kSlots; ++k) slots[k] = widen(now.slots[k]);
    if (turn.is_live && own.has_unit()) {
      retreat<C, ScalarMath>(slots, now.memory, waiting[0] + widen(now.grad_output), grad_memory);
      waiting[0] = 0;
    }
    if (turn.is_reset) grad_memory = 0;
#pragma unroll
    for (int k = 0; k < kSlots && turn.has_row && own.has_unit(); ++k) {
      own.template kept<T, kSlots>(p.reserve.slots, turn, k) = narrow<T>(slots[k]);
    }

    if (!turn.is_live || turn.is_reset) continue;
#pragma unroll
    for (int g = 0; g < kGates && own.has_unit(); ++g) {
      product.set(g * own.hidden + own.unit, slots[recurrent_slot(C, g)]);
    }
    product.multiply();
    if (own.has_unit()) product.get(own.unit, 0, waiting);
  }

  if (!own.has_unit()) return;
  own.template state<Acc>(p.waiting) = waiting[0];
  if (has_memory(C)) own.template state<Acc>(p.grad_memory) = grad_memory;
}

template <class T>
__global__ void copy_padded(const PadParams p) {
  cuda::grid_stride(p.padded.numel(), [&](int64_t index) {
    const int64_t column = cuda::peel(index, p.padded.size[2]);
    const int64_t row = cuda::peel(index, p.padded.size[1]);
    const bool is_real = row < p.weights.size[1] && column < p.weights.size[2];
    *p.padded.at<T>(index, row, column) = is_real ? *p.weights.at<T>(index, row, column) : T{};
  });
}

// `choose`(CellKind<C>{}, T{}) gives the kernel.
template <class Params, class F>
void launch_sequences(const Run<Params>& run, const Slicing& slicing, Stream stream, F&& choose) {
  const Params& p = run.p;
  dispatch(p.dtype, [&]<class T>(T) {
    const int64_t bytes = slicing.shared_elements() * sizeof(Accumulator<T>);
    const cuda::Launch shape{p.batch * p.directions, slicing.threads(p.hidden), bytes, stream};
    dispatch_cell(p.cell, [&](auto cell) { cuda::launch(choose(cell, T{}), shape, run, slicing); });
  });
}

}  // namespace

void pad_weights(const PadParams& p, Stream stream) {
  dispatch(p.padded.dtype, [&]<class T>(T) {
    cuda::launch(copy_padded<T>, {ceil_div(p.padded.numel(), kThreads), kThreads, 0, stream}, p);
  });
}

void advance_run(const Run<ForwardStep>& run, Stream stream) {
  launch_sequences(run, {run.p.hidden, run.p.gates() * run.p.hidden}, stream,
                   []<Cell C, class T>(CellKind<C>, T) { return &advance_sequences<C, T>; });
}

void retreat_run(const Run<BackwardStep>& run, Stream stream) {
  launch_sequences(run, {gates_of(run.p.cell) * run.p.hidden, run.p.hidden}, stream,
                   []<Cell C, class T>(CellKind<C>, T) { return &retreat_sequences<C, T>; });
}

}  // namespace gradops::rnn

// The recurrence in the hardware's numbers. Each item records its peaks, from which `finish` tells
// whether the results stand. Chunks are first summarised, and each then composes those before it.
#include <gradops/cuda/split_k.cuh>
#include <utility>

#include "recurrence_access.cuh"
#include "recurrence_runs.cuh"

namespace gradops::prodgrad::recurrence {
namespace {

// One thread's part in walking an item.
template <class Layout>
class Walk {
 public:
  using F = typename Layout::F;

  __device__ __forceinline__ Walk(const Plan& plan, F gate, Group<F>& group, int64_t block)
      : plan_(plan), gate_(gate), group_(group), block_(block) {
    find_item();
  }

  template <bool kHasUpstream>
  __device__ __forceinline__ void summarise(int round) {
    start(round);
    Run<F> states, adjoints;
    auto runs = reader<kHasUpstream>(0);
    for (int64_t left = tiles_; left > 0; --left) {
      const Steps<F> run = runs.template next<kForwards>(left > 1);
      if (plan_.has(kInputs))
        group_.template scan<kForwards>(of_states(run.gates, run.inputs), states);
      if (!kHasUpstream) continue;
      Run<F> later;
      group_.template scan<kBackwards>(of_adjoints(run.gates, run.upstream), later);
      adjoints = then(later, adjoints);
    }
    if (!is_leader()) return;
    summaries(kForwards, round)[chunk_] = states;
    summaries(kBackwards, round)[chunk_] = adjoints;
  }

  __device__ __forceinline__ void forward() {
    start(0);
    auto runs = reader<false>(0);
    Carry<F> carry = entering<kForwards>(0, initial());
    for (int64_t left = tiles_; left > 0; --left) {
      const Steps<F> run = runs.template next<kForwards>(left > 1);
      const Run<F> own = of_states(run.gates, run.inputs);
      const Carry<F> before = group_.template scan<kForwards>(own, carry);
      F state = before.value;
      raise(peaks_.state, state);
      Values<F> states;
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        state = run.gates.values[k] * state + run.inputs.values[k];
        raise(peaks_.state, state);
        states.values[k] = state * kUnscale<F>;
      }
      check(peaks_.state, state, before.growth * own.growth);
      store<Layout>(plan_, line_, kOutput, run.window, states);
    }
  }

  __device__ __forceinline__ void backward(int round) {
    start(round);
    const bool needs_states = plan_.has(kGradGates);
    const F first_state = needs_states ? save_checkpoints(round) : 0;
    Carry<F> carry = entering<kBackwards>(round, 0);
    F sum = 0;
    auto runs = reader<true>(tiles_ - 1);
    const auto state_before = [&](int64_t tile) {
      const int64_t step = runs.step() - way_ * kRun;
      return needs_states && tile > 0 && step < line_.end ? checkpoint_at(step) : first_state;
    };
    F checkpoint = state_before(tiles_ - 1);
    for (int64_t tile = tiles_ - 1; tile >= 0; --tile) {
      const Steps<F> run = runs.template next<kBackwards>(tile > 0);
      const Values<F> adjoints = adjoints_of(run.gates, run.upstream, carry);
      if (plan_.has(kGradInputs)) {
        Values<F> grads;
#pragma unroll
        for (int k = 0; k < kRun; ++k) grads.values[k] = adjoints.values[k] * kUnscale<F>;
        store<Layout>(plan_, line_, kGradInputs, run.window, grads);
      }
      if (!needs_states) continue;
      const Values<F> terms = gate_terms(run.gates, run.inputs, adjoints, checkpoint);
      checkpoint = state_before(tile - 1);
      if (plan_.sums_steps) {
        sum += total(terms, run.window);
      } else {
        put_terms(terms, run.window, round);
      }
    }

    // The loop above needs every register, so the item and its line are found again, and not kept.
    find_item();
    if (plan_.sums_steps) {
      sum = group_.reduce(sum, [](F x, F y) { return x + y; });
      if (is_leader()) write(plan_, line_, kGradGates, segment_ * plan_.chunks + chunk_, sum);
    }
    if (plan_.has(kGradInitial) && is_leader() && chunk_ == 0) {
      Line line;
      if (!plan_.locate(index_, round, line)) return;
      check(peaks_.adjoint, carry.value, 1);
      raise(peaks_.adjoint, carry.value);
      write(plan_, line, kGradInitial, segment_, carry.value * kUnscale<F>);
    }
  }

  __device__ __forceinline__ void record_peaks(bool has_adjoints) {
    const auto higher = [](F x, F y) { return std::fmax(x, y); };
    const Peaks<F> peaks{group_.reduce(peaks_.state, higher),
                         has_adjoints ? group_.reduce(peaks_.adjoint, higher) : 0};
    if (is_leader()) static_cast<Peaks<F>*>(plan_.peaks)[first_chunk() + chunk_] = peaks;
  }

 private:
  __device__ __forceinline__ void find_item() {
    const int thread = threadIdx.x, apart = 1 << plan_.log_apart;
    way_ = thread >> plan_.log_apart & ((1 << plan_.log_ways) - 1);
    int64_t item = block_ * (blockDim.x >> plan_.log_ways) + (thread >> plan_.log_ways & -apart) +
                   (thread & (apart - 1));
    is_idle_ = item >= plan_.items();
    if (is_idle_) item = 0;
    const bool is_divided = plan_.segments * plan_.chunks > 1;
    index_ = is_divided ? cuda::peel(item, plan_.lines.size) : item;
    chunk_ = plan_.chunks > 1 ? cuda::peel(item, plan_.chunks) : 0;
    segment_ = is_divided ? item : 0;
  }

  __device__ __forceinline__ bool is_leader() const { return way_ == 0 && !is_idle_; }

  __device__ __forceinline__ int64_t first_chunk() const {
    return (segment_ * plan_.lines.size + index_) * plan_.chunks;
  }

  // Finds the item's steps. Its runs start at multiples of kRun, where vectors are aligned.
  __device__ __forceinline__ void start(int round) {
    exists_ = plan_.locate(index_, round, line_) && !is_idle_;
    const int64_t begin = plan_.bound(segment_);
    plan_.set_rows(line_, begin, greater(begin, plan_.bound(segment_ + 1)));
    first_ = line_.begin & -kRun;
    tiles_ = plan_.tiles_in(line_.end - first_);
    if (plan_.chunks > 1) {
      tiles_ = ceil_div(tiles_, plan_.chunks);
      first_ += chunk_ * tiles_ << plan_.log_tile();
      line_.end = lesser(line_.end, first_ + (tiles_ << plan_.log_tile()));
    }
    if (!exists_) line_.end = 0;
    if (plan_.offsets.offsets) tiles_ = group_.longest(tiles_);
  }

  template <bool kHasUpstream>
  __device__ __forceinline__ Reader<Layout, kHasUpstream> reader(int64_t tile) const {
    return {plan_, line_, gate_, first_ + tile * (1 << plan_.log_tile()) + way_ * kRun};
  }

  __device__ __forceinline__ F initial() const {
    const bool is_given = plan_.has(kInitial) && exists_;
    return is_given ? read<F>(plan_, line_, kInitial, segment_) * kHeadroom<F> : 0;
  }

  // The growth here bounds every product of the run's gates, wherever it ends.
  static __device__ __forceinline__ Run<F> of_gates(const Values<F>& gates) {
    Run<F> run;
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      run.map.scale *= gates.values[k];
      run.growth *= std::fmax(std::abs(gates.values[k]), F(1));
    }
    return run;
  }

  static __device__ __forceinline__ Run<F> of_states(const Values<F>& gates,
                                                     const Values<F>& inputs) {
    Run<F> run = of_gates(gates);
    run.map.shift = inputs.values[0];
#pragma unroll
    for (int k = 1; k < kRun; ++k)
      run.map.shift = gates.values[k] * run.map.shift + inputs.values[k];
    return run;
  }

  // The carry between steps t and t - 1 is a(t) r(t), so that a run needs only its own gates.
  static __device__ __forceinline__ Run<F> of_adjoints(const Values<F>& gates,
                                                       const Values<F>& upstream) {
    Run<F> run = of_gates(gates);
#pragma unroll
    for (int k = kRun - 1; k >= 0; --k)
      run.map.shift = gates.values[k] * (run.map.shift + upstream.values[k]);
    return run;
  }

  static __device__ __forceinline__ void raise(F& peak, F value) {
    peak = std::fmax(peak, std::abs(value));
  }

  // A NaN survives to the end of its run, so the last value tells of any.
  static __device__ __forceinline__ void check(F& peak, F last, F growth) {
    if (last != last || !(growth <= kMostGrowth)) peak = extended::infinity<F>();
  }

  __device__ __forceinline__ Run<F>* summaries(Direction direction, int round) const {
    const int set = direction == kForwards ? round : plan_.rounds + round;
    return static_cast<Run<F>*>(plan_.summaries) + set * plan_.items() + first_chunk();
  }

  // The carry that enters this chunk, if `value` enters the segment.
  template <Direction direction>
  __device__ __forceinline__ Carry<F> entering(int round, F value) {
    Carry<F> carry{value, 1};
    if (plan_.chunks == 1) return carry;
    const int count = direction == kForwards ? chunk_ : plan_.chunks - 1 - chunk_;
    const int share = (count >> plan_.log_ways) + 1, end = lesser(count, (way_ + 1) * share);
    const Run<F>* const first =
        summaries(direction, round) + (direction == kForwards ? 0 : plan_.chunks - 1);
    Run<F> own;
#pragma unroll 4
    for (int k = way_ * share; k < end; ++k) own = then(own, first[direction * k]);
    group_.template scan<kForwards>(own, carry);
    return carry;
  }

  // The state that enters the tile which starts at this step of the line. A first tile has none, so
  // those of different segments are at least a tile apart, and each has a slot to itself.
  __device__ __forceinline__ F& checkpoint_at(int64_t step) const {
    const int64_t slot = step >> plan_.log_tile();
    return static_cast<F*>(plan_.checkpoints)[slot * plan_.lines.size + index_];
  }

  // Saves the state that enters each tile, but returns that of the first.
  __device__ __forceinline__ F save_checkpoints(int round) {
    const F first_state = entering<kForwards>(round, initial()).value;
    if (tiles_ <= 1) return first_state;
    F state = first_state;
    auto runs = reader<false>(0);
    for (int64_t tile = 1; tile < tiles_; ++tile) {
      const Steps<F> run = runs.template next<kForwards>(tile + 1 < tiles_);
      group_.template scan<kForwards>(of_states(run.gates, run.inputs).map, state);
      const int64_t step = first_ + (tile << plan_.log_tile());
      if (way_ == 0 && step < line_.end) checkpoint_at(step) = state;
    }
    group_.sync();
    return first_state;
  }

  // Turns upstream gradients into adjoints.
  __device__ __forceinline__ Values<F> adjoints_of(const Values<F>& gates, Values<F> run,
                                                   Carry<F>& carry) {
    const Run<F> own = of_adjoints(gates, run);
    const Carry<F> after = group_.template scan<kBackwards>(own, carry);
    F carried = after.value;
#pragma unroll
    for (int k = kRun - 1; k >= 0; --k) {
      run.values[k] += carried;
      raise(peaks_.adjoint, run.values[k]);
      carried = gates.values[k] * run.values[k];
    }
    check(peaks_.adjoint, carried, after.growth * own.growth);
    return run;
  }

  __device__ __forceinline__ Values<F> gate_terms(const Values<F>& gates, const Values<F>& inputs,
                                                  const Values<F>& adjoints, F checkpoint) {
    F state = group_.template scan<kForwards>(of_states(gates, inputs).map, checkpoint);
    Values<F> terms;
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      raise(peaks_.state, state);
      terms.values[k] = adjoints.values[k] * state * (kUnscale<F> * kUnscale<F>);
      state = gates.values[k] * state + inputs.values[k];
    }
    check(peaks_.state, state, 1);
    return terms;
  }

  static __device__ __forceinline__ F total(const Values<F>& terms, Window window) {
    F sum = 0;
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      if (window.has(k)) sum += terms.values[k];
    }
    return sum;
  }

  __device__ __forceinline__ void put_terms(Values<F> terms, Window window, int round) const {
    if (round > 0) {
      Load<Layout, kGradGates> load(plan_);
      load.start(line_, window);
      const Values<F> earlier = load.get(window);
#pragma unroll
      for (int k = 0; k < kRun; ++k) terms.values[k] += earlier.values[k];
    }
    store<Layout>(plan_, line_, kGradGates, window, terms);
  }

  const Plan& plan_;
  F gate_;
  Group<F>& group_;
  int way_, chunk_;
  int64_t block_, index_, segment_;
  bool is_idle_, exists_;
  Line line_;
  int64_t first_, tiles_;
  Peaks<F> peaks_{};
};

template <class Layout, class F, class Body>
__device__ __forceinline__ void for_each_item(const Plan& plan, F gate, Body f) {
  Group<F> group(plan);
  for (int64_t block = blockIdx.x; block < plan.blocks; block += gridDim.x) {
    Walk<Layout> walk(plan, gate, group, block);
    f(walk);
  }
}

template <class F>
__global__ void __launch_bounds__(most_threads(kDTypeOf<F>), 1)
    summarise_chunks(const __grid_constant__ Plan plan, F gate) {
  for_each_item<Any<F>>(plan, gate, [&](auto& walk) {
    for (int round = 0; round < plan.rounds; ++round) {
      plan.backward ? walk.template summarise<true>(round) : walk.template summarise<false>(round);
    }
  });
}

template <class Layout, class F>
__global__ void __launch_bounds__(most_threads(kDTypeOf<F>), 1)
    scan_forward(const __grid_constant__ Plan plan, F gate) {
  for_each_item<Layout>(plan, gate, [&](auto& walk) {
    walk.forward();
    walk.record_peaks(false);
  });
}

template <class Layout, class F>
__global__ void __launch_bounds__(most_threads(kDTypeOf<F>), 1)
    scan_backward(const __grid_constant__ Plan plan, F gate) {
  for_each_item<Layout>(plan, gate, [&](auto& walk) {
    for (int round = 0; round < plan.rounds; ++round) walk.backward(round);
    walk.record_peaks(true);
  });
}

template <class F>
auto kernel_for(const Plan& plan) {
  const auto of = [&]<class Layout>(Layout) {
    return plan.backward ? scan_backward<Layout, F> : scan_forward<Layout, F>;
  };
  if constexpr (std::is_same_v<F, float>) {
    const auto are_narrow = [&](bool is_packed) {
      const auto is = [&](Operand k) {
        const Strided& operand = plan.operand[k];
        return !operand.data || (size_of(operand.dtype) == 2 && operand.is_packed == is_packed);
      };
      return is(kOutput) && is(kInputs) && is(kGates) && is(kGradInputs) &&
             (is(kGradGates) || plan.sums_steps);
    };
    if (are_narrow(true)) return of(Narrow<true>{});
    if (are_narrow(false)) return of(Narrow<false>{});
  }
  return of(Any<F>{});
}

template <class F>
__global__ void add_gate_sums(const __grid_constant__ GateSums sums, const F* partial,
                              const cuda::SplitK split_k) {
  cuda::grid_stride(sums.kept.size * split_k.count, [&](int64_t split) {
    const int64_t gate = cuda::peel(split, sums.kept.size);
    const F* const terms = partial + sums.kept.offset(gate, GateSums::kPartial);
    const int64_t end = split_k.begin(split + 1, sums.summed.size);
    F sum = 0;
    for (int64_t k = split_k.begin(split, sums.summed.size); k < end; ++k)
      sum += terms[sums.summed.offset(k, GateSums::kPartial)];
    const int64_t offset = sums.kept.offset(gate, GateSums::kResult);
    with_type<F>(sums.dtype, [&]<class T>(T) { split_k.put<T>(split, offset, sum); });
  });
}

// A gate that F cannot hold becomes NaN, which sends every line to extended range.
template <class F>
F in_range(double gate) {
  const bool fits = std::is_same_v<F, double> || gate == 0 ||
                    (0x1p-126 <= std::abs(gate) && std::abs(gate) <= 0x1p127);
  return fits ? F(gate) : F(NAN);
}

template <class F>
void scan_as(const Params& p, Stream stream) {
  GateSums sums{};
  Plan plan = plan_of(p, sums);

  int64_t bytes = 0;
  const auto reserve = [&](int64_t more) {
    return std::exchange(bytes, round_up(bytes + more, 16));
  };
  const int64_t tiles = plan.tiles_in(plan.steps + plan.skew);
  const int64_t peaks = reserve(plan.items() * sizeof(Peaks<F>));
  const int64_t summaries =
      reserve(plan.chunks > 1 ? 2 * plan.rounds * plan.items() * sizeof(Run<F>) : 0);
  const int64_t checkpoints =
      reserve(plan.has(kGradGates) && tiles > 1 ? tiles * plan.lines.size * sizeof(F) : 0);
  const int64_t partial = reserve(sums.kept.size * sums.summed.size * sizeof(F)), splits = bytes;
  cuda::SplitK split_k{};
  if (p.sums_gates()) {
    split_k = cuda::SplitK::of(sums.result, sums.dtype, sums.kept.size,
                               ceil_div(sums.kept.size, cuda::kWarpSize), sums.summed.size / 4 + 1,
                               [&](int64_t more) {
                                 reserve(more);
                                 return nullptr;
                               });
  }
  char* const workspace = static_cast<char*>(p.workspace(greater(bytes, 1)));
  plan.peaks = workspace + peaks;
  plan.summaries = workspace + summaries;
  plan.checkpoints = workspace + checkpoints;
  split_k.partial = workspace + splits;
  if (p.sums_gates()) plan.operand[kGradGates].data = workspace + partial;

  const F gate = in_range<F>(p.gate);
  const cuda::Launch shape{plan.blocks, plan.threads, Group<F>::shared_bytes(plan), stream};
  if (plan.chunks > 1) cuda::launch(summarise_chunks<F>, shape, plan, gate);
  cuda::launch(kernel_for<F>(plan), shape, plan, gate);
  finish(plan, p.dtype[kOutput], p.gate, stream);
  if (!p.sums_gates()) return;
  cuda::launch(
      add_gate_sums<F>,
      {ceil_div(sums.kept.size * split_k.count, cuda::kThreads), cuda::kThreads, 0, stream}, sums,
      reinterpret_cast<const F*>(workspace + partial), split_k);
  split_k.reduce(sums.dtype, stream);
}

}  // namespace

void scan(const Params& p, Stream stream) {
  if (p.lines.size > 0 && p.steps.size > 0)
    dispatch_accumulator(p.dtype[kOutput], [&]<class F>(F) { scan_as<F>(p, stream); });
  if (p.is_segmented()) check_offsets(p.segments, stream);
}

}  // namespace gradops::prodgrad::recurrence

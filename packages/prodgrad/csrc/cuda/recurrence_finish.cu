// What the parallel kernels leave: the steps that are in no segment, and the lines that they got
// wrong or might have. A thread takes such a line step by step, in extended range.
#include <bit>

#include "recurrence_access.cuh"
#include "recurrence_runs.cuh"

namespace gradops::prodgrad::recurrence {
namespace {

// Shared memory then has room for the saved states of lines with up to 2^47 steps.
constexpr int kThreads = 64;

template <class F>
class Loop {
 public:
  using Number = ExtendedFloat<F>;

  __device__ __forceinline__ Loop(const Plan& plan, Number gate, const Line& line, int64_t segment)
      : plan_(plan), gate_(gate), line_(line), segment_(segment) {}

  __device__ __forceinline__ void forward() const {
    Number state = get(kInitial, segment_);
    for (int64_t step = line_.begin; step < line_.end; ++step) {
      state = advanced(state, step);
      write(plan_, line_, kOutput, step, rounded(state));
    }
  }

  __device__ __forceinline__ void backward(int round) const {
    Number carry{}, sum{};
    const int64_t count = line_.end - line_.begin;
    int level = 0;
    while (count >> level > 0) ++level;
    if (plan_.has(kGradGates)) saved(level) = get(kInitial, segment_);

    for (int64_t t = count - 1; t >= 0; --t) {
      const int64_t step = line_.begin + t;
      const Number adjoint = carry + get(kOutput, step);
      carry = carried(adjoint, gate_of(step));
      if (plan_.has(kGradInputs)) write(plan_, line_, kGradInputs, step, rounded(adjoint));
      if (!plan_.has(kGradGates)) continue;

      for (; level > 0; --level) {
        Number state = saved(level);
        for (int64_t k = t >> level << level; k < t >> (level - 1) << (level - 1); ++k)
          state = advanced(state, line_.begin + k);
        saved(level - 1) = state;
      }
      const Number term = gate_gradient(adjoint, saved(0));
      while ((t ^ (t - 1)) >> level > 0) ++level;
      if (plan_.sums_steps) {
        sum = sum + term;
      } else {
        write(plan_, line_, kGradGates, step, rounded(round ? get(kGradGates, step) + term : term));
      }
    }

    for (int64_t chunk = 0; plan_.sums_steps && chunk < plan_.chunks; ++chunk)
      write(plan_, line_, kGradGates, segment_ * plan_.chunks + chunk, chunk ? 0 : rounded(sum));
    if (plan_.has(kGradInitial)) write(plan_, line_, kGradInitial, segment_, rounded(carry));
  }

 private:
  // At step t, this is the state after t steps, rounded down to a multiple of 2^level. Counting
  // down then recomputes each step about log2(steps) / 2 times, and needs no workspace.
  static __device__ __forceinline__ Number& saved(int level) {
    return cuda::shared_memory<Number>()[level * kThreads + threadIdx.x];
  }

  __device__ __forceinline__ Number get(Operand operand, int64_t step) const {
    return extended::normalised(plan_.has(operand) ? read<F>(plan_, line_, operand, step) : 0);
  }

  __device__ __forceinline__ Number gate_of(int64_t step) const {
    return plan_.has(kGates) ? get(kGates, step) : gate_;
  }

  __device__ __forceinline__ Number advanced(Number state, int64_t step) const {
    return carried(state, gate_of(step)) + get(kInputs, step);
  }

  const Plan& plan_;
  Number gate_;
  const Line& line_;
  int64_t segment_;
};

template <class F>
__device__ __forceinline__ void zero_uncovered(const Plan& plan) {
  const int64_t head = plan.bound(0), tail = plan.steps - plan.bound(plan.segments);
  cuda::grid_stride((head + tail) * plan.lines.size, [&](int64_t row) {
    const int64_t index = cuda::peel(row, plan.lines.size);
    if (row >= head) row += plan.steps - tail - head;
    Line line;
    plan.set_rows(line, row, row + 1);
    for (int round = 0; round < plan.rounds && plan.locate(index, round, line); ++round) {
      if (!plan.backward) write(plan, line, kOutput, line.begin, F{});
      if (plan.has(kGradInputs)) write(plan, line, kGradInputs, line.begin, F{});
      if (plan.has(kGradGates) && !plan.sums_steps) write(plan, line, kGradGates, line.begin, F{});
    }
  });
}

// `ways` adjacent threads, 1 or a warp, read the peaks of a line's chunks.
template <class F>
__global__ void finish_lines(const __grid_constant__ Plan plan, ExtendedFloat<F> gate, int ways) {
  if (plan.offsets.offsets) zero_uncovered<F>(plan);
  cuda::grid_stride(plan.segments * plan.lines.size * ways, [&](int64_t thread) {
    int64_t segment = ways > 1 ? thread / cuda::kWarpSize : thread;
    const int way = thread & (ways - 1);
    const Peaks<F>* const own = static_cast<const Peaks<F>*>(plan.peaks) + segment * plan.chunks;
    Peaks<F> peaks{};
    const auto raise = [&](Peaks<F> other) {
      peaks = {std::fmax(peaks.state, other.state), std::fmax(peaks.adjoint, other.adjoint)};
    };
#pragma unroll 8
    for (int chunk = way; chunk < plan.chunks; chunk += ways) raise(own[chunk]);
    for (int distance = 1; distance < ways; distance *= 2) {
      raise({__shfl_xor_sync(~0u, peaks.state, distance),
             __shfl_xor_sync(~0u, peaks.adjoint, distance)});
    }
    if (way > 0 || peaks.are_low()) return;

    const int64_t index = cuda::peel(segment, plan.lines.size);
    Line line;
    plan.set_rows(line, plan.bound(segment), plan.bound(segment + 1));
    for (int round = 0; round < plan.rounds && plan.locate(index, round, line); ++round) {
      const Loop<F> loop(plan, gate, line, segment);
      plan.backward ? loop.backward(round) : loop.forward();
    }
  });
}

}  // namespace

void finish(const Plan& plan, DType dtype, double gate, Stream stream) {
  const int ways = plan.chunks > 1 ? cuda::kWarpSize : 1;
  const int64_t zeroing = plan.offsets.offsets ? lesser(plan.lines.size * plan.steps, 1 << 16) : 0;
  const int64_t threads = greater(plan.segments * plan.lines.size * ways, zeroing);
  const int levels = plan.has(kGradGates) ? std::bit_width(uint64_t(plan.steps)) + 1 : 0;
  int exponent = 0;
  const double mantissa = std::isfinite(gate) ? std::frexp(gate, &exponent) : gate;
  dispatch_accumulator(dtype, [&]<class F>(F) {
    const int64_t bytes = levels * kThreads * sizeof(ExtendedFloat<F>);
    cuda::launch(finish_lines<F>, {ceil_div(threads, kThreads), kThreads, bytes, stream}, plan,
                 extended::normalised(F(mantissa), exponent), ways);
  });
}

}  // namespace gradops::prodgrad::recurrence

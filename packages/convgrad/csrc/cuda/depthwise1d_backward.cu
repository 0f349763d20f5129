// The gradients of a 1-D depthwise layer.
//
// Up to eight taps, one kernel gives them all in one pass over memory. A thread recomputes z, the
// output before its activation, for its run and the steps after it that read the run. z's gradient
// then stays in registers. Wider filters and float64 take a kernel for each gradient.
#include "depthwise1d_features.h"
#include "depthwise1d_sums.cuh"

namespace gradops::convgrad::depthwise1d {
namespace {

// The steps of a run. Short types leave less time for each step's share of the overlap between
// runs.
template <class T, int K>
constexpr int kRunSteps = sizeof(T) == 2 && K == kFewTaps ? 16 : 8;

// Runs count in steps of the input, where an output stands at the step that its last tap reads.
template <class Index>
struct Job : Layer<Index> {
  Tiling<Index> tiling;
  Totals totals;
  Rows<Index> input, states, grad_output;
  Rows<Index> target;  // The gradient of the input or of the states.
  // The steps of the input and of the output at which the target and the runs start.
  Index first_input, first_output;
};

// Adds a run to the sums for the bias and for K lags. `x` starts K - 1 steps before `grad_z`.
template <int Steps, class Acc, int N, class Counts>
__device__ __forceinline__ void add_run(Sums<Acc, N>& sums, const Acc* grad_z, const Acc* x,
                                        const Counts& counts) {
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    sums.run[0] += grad_z[i];
#pragma unroll
    for (int lag = 0; lag < N - 1; ++lag) {
      if (counts(i, lag)) sums.run[1 + lag] += grad_z[i] * x[i + N - 2 - lag];
    }
  }
}

template <class T, int K>
__device__ __forceinline__ void differentiate(const Job<int>& job, const Run<int>& run,
                                              const Filter<T, K>& filter,
                                              Sums<float, K + 1>& sums) {
  constexpr int kSteps = kRunSteps<T, K>, kOutputs = kSteps + K - 1, kInputs = kOutputs + K - 1;
  const int width = job.weight.size[1];

  float x[kInputs], grad[kOutputs], grad_x[kSteps] = {};
  const Window<kInputs, int> inputs(run, job.first_input - (K - 1) * run.dilation.value());
  const Boundaries boundaries = job.sequences.in(inputs);
  inputs.template load<T>(x, job.input, job.states);
  Mask present =
      Window<kOutputs, int>(run, job.first_output).template load<T>(grad, job.grad_output);
  present &= ~(boundaries.padding >> (K - 1));

  // `reads` says which taps an output has, and `adds` which of them join the sums.
  const auto compute = [&](const auto& reads, const auto& adds) {
    if (job.silu) {
      float z[kOutputs];
#pragma unroll
      for (float& each : z) each = filter.bias;
      for_each_term<kOutputs, K>(
          reads, [&](int i, int lag) { z[i] += filter.weights[lag] * x[i + K - 1 - lag]; });
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) grad[i] = Silu<float>{}.backward(grad[i], z[i]);
    }
    if (present != first_bits(kOutputs)) {
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) grad[i] = has(present, i) ? grad[i] : 0;
    }
    add_run<kSteps>(sums, grad, x, adds);
    for_each_term<kSteps, K>(
        [&](int i, int lag) { return reads(i + lag, lag); },
        [&](int i, int lag) { grad_x[i] += filter.weights[lag] * grad[i + lag]; });
  };
  if (boundaries.changes) {
    Mask reaching = present;
    const auto taps = SomeTaps<K>::back(reaching, boundaries.changes, width);
    compute(taps, taps);
  } else {
    compute(EveryTap{width}, [&](int i, int) { return has(present, i); });
  }
  sums.next(kSteps);
  if (job.target.data) Window<kSteps, int>(run, 0).template store<T>(grad_x, job.target);
}

template <class T, int K>
__global__ void __launch_bounds__(kThreads, K == kFewTaps ? 4 : 3)
    all_gradients(const __grid_constant__ Job<int> job) {
  job.tiling.for_each_task(1, [&](const Task<int>& task) {
    Sums<float, K + 1> sums;
    if (task.channel < job.tiling.channels) {
      Filter<T, K> filter;
      if (job.weight.data) filter.load(job.weight, job.bias, task.channel, 0);
      job.tiling.for_each_run<kRunSteps<T, K>>(
          task, [&](const Run<int>& run) { differentiate(job, run, filter, sums); });
    }
    if (job.totals.are_wanted()) job.totals.reduce<T>(sums, job.tiling, task);
  });
}

// A block takes one chunk of a wide filter's taps. The job's `grad_output` is z's gradient.
template <class T, class Index>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, Index, 5>)
    filter_gradients(const __grid_constant__ Job<Index> job, Index chunks) {
  using Acc = Accumulator<T>;
  constexpr int K = kManyTaps, kSteps = kRunSteps<T, K>;
  job.tiling.for_each_task(chunks, [&](const Task<Index>& task) {
    Sums<Acc, K + 1> sums;
    const auto add = [&](const Run<Index>& run) {
      const auto inputs_of = [&](Index chunk) {
        return Window<kSteps + K - 1, Index>(run, (1 - K - chunk * K) * run.dilation.value());
      };
      Acc x[kSteps + K - 1], grad[kSteps];
      inputs_of(task.chunk).template load<T>(x, job.input, job.states);
      Mask present;
      with_type<T>(job.grad_output.dtype, [&]<class S>(S) {
        present =
            Window<kSteps, Index>(run, job.first_output).template load<S>(grad, job.grad_output);
      });
      if (!job.sequences.ids.data) {
        add_run<kSteps>(sums, grad, x, [&](int i, int) { return has(present, i); });
      } else {
        SomeTaps<K> taps{};
        Mask reaching = 0;
        for (Index chunk = 0; chunk <= task.chunk; ++chunk) {
          const auto [changes, padding] = job.sequences.in(inputs_of(chunk));
          if (chunk == 0) reaching = present &= ~(padding >> (K - 1));
          taps = SomeTaps<K>::back(reaching, changes, K);
        }
#pragma unroll
        for (int i = 0; i < kSteps; ++i) grad[i] = has(present, i) ? grad[i] : 0;
        add_run<kSteps>(sums, grad, x, taps);
      }
      sums.next(kSteps);
    };
    if (task.channel < job.tiling.channels) job.tiling.template for_each_run<kSteps>(task, add);
    job.totals.template reduce<T>(sums, job.tiling, task);
  });
}

// The tiling depends on nothing that comes or goes with a wanted gradient, and so neither do bits.
template <class Index>
Job<Index> job_of(const Depthwise1dGradients& p, int run_steps) {
  const Depthwise1d& layer = p.layer;
  const int64_t length = layer.input.size[2], first_output = layer.padding - layer.span();
  const int64_t steps = greater(length, layer.output.size[2] - first_output);
  // An input that no wanted gradient reads has no steps, and so loads as zeros.
  const View<3> input = layer.input.data ? layer.input : layer.output.slice(2, 0, 0);
  return {Layer<Index>(layer),
          Tiling<Index>(layer, layer.output, {steps, length, run_steps, true}),
          {p.weight, p.bias, p.weight.data ? int(layer.width()) + 1 : 1, nullptr},
          input,
          layer.states,
          layer.output,
          p.input,
          0,
          Index(first_output)};
}

template <class T, int K>
void in_one_pass(const Depthwise1dGradients& p, Stream stream) {
  Job<int> job = job_of<int>(p, kRunSteps<T, K>);
  const auto run = [&] {
    const int64_t bytes = Totals::shared_bytes(job.tiling, kDTypeOf<T>);
    cuda::launch(all_gradients<T, K>, {job.tiling.blocks, kThreads, bytes, stream}, job);
  };
  if (const int64_t bytes = job.totals.partial_bytes(job.tiling, kDTypeOf<T>)) {
    job.totals.partial = p.workspace(bytes);
  }
  if (p.input.data || job.totals.are_wanted()) run();
  if (job.totals.are_wanted()) finish<T>(job.totals, job.tiling, stream);
  if (p.states.data) {
    const int span = p.layer.span();
    job.tiling = Tiling<int>(p.layer, p.layer.output, {span, span, kRunSteps<T, K>, false});
    job.totals = {};
    job.target = p.states;
    job.first_input = job.first_output = -span;
    run();
  }
}

Depthwise1dGradients channels_of(Depthwise1dGradients p, int64_t first, int64_t count) {
  for (View<3>* each : {&p.layer.input, &p.layer.output, &p.layer.states, &p.input, &p.states}) {
    *each = each->slice(1, first, count);
  }
  for (View<2>* each : {&p.layer.weight, &p.weight}) *each = each->slice(0, first, count);
  for (View<1>* each : {&p.layer.bias, &p.bias}) *each = each->slice(0, first, count);
  return p;
}

// With SiLU, z's gradient passes through the workspace, for a slice of the channels at a time.
template <class T, class Index>
void in_stages(const Depthwise1dGradients& whole, Stream stream) {
  constexpr int64_t kScratchElements = 1 << 22, kFewestChannels = 16;
  const auto [batch, channels, length] = whole.layer.output.size;
  const int64_t fitting = round_up(ceil_div(kScratchElements, batch * length), kFewestChannels);
  const int64_t slice = whole.layer.silu ? lesser(fitting, channels) : channels;

  constexpr int kSteps = kRunSteps<T, kManyTaps>;
  const auto largest = job_of<Index>(channels_of(whole, 0, slice), kSteps);
  const int64_t scratch = whole.layer.silu * batch * slice * length * sizeof(Accumulator<T>);
  const int64_t bytes = scratch + largest.totals.partial_bytes(largest.tiling, kDTypeOf<T>);
  char* const workspace = static_cast<char*>(bytes ? whole.workspace(bytes) : nullptr);

  for (int64_t first = 0; first < channels; first += slice) {
    const int64_t count = lesser(slice, channels - first);
    Depthwise1dGradients p = channels_of(whole, first, count);
    if (p.layer.silu) {
      const bool is_last = p.layer.channels_last;
      const View<3> target{workspace,
                           accumulator_of(kDTypeOf<T>),
                           {batch, count, length},
                           {count * length, is_last ? 1 : length, is_last ? count : 1}};
      grad_z(p.layer, target, stream);
      p.layer.output = target;
    }
    if (p.input.data) grad_steps(p.layer, p.input, 0, stream);
    if (p.states.data) grad_steps(p.layer, p.states, -p.layer.span(), stream);

    auto job = job_of<Index>(p, kSteps);
    if (!job.totals.are_wanted()) continue;
    job.tiling = largest.tiling;
    job.tiling.channels = count;
    job.totals.partial = workspace + scratch;
    const int64_t chunks = greater(ceil_div(job.totals.terms - 1, kManyTaps), 1);
    const int64_t shared = Totals::shared_bytes(job.tiling, kDTypeOf<T>);
    cuda::launch(filter_gradients<T, Index>, {job.tiling.blocks * chunks, kThreads, shared, stream},
                 job, chunks);
    finish<T>(job.totals, job.tiling, stream);
  }
}

}  // namespace
}  // namespace gradops::convgrad::depthwise1d

void gradops::convgrad::depthwise1d_backward(const Depthwise1dGradients& p, Stream stream) {
  using namespace depthwise1d;
  dispatch_types(p.layer, [&]<class T, class Index>(T, Index) {
    if constexpr (sizeof(Index) == 4) {
      if (p.layer.width() <= kFewTaps) return in_one_pass<T, kFewTaps>(p, stream);
      if (p.layer.width() <= kManyTaps) return in_one_pass<T, kManyTaps>(p, stream);
    }
    in_stages<T, Index>(p, stream);
  });
}

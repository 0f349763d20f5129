// The output of a 1-D depthwise layer, and a wide one's input gradient. A thread sums a run of
// results, from a window of the source for each chunk of taps.
#include "depthwise1d_features.h"
#include "depthwise1d_taps.cuh"

namespace gradops::convgrad::depthwise1d {
namespace {

// The steps of a run. Short types leave less time for each step's share of the index arithmetic.
template <class T, class Index>
constexpr int kRunSteps = sizeof(T) == 2 && sizeof(Index) == 4 ? 16 : 8;

template <class T, int K>
constexpr int kUsualBlocks = K == kFewTaps    ? 6
                             : sizeof(T) == 2 ? 3
                                              : 4;

template <class Index>
struct Job : Layer<Index> {
  Tiling<Index> tiling;
  Index lead;  // The source's step that the target's first one reads at lag 0.
  Rows<Index> source, target, states;
  Rows<Index> grad_output;  // If it has data, the target is z's gradient.
};

// Returns which results are not padding.
template <bool Transposed, class T, int K, class Index>
__device__ __forceinline__ Mask sum_taps(const Job<Index>& job, const Run<Index>& run,
                                         Filter<T, K>& filter,
                                         Accumulator<T> (&z)[kRunSteps<T, Index>]) {
  constexpr int kSteps = kRunSteps<T, Index>;
  constexpr bool kIsWide = K == kManyTaps;
  const int width = job.weight.size[1];
  Sums<Accumulator<T>, kSteps> sums;
#pragma unroll
  for (auto& sum : sums.run) sum = Transposed ? 0 : filter.bias;

  Mask present = 0, reaching = 0;
  int first_lag = 0;
  do {
    if (kIsWide && width > K) filter.load(job.weight, job.bias, run.channel, first_lag);
    const Index offset = (Transposed ? first_lag : 1 - K - first_lag) * run.dilation.value();
    const Window<kSteps + K - 1, Index> window(run, job.lead + offset);
    Accumulator<T> source[kSteps + K - 1];
    if constexpr (Transposed) {
      with_type<T>(job.source.dtype,
                   [&]<class S>(S) { window.template load<S>(source, job.source); });
    } else {
      window.template load<T>(source, job.source, job.states);
    }
    const auto multiply = [&](int i, int lag) {
      sums.run[i] += filter.weights[lag] * source[Transposed ? i + lag : i + K - 1 - lag];
    };

    const auto [changes, padding] = job.sequences.in(window);
    if (first_lag == 0) reaching = present = ~(padding >> (Transposed ? 0 : K - 1));
    const int count = width - first_lag;
    if (!window.kIsPlain && !changes && reaching == ~Mask{0}) {
      for_each_term<kSteps, K>(EveryTap{count}, multiply);
    } else if constexpr (Transposed) {
      if (first_lag > 0) reaching &= ~changes;
      for_each_term<kSteps, K>(SomeTaps<K>::ahead(reaching, changes, count), multiply);
    } else {
      for_each_term<kSteps, K>(SomeTaps<K>::back(reaching, changes, count), multiply);
    }
    if (kIsWide) sums.next(K);
  } while (kIsWide && (first_lag += K) < width);

#pragma unroll
  for (int i = 0; i < kSteps; ++i) z[i] = kIsWide ? sums.total(i) : sums.run[i];
  return present;
}

template <class T, class Index, int K, bool Transposed>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, Index, kUsualBlocks<T, K>>)
    convolve(const __grid_constant__ Job<Index> job) {
  using Acc = Accumulator<T>;
  constexpr int kSteps = kRunSteps<T, Index>;
  job.tiling.for_each_task(1, [&](const Task<Index>& task) {
    if (task.channel >= job.tiling.channels) return;
    Filter<T, K> filter;
    filter.load(job.weight, job.bias, task.channel, 0);

    job.tiling.template for_each_run<kSteps>(task, [&](const Run<Index>& run) {
      const Window<kSteps, Index> own(run, 0);
      Acc z[kSteps];
      const Mask present = sum_taps<Transposed>(job, run, filter, z);
      if (K == kManyTaps && !Transposed && job.grad_output.data) {
        Acc grad[kSteps];
        own.template load<T>(grad, job.grad_output);
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          z[i] = has(present, i) ? Silu<Acc>{}.backward(grad[i], z[i]) : 0;
        }
        return own.template store<Acc>(z, job.target);
      }
      if (present != ~Mask{0}) {
#pragma unroll
        for (int i = 0; i < kSteps; ++i) z[i] = has(present, i) ? z[i] : 0;
      }
      if (!Transposed && job.silu) {
#pragma unroll
        for (Acc& each : z) each = Silu<Acc>{}(each);
      }
      own.template store<T>(z, job.target);
    });
  });
}

template <class T, class Index, int K, bool Transposed>
void launch(const Depthwise1d& p, const View<3>& target, int64_t lead, const View<3>& grad_output,
            Stream stream) {
  const View<3>& source = Transposed ? p.output : p.input;
  const Tiling<Index> tiling(p, source,
                             {target.size[2], target.size[2], kRunSteps<T, Index>, false});
  cuda::launch(convolve<T, Index, K, Transposed>, {tiling.blocks, kThreads, 0, stream},
               {Layer<Index>(p), tiling, Index(lead), source, target, p.states, grad_output});
}

void run_forward(const Depthwise1d& p, const View<3>& target, const View<3>& grad_output,
                 Stream stream) {
  const int64_t lead = p.span() - p.padding;
  dispatch_types(p, [&]<class T, class Index>(T, Index) {
    if constexpr (sizeof(Index) == 4) {
      if (p.width() <= kFewTaps && !grad_output.data) {
        return launch<T, Index, kFewTaps, false>(p, target, lead, {}, stream);
      }
    }
    launch<T, Index, kManyTaps, false>(p, target, lead, grad_output, stream);
  });
}

}  // namespace

void grad_z(const Depthwise1d& p, const View<3>& target, Stream stream) {
  run_forward(p, target, p.output, stream);
}

void grad_steps(const Depthwise1d& p, const View<3>& target, int64_t first, Stream stream) {
  dispatch_types(p, [&]<class T, class Index>(T, Index) {
    launch<T, Index, kManyTaps, true>(p, target, first + p.padding - p.span(), {}, stream);
  });
}

}  // namespace gradops::convgrad::depthwise1d

void gradops::convgrad::depthwise1d_forward(const Depthwise1d& p, Stream stream) {
  depthwise1d::run_forward(p, p.output, {}, stream);
}

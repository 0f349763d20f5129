// A team sums its share of one channel of the output's gradient, a stretch of a row at a time.
#include <gradops/core/sum.h>

#include <gradops/cuda/shares.cuh>

#include "../params.h"
#include "teams.cuh"

namespace gradops::convgrad {
namespace {

// Of a thread, in one stretch.
constexpr int kLoads = 8;

struct Job {
  View<5> dy;
  Teams teams;
  int64_t set_size, parts, stretches, blocks;
  int64_t items;  // Of a set: the stretches of all its rows.
  cuda::Shares shares;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sum_channels(const Job job) {
  using Acc = Accumulator<T>;
  Acc *const scratch = cuda::shared_memory<Acc>(), *const totals = scratch + kThreads;
  const View<5>& dy = job.dy;
  const Teams& teams = job.teams;

  for (int64_t block = blockIdx.x; block < job.blocks; block += gridDim.x) {
    int64_t rest = block;
    const int64_t first = cuda::peel(rest, job.parts) * teams.count, channel = first + teams.team();
    const int64_t share = cuda::peel(rest, job.shares.count), set = rest;

    Sums<Acc> sum;
    const int64_t end = channel < dy.size[1] ? job.shares.begin(share + 1, job.items) : 0;
    for (int64_t item = job.shares.begin(share, job.items); item < end; ++item) {
      rest = item;
      const int64_t left = cuda::peel(rest, job.stretches) * kLoads * teams.size + teams.member();
      const int64_t y = cuda::peel(rest, dy.size[3]), z = cuda::peel(rest, dy.size[2]);
      const T* const row = dy.at<const T>(set * job.set_size + rest, channel, z, y);
      T loaded[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const int64_t x = left + k * teams.size;
        loaded[k] = x < dy.size[4] ? row[x * dy.stride[4]] : T{};
      }
      Acc run = 0;
#pragma unroll
      for (int k = 0; k < kLoads; ++k) run += widen(loaded[k]);
      sum.add(run);
    }

    const int own = threadIdx.x;
    if (own < teams.count) totals[own] = 0;
    Acc total[] = {sum.total()};
    teams.add_up(total, scratch, totals);
    if (own < teams.count && first + own < dy.size[1]) {
      job.shares.put<T>(share, set * dy.size[1] + first + own, totals[own]);
    }
  }
}

}  // namespace

void grad_bias(const GradBiasParams& p, Stream stream) {
  const View<5>& dy = p.grad_output;
  Job job{};
  job.dy = dy, job.set_size = dy.size[0] / p.sets();
  job.teams = Teams::of(dy.size[1], ceil_div(dy.size[4], kLoads), is_channels_last(dy));
  job.parts = ceil_div(dy.size[1], job.teams.count);
  job.stretches = ceil_div(dy.size[4], kLoads * job.teams.size);
  job.items = job.set_size * dy.size[2] * dy.size[3] * job.stretches;
  job.shares = cuda::Shares::of(p.grad_bias.data, dy.dtype, p.grad_bias.size[0],
                                p.sets() * job.parts, ceil_div(job.items, 2), p.workspace);
  job.blocks = p.sets() * job.shares.count * job.parts;

  dispatch(dy.dtype, [&]<class T>(T) {
    const int64_t bytes = (kThreads + job.teams.count) * sizeof(Accumulator<T>);
    cuda::launch(sum_channels<T>, {job.blocks, kThreads, bytes, stream}, job);
  });
  job.shares.finish(dy.dtype, stream);
}

}  // namespace gradops::convgrad

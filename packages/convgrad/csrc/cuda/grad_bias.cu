// A block sums its share of a few channels of the output's gradient.
#include <gradops/core/sum.h>
#include <gradops/cuda/shares.cuh>

#include "../params.h"
#include "crew.cuh"

namespace gradops::convgrad {
namespace {

// The most elements of a row that one thread takes at a time.
constexpr int kStretch = 32;

struct Job {
  View<5> dy;
  Crew crew;
  int64_t set_size, lane_parts, stretches, blocks;
  int64_t items;  // Of a set: the stretches of all its rows.
  cuda::Shares shares;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) sum_channels(const Job job) {
  using Acc = Accumulator<T>;
  Acc* const totals = cuda::shared_memory<Acc>();
  const View<5>& dy = job.dy;
  const Crew& crew = job.crew;
  const Seat seat = crew.seat();

  for (int64_t block = blockIdx.x; block < job.blocks; block += gridDim.x) {
    int64_t rest = block;
    const int64_t channel = cuda::peel(rest, job.lane_parts) * crew.lanes + seat.lane;
    const int64_t share = cuda::peel(rest, job.shares.count), set = rest;
    const bool active = seat.row < crew.rows && channel < dy.size[1];

    Sums<Acc> sum;
    const int64_t end = active ? job.shares.begin(share + 1, job.items) : 0;
    for (int64_t item = job.shares.begin(share, job.items) + seat.row; item < end;
         item += crew.rows) {
      rest = item;
      const int64_t left = cuda::peel(rest, job.stretches) * kStretch * crew.columns;
      const int64_t y = cuda::peel(rest, dy.size[3]), z = cuda::peel(rest, dy.size[2]);
      const T* const row = dy.at<const T>(set * job.set_size + rest, channel, z, y);
      const int64_t right = lesser(left + kStretch * crew.columns, dy.size[4]);
      Acc run = 0;
      for (int64_t x = left + seat.column; x < right; x += crew.columns) {
        run += widen(row[x * dy.stride[4]]);
      }
      sum.add(run);
    }

    __syncthreads();
    totals[threadIdx.x] = sum.total();
    __syncthreads();
    if (!active || seat.row || seat.column) continue;
    Sums<Acc> total;
    for (int row = 0; row < crew.rows; ++row) {
      for (int column = 0; column < crew.columns; ++column) {
        total.add(totals[crew.thread_at({seat.lane, column, row})]);
      }
    }
    job.shares.put<T>(share, set * dy.size[1] + channel, total.total());
  }
}

}  // namespace

void grad_bias(const GradBiasParams& p, Stream stream) {
  const View<5>& dy = p.grad_output;
  Job job{};
  job.dy = dy, job.set_size = dy.size[0] / p.sets();
  const int64_t rows = job.set_size * dy.size[2] * dy.size[3];
  const bool interleaved = is_channels_last(dy);
  // A channel with few elements cannot occupy a block.
  const int64_t lanes = greater(interleaved ? cuda::kWarpSize : 1, kThreads / (rows * dy.size[4]));
  job.crew = crew_for(lesser(lanes, dy.size[1]), dy.size[4], interleaved);
  job.lane_parts = ceil_div(dy.size[1], job.crew.lanes);
  job.stretches = ceil_div(dy.size[4], kStretch * job.crew.columns);
  job.items = rows * job.stretches;
  job.shares =
      cuda::Shares::of(p.grad_bias.data, dy.dtype, p.grad_bias.size[0], p.sets() * job.lane_parts,
                       ceil_div(job.items, job.crew.rows), p.workspace);
  job.blocks = p.sets() * job.shares.count * job.lane_parts;

  dispatch(dy.dtype, [&]<class T>(T) {
    cuda::launch(sum_channels<T>, {job.blocks, kThreads, kThreads * sizeof(Accumulator<T>), stream},
                 job);
  });
  job.shares.finish(dy.dtype, stream);
}

}  // namespace gradops::convgrad

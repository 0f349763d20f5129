// Gates and scales the output's gradient, pads it, and sums it for the bias.
#include <gradops/core/relu.h>
#include <gradops/core/sum.h>
#include <gradops/cuda/shares.cuh>

#include "sheet.cuh"

namespace gradops::nhwc_conv {
namespace {

struct Job {
  Channels channels;
  View<4> grad_output, y, grad_sums, grad_residual;
  View<1> scale;
  Sheet sheet;          // Of the padded channels.
  cuda::Shares shares;  // Of the pixels. Their result is the bias's gradient.
  int64_t blocks;
};

// Adds up the block's rows of threads. Every thread must call it.
template <class Acc, int Width>
__device__ __forceinline__ void put_bias(const Job& job, const Sums<Acc, Width>& sums,
                                         int64_t share, int64_t channel, bool is_real) {
  Acc* const totals = cuda::shared_memory<Acc>();
  __syncthreads();
#pragma unroll
  for (int k = 0; k < Width; ++k) totals[k * blockDim.x + threadIdx.x] = sums.total(k);
  __syncthreads();
  const Sheet& sheet = job.sheet;
  for (int k = sheet.row(); is_real && k < Width; k += sheet.rows) {
    const Acc* const column = totals + k * blockDim.x + threadIdx.x % sheet.columns;
    Sums<Acc> total;
    for (int row = 0; row < sheet.rows; ++row) total.add(column[row * sheet.columns]);
    job.shares.put<Acc>(share, channel + k, total.total());
  }
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2) gate_pixels(const Job job) {
  using Acc = Accumulator<T>;
  const Sheet& sheet = job.sheet;
  const int64_t real_packs = job.grad_output.size[3] / Width;

  for (int64_t block = blockIdx.x; block < job.blocks; block += gridDim.x) {
    int64_t share = block;
    const int64_t pack = sheet.pack(cuda::peel(share, sheet.strips()));
    int64_t group = pack * Width;
    const int64_t place = cuda::peel(group, job.channels.padded);
    const int64_t channel = group * job.channels.real + place;
    const bool is_real = pack < sheet.packs && place < job.channels.real;
    Acc scale[Width] = {};
    if (is_real) load(scale, job.scale, channel, Acc(1));

    Sums<Acc, Width> sums;
    const int64_t end = pack < sheet.packs ? job.shares.begin(share + 1, sheet.pixels) : 0;
    for (int64_t index = job.shares.begin(share, sheet.pixels) + sheet.row(); index < end;
         index += kBatch<Width> * sheet.rows) {
      Pack<T, Width> dy[kBatch<Width>] = {}, y[kBatch<Width>] = {};
#pragma unroll
      for (int j = 0; j < kBatch<Width>; ++j) {
        if (!is_real || index + j * sheet.rows >= end) continue;
        const Pixel pixel = sheet.pixel(index + j * sheet.rows);
        dy[j] = at<T, Width>(job.grad_output, pixel, channel);
        if (job.y.data) y[j] = at<T, Width>(job.y, pixel, channel);
      }
#pragma unroll
      for (int j = 0; j < kBatch<Width>; ++j) {
        const int64_t pixel = index + j * sheet.rows;
        if (pixel >= end) continue;
        Pack<T, Width> plain, scaled;
#pragma unroll
        for (int k = 0; k < Width; ++k) {
          Acc value = widen(dy[j].values[k]);
          if (job.y.data) value = gated(value, widen(y[j].values[k]));
          sums.run[k] += value;
          plain.values[k] = narrow<T>(value), scaled.values[k] = narrow<T>(scale[k] * value);
        }
        sums.next();
        if (job.grad_sums.data)
          packs_of<T, Width>(job.grad_sums)[pixel * sheet.packs + pack] = scaled;
        if (job.grad_residual.data && is_real) {
          packs_of<T, Width>(job.grad_residual)[pixel * real_packs + channel / Width] = plain;
        }
      }
    }
    if (job.shares.result) put_bias(job, sums, share, channel, is_real);
  }
}

}  // namespace

void gate(const GateParams& p, Stream stream) {
  const auto features = {p.grad_output, p.y, p.grad_sums, p.grad_residual};
  dispatch_packs(p.channels, features, [&]<class T, int Width>(T, Int<Width>) {
    using Acc = Accumulator<T>;
    const Sheet sheet = Sheet::of(p.grad_output, p.grad_sums.size[3] / Width);
    const int64_t summed = p.grad_bias.data ? p.grad_bias.size[0] : 0;
    const auto shares =
        cuda::Shares::of(p.grad_bias.data, kDTypeOf<Acc>, summed, sheet.strips(),
                         ceil_div(sheet.pixels, 2 * kBatch<Width> * sheet.rows), p.workspace);
    const Job job{p.channels,  p.grad_output,   p.y,
                  p.grad_sums, p.grad_residual, p.scale,
                  sheet,       shares,          sheet.strips() * shares.count};
    const int64_t shared_bytes = sheet.threads() * Width * sizeof(Acc);
    cuda::launch(gate_pixels<T, Width>, {job.blocks, sheet.threads(), shared_bytes, stream}, job);
    shares.finish(kDTypeOf<Acc>, stream);
  });
}

}  // namespace gradops::nhwc_conv

// input[c, y, x] = sum over the taps t of outputs (h, w) that read (y, x) of
//                  weight[group of c, t, h, w] * output[c, h, w]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread gathers one input pixel of `Channels` channels, which share each weight. Neighbouring
// threads read neighbouring weights of the same tap, and each weight has one reader in a channel
// block.
template <class T, class W, int Channels>
__global__ void __launch_bounds__(kMaxThreads, 2) gather(const AggregationParams p, int64_t count) {
  using Acc = Accumulator<T>;
  const Axis &rows = p.window.rows, &columns = p.window.columns;
  const int64_t group_size = p.group_size(), blocks = ceil_div(group_size, Channels);
  const int64_t step = p.channel_step() * p.output.stride[3];

  grid_stride(count, [&](int64_t index) {
    const int x = peel(index, columns.input), y = peel(index, rows.input);
    const int z = peel(index, p.depth.input);
    const int64_t first = peel(index, blocks) * Channels, group = peel(index, p.groups());
    const int64_t n = index, channel = p.channel(group, first);
    const int channels = lesser(group_size - first, Channels);

    Sums<Acc, Channels> sums;
    const auto add = [&](const Pixel& pixel, int64_t tap) {
      Acc weight = widen(pixel.in<const W>(p.weight)[tap * p.weight.stride[4]]);
      if (p.normalises()) {
        const Acc* const norm = pixel.in<const Acc>(p.norms);
        weight = Norm<Acc>{norm[0], norm[p.norms.stride[4]]}.probability(weight);
      }
      const T* output =
          p.output.at<const T>(n, pixel.slice, pixel.phase, channel, pixel.h, pixel.w);
#pragma unroll
      for (int c = 0; c < Channels; ++c, output += step) {
        if (c < channels) sums.run[c] += weight * widen(*output);
      }
      sums.next();
    };
    p.for_each_slice_reading(z, [&](int slice, int a) {
      const int layer = p.depth.stored(p.depth_of(slice), a);
      rows.for_each_reader(y, [&](int h, int i) {
        const int64_t tap_row = p.tap(layer, rows.stored(h, i), 0);
        columns.for_each_reader(x, [&](int w, int j) {
          const int64_t tap = tap_row + columns.stored(w, j);
          for (int phase = 0; phase < p.phases(); ++phase) add({n, group, slice, phase, h, w}, tap);
        });
      });
    });

#pragma unroll
    for (int c = 0; c < Channels; ++c) {
      if (c >= channels) break;
      *p.input.at<T>(n, z, 0, channel + c * p.channel_step(), y, x) = narrow<T>(sums.total(c));
    }
  });
}

}  // namespace

void aggregation_grad_input(const AggregationParams& p, Stream stream) {
  constexpr int kChannels = 8;
  const int64_t count = p.input.numel() / p.group_size() * ceil_div(p.group_size(), kChannels);
  dispatch_types(p, [&]<class T, class W>(T, W) {
    launch(gather<T, W, kChannels>, {ceil_div(count, kMaxThreads), kMaxThreads, 0, stream}, p,
           count);
  });
}

}  // namespace gradops::aggregation

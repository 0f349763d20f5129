// input[c, y, x] = sum over the taps t of outputs (h, w) that read (y, x) of
//                  weight[c mod G, t, h, w] * output[c, h, w]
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
  const int64_t step = p.groups() * p.output.stride[1];

  grid_stride(count, [&](int64_t index) {
    const int x = peel(index, columns.input), y = peel(index, rows.input);
    const int64_t first = peel(index, blocks) * Channels, group = peel(index, p.groups());
    const int64_t n = index, channel = group + first * p.groups();
    const int channels = lesser(group_size - first, Channels);

    Sums<Acc, Channels> sums;
    rows.for_each_reader(y, [&](int h, int i) {
      const W* weights = p.weight.at<const W>(n, group, p.window.tap(i, 0), h);
      const T* outputs = p.output.at<const T>(n, channel, h);
      columns.for_each_reader(x, [&](int w, int j) {
        const Acc weight = widen(weights[j * p.weight.stride[2] + w * p.weight.stride[4]]);
        const T* output = outputs + w * p.output.stride[3];
#pragma unroll
        for (int c = 0; c < Channels; ++c) {
          if (c < channels) sums.run[c] += weight * widen(output[c * step]);
        }
        sums.next();
      });
    });

#pragma unroll
    for (int c = 0; c < Channels; ++c) {
      if (c < channels)
        *p.input.at<T>(n, channel + c * p.groups(), y, x) = narrow<T>(sums.total(c));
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

// weight[g, t, h, w] = sum over the channels c of group g of output[c, h, w] * input[c, tap t of
// (h, w)]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread keeps this many taps' sums while the group's channels pass, so each is written only
// once.
constexpr int kTaps = 9;

template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, 1)
    correlate(const AggregationParams p, const Tiling tiling, int64_t tiles) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size(), taps = p.window.taps();
  const int width = p.window.columns.kernel;

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Place place(p, tiling, tile);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    Acc y[Channels];
    int next_i = 0, next_j = 0;
    for (int64_t tap = 0; tap < taps; tap += kTaps) {
      const int count = lesser(taps - tap, kTaps), first_i = next_i, first_j = next_j;
      Sums<Acc, kTaps> sums;
      for (int64_t first = 0; first < group_size; first += Channels) {
        // A group that fits one patch is loaded once for all its taps.
        if (tap == 0 || group_size > Channels) {
          patch.load(first, group_size);
#pragma unroll
          for (int c = 0; c < Channels; ++c) {
            const int64_t channel = place.group + (first + c) * p.groups();
            y[c] = place.active && first + c < group_size
                       ? widen(*p.output.at<const T>(place.n, channel, place.h(), place.w()))
                       : 0;
          }
        }
        if (!place.active) continue;

        next_i = first_i, next_j = first_j;
#pragma unroll
        for (int t = 0; t < kTaps; ++t) {
          if (t >= count) break;
          Acc x[Channels], dot = 0;
          patch.read(next_i, next_j, x);
#pragma unroll
          for (int c = 0; c < Channels; ++c) dot += y[c] * x[c];
          sums.run[t] += dot;
          if (++next_j == width) next_j = 0, ++next_i;
        }
        sums.next();
      }

#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (t >= count || !place.active) break;
        *p.weight.at<W>(place.n, place.group, tap + t, place.h(), place.w()) =
            narrow<W>(sums.total(t));
      }
    }
  }
}

}  // namespace

void aggregation_grad_weight(const AggregationParams& p, Stream stream) {
  launch_tiled(p, stream,
               []<class T, class W, class Channels, class Staged>(T, W, Channels, Staged) {
                 return &correlate<T, W, Channels::value, Staged::value>;
               });
}

}  // namespace gradops::aggregation

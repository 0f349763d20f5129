// weight[g, t, p] = sum over the channels c of group g of output[c, p] * input[c, tap t of p]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread keeps this many taps' sums while the group's channels pass, so each is written once.
constexpr int kTaps = 9;

// Calls f(a, i, j, sum) for each tap of the thread's pixel, if it has one.
template <class T, int Channels, bool Staged, class F>
__device__ __forceinline__ void for_each_sum(const AggregationParams& p, const Place& place,
                                             int phase, Patch<T, Channels, Staged>& patch, F&& f) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size(), taps = p.window.taps();
  const int width = p.window.columns.kernel;
  Acc y[Channels];
  for (int a = 0; a < p.depth.kernel; ++a) {
    int first_i = 0, first_j = 0;
    for (int64_t tap = 0; tap < taps; tap += kTaps) {
      const int count = lesser(taps - tap, kTaps);
      Sums<Acc, kTaps> sums;
      for (int64_t first = 0; first < group_size; first += Channels) {
        patch.load(first, group_size, a);
        if (!place.active) continue;
        // A group that fits one patch is loaded once for all its taps.
        if (tap == 0 || group_size > Channels) {
#pragma unroll
          for (int c = 0; c < Channels; ++c) {
            y[c] = first + c < group_size ? widen(*place.output<const T>(p, phase, first + c)) : 0;
          }
        }

        int i = first_i, j = first_j;
#pragma unroll
        for (int t = 0; t < kTaps; ++t) {
          if (t >= count) break;
          Acc x[Channels], dot = 0;
          patch.read(i, j, x);
#pragma unroll
          for (int c = 0; c < Channels; ++c) dot += y[c] * x[c];
          sums.run[t] += dot;
          if (++j == width) j = 0, ++i;
        }
        sums.next();
      }

#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (t >= count || !place.active) break;
        f(a, first_i, first_j, sums.total(t));
        if (++first_j == width) first_j = 0, ++first_i;
      }
    }
  }
}

// A logit's gradient is its probability, times how far that one's gradient is above the mean. The
// sums are made twice, first for that mean, since 16-bit weights could not hold them in between.
template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, 1)
    correlate(const AggregationParams p, const Tiling tiling, int64_t tiles) {
  using Acc = Accumulator<T>;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Place place(p, tiling, tile);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    const TapOrder order(p, place.slice, place.h(), place.w());
    for (int phase = 0; phase < p.phases(); ++phase) {
      const Pixel pixel = place.pixel(phase);
      const auto norm = p.normalises() && place.active ? find_norm<W>(p, pixel) : Norm<Acc>{};
      Sums<Acc> mean;
      for (int passes_left = p.normalises(); passes_left >= 0; --passes_left) {
        for_each_sum(p, place, phase, patch, [&](int a, int i, int j, Acc sum) {
          const int64_t tap = order.stored(a, i, j);
          if (p.normalises()) {
            const W logit = pixel.in<const W>(p.logits)[tap * p.logits.stride[4]];
            sum = norm.probability(widen(logit)) * (passes_left ? sum : sum - mean.total());
          }
          if (passes_left) return mean.add(sum);
          pixel.in<W>(p.weight)[tap * p.weight.stride[4]] = narrow<W>(sum);
        });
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

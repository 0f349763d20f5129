// output[c, h, w] = sum over taps t of weight[group of c, t, h, w] * input[c, tap t of (h, w)]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// Adds one layer of the window, whose patch has been loaded.
template <class W, class T, int Channels, bool Staged, class Acc>
__device__ __forceinline__ void add_layer(Sums<Acc, Channels>& sums, const AggregationParams& p,
                                          const Pixel& pixel, const Norm<Acc>& norm, int layer,
                                          const Patch<T, Channels, Staged>& patch) {
  const TapOrder order(p, pixel.slice, pixel.h, pixel.w);
  const W* const weights = pixel.in<const W>(p.weight);
  for (Tap tap; tap.row < p.window.rows.kernel;) {
    W batch[kBatch] = {};
    Tap ahead = tap;
#pragma unroll
    for (int t = 0; t < kBatch; ++t, ahead.advance(p.window)) {
      if (ahead.row >= p.window.rows.kernel) continue;
      batch[t] = weights[order.stored(layer, ahead.row, ahead.column) * p.weight.stride[4]];
    }
#pragma unroll
    for (int t = 0; t < kBatch; ++t, tap.advance(p.window)) {
      if (tap.row >= p.window.rows.kernel) break;
      Acc weight = widen(batch[t]), x[Channels];
      if (p.normalises()) weight = norm.probability(weight);
      patch.read(tap, x);
#pragma unroll
      for (int c = 0; c < Channels; ++c) sums.run[c] += weight * x[c];
    }
    sums.next(kBatch);
  }
}

// A block takes `Channels` of the group's channels, so each weight that it loads serves them all.
template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 1 : 2)
    aggregate(const __grid_constant__ AggregationParams p, const Tiling tiling, int64_t blocks) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size();

  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const Place place(p, tiling, block);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    const int64_t first = place.part * Channels;
    for (int phase = 0; phase < p.phases(); ++phase) {
      const Pixel pixel = place.pixel(phase);
      const auto norm = p.normalises() && place.active ? find_norm<W>(p, pixel) : Norm<Acc>{};
      Sums<Acc, Channels> sums;
      for (int layer = 0; layer < p.depth.kernel; ++layer) {
        patch.load(first, group_size, layer);
        if (place.active) add_layer<W>(sums, p, pixel, norm, layer, patch);
      }
#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        if (!place.active || first + c >= group_size) break;
        *place.output<T>(p, phase, first + c) = narrow<T>(sums.total(c));
      }
    }
  }
}

}  // namespace

void aggregation(const AggregationParams& p, Stream stream) {
  launch_tiled(
      p, stream, [&](int channels) { return ceil_div(p.group_size(), channels); },
      []<class T, class W, class Channels, class Staged>(T, W, Channels, Staged) {
        return &aggregate<T, W, Channels::value, Staged::value>;
      });
}

}  // namespace gradops::aggregation

// output[c, h, w] = sum over taps t of weight[c mod G, t, h, w] * input[c, tap t of (h, w)]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread keeps `Channels` sums, so each weight that it loads serves them all.
template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, 2)
    aggregate(const AggregationParams p, const Tiling tiling, int64_t tiles) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size();
  const int height = p.window.rows.kernel, width = p.window.columns.kernel;

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Place place(p, tiling, tile);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    for (int64_t first = 0; first < group_size; first += Channels) {
      patch.load(first, group_size);
      if (!place.active) continue;

      Sums<Acc, Channels> sums;
      const W* weight = p.weight.at<const W>(place.n, place.group, 0, place.h(), place.w());
      for (int i = 0; i < height; ++i) {
        // Unrolled, so that several weights are in flight.
#pragma unroll 4
        for (int j = 0; j < width; ++j, weight += p.weight.stride[2]) {
          const Acc w = widen(*weight);
          Acc x[Channels];
          patch.read(i, j, x);
#pragma unroll
          for (int c = 0; c < Channels; ++c) sums.run[c] += w * x[c];
          sums.next();
        }
      }

#pragma unroll
      for (int c = 0; c < Channels; ++c) {
        if (first + c >= group_size) break;
        const int64_t channel = place.group + (first + c) * p.groups();
        *p.output.at<T>(place.n, channel, place.h(), place.w()) = narrow<T>(sums.total(c));
      }
    }
  }
}

}  // namespace

void aggregation(const AggregationParams& p, Stream stream) {
  launch_tiled(p, stream,
               []<class T, class W, class Channels, class Staged>(T, W, Channels, Staged) {
                 return &aggregate<T, W, Channels::value, Staged::value>;
               });
}

}  // namespace gradops::aggregation

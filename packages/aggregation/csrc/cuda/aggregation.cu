// output[c, h, w] = sum over taps t of weight[group of c, t, h, w] * input[c, tap t of (h, w)]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread keeps `Channels` sums, so each weight that it loads serves them all.
template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 1 : 2)
    aggregate(const AggregationParams p, const Tiling tiling, int64_t tiles) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size();
  const int height = p.window.rows.kernel, width = p.window.columns.kernel;

  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Place place(p, tiling, tile);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    const TapOrder order(p, place.slice, place.h(), place.w());
    Norm<Acc> norm{};
    for (int64_t first = 0; first < group_size; first += Channels) {
      for (int phase = 0; phase < p.phases(); ++phase) {
        if (p.normalises() && place.active && (first == 0 || p.phases() > 1)) {
          norm = find_norm<W>(p, place.pixel(phase));
        }
        const W* const weights = place.pixel(phase).in<const W>(p.weight);
        Sums<Acc, Channels> sums;
        for (int a = 0; a < p.depth.kernel; ++a) {
          patch.load(first, group_size, a);
          for (int i = 0; place.active && i < height; ++i) {
            // Unrolled, so that several weights are in flight.
#pragma unroll 2
            for (int j = 0; j < width; ++j) {
              Acc w = widen(weights[order.stored(a, i, j) * p.weight.stride[4]]), x[Channels];
              if (p.normalises()) w = norm.probability(w);
              patch.read(i, j, x);
#pragma unroll
              for (int c = 0; c < Channels; ++c) sums.run[c] += w * x[c];
              sums.next();
            }
          }
        }

#pragma unroll
        for (int c = 0; c < Channels; ++c) {
          if (!place.active || first + c >= group_size) break;
          *place.output<T>(p, phase, first + c) = narrow<T>(sums.total(c));
        }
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

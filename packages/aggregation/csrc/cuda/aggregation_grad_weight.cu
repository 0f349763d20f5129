// weight[g, t, p] = sum over the channels c of group g of output[c, p] * input[c, tap t of p]
#include "tiling.cuh"

namespace gradops::aggregation {
namespace {

// A thread keeps the sums of a batch of taps while the group's channels pass. If those take several
// patches, the batches share none, and each may as well have a block. A softmax needs them all.
int64_t blocks_per_phase(const AggregationParams& p, int channels) {
  return p.group_size() > channels && !p.normalises() ? ceil_div(p.window.taps(), kBatch) : 1;
}

// Calls f(layer, first tap, count, sums) for every `step`-th batch from `first_batch` on, if the
// thread has a pixel.
template <class T, int Channels, bool Staged, class F>
__device__ __forceinline__ void for_each_batch(const AggregationParams& p, const Place& place,
                                               int phase, int64_t first_batch, int64_t step,
                                               Patch<T, Channels, Staged>& patch, F&& f) {
  using Acc = Accumulator<T>;
  const int64_t group_size = p.group_size(), taps = p.window.taps();
  Acc y[Channels] = {};
  for (int layer = 0; layer < p.depth.kernel; ++layer) {
    for (int64_t index = first_batch * kBatch; index < taps; index += step * kBatch) {
      int64_t row = index;
      const int column = peel(row, p.window.columns.kernel), count = lesser(taps - index, kBatch);
      Sums<Acc, kBatch> sums;
      for (int64_t first = 0; first < group_size; first += Channels) {
        // A group that fits one patch is loaded once for all its taps.
        if (place.active && (index == 0 || group_size > Channels)) {
          const T* output = place.output<const T>(p, phase, first);
#pragma unroll
          for (int c = 0; c < Channels; ++c) {
            const int64_t offset = c * p.channel_step() * p.output.stride[3];
            y[c] = first + c < group_size ? widen(output[offset]) : 0;
          }
        }
        patch.load(first, group_size, layer);
        if (!place.active) continue;

        Tap tap{int(row), column};
#pragma unroll
        for (int t = 0; t < kBatch; ++t, tap.advance(p.window)) {
          if (t >= count) break;
          Acc x[Channels], dot = 0;
          patch.read(tap, x);
#pragma unroll
          for (int c = 0; c < Channels; ++c) dot += y[c] * x[c];
          sums.run[t] += dot;
        }
        sums.next();
      }
      if (place.active) f(layer, Tap{int(row), column}, count, sums);
    }
  }
}

// A logit's gradient is its probability, times how far that one's gradient is above the mean. The
// sums are made twice, first for that mean, since 16-bit weights could not hold them in between.
template <class T, class W, int Channels, bool Staged>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 || !Staged ? 1 : 2)
    correlate(const __grid_constant__ AggregationParams p, const Tiling tiling, int64_t blocks) {
  using Acc = Accumulator<T>;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const Place place(p, tiling, block);
    Patch<T, Channels, Staged> patch(p, tiling, place);
    const TapOrder order(p, place.slice, place.h(), place.w());
    int64_t first_batch = place.part;
    const Pixel pixel = place.pixel(peel(first_batch, p.phases()));
    const auto norm = p.normalises() && place.active ? find_norm<W>(p, pixel) : Norm<Acc>{};
    Sums<Acc> mean;
#pragma unroll 1
    for (int passes_left = p.normalises(); passes_left >= 0; --passes_left) {
      const auto finish = [&](int layer, Tap tap, int count, const Sums<Acc, kBatch>& sums) {
        const W* const logits = p.normalises() ? pixel.in<const W>(p.logits) : nullptr;
        W* const weights = pixel.in<W>(p.weight);
#pragma unroll
        for (int t = 0; t < kBatch; ++t, tap.advance(p.window)) {
          if (t >= count) break;
          const int64_t stored = order.stored(layer, tap.row, tap.column);
          Acc sum = sums.total(t);
          if (logits) {
            const Acc probability = norm.probability(widen(logits[stored * p.logits.stride[4]]));
            sum = probability * (passes_left ? sum : sum - mean.total());
          }
          passes_left ? mean.add(sum) : void(weights[stored * p.weight.stride[4]] = narrow<W>(sum));
        }
      };
      for_each_batch(p, place, pixel.phase, first_batch, tiling.parts / p.phases(), patch, finish);
    }
  }
}

}  // namespace

void aggregation_grad_weight(const AggregationParams& p, Stream stream) {
  launch_tiled(
      p, stream, [&](int channels) { return p.phases() * blocks_per_phase(p, channels); },
      []<class T, class W, class Channels, class Staged>(T, W, Channels, Staged) {
        return &correlate<T, W, Channels::value, Staged::value>;
      });
}

}  // namespace gradops::aggregation

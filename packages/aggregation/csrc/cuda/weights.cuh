// One output pixel's weights, as its window takes them.
#pragma once

#include <gradops/core/sum.h>

#include <cfloat>
#include <cmath>

#include "../params.h"

namespace gradops::aggregation {

// The weights that a thread loads before it uses any. Each is read once, from far away, so one at a
// time they would keep it waiting.
inline constexpr int kBatch = 9;

template <class T>
struct Norm {
  T largest, reciprocal;

  __device__ T exponential(T logit) const {
    if constexpr (sizeof(T) == 4)
      return expf(logit - largest);
    else
      return exp(logit - largest);
  }

  __device__ T probability(T logit) const { return exponential(logit) * reciprocal; }
};

struct Pixel {
  int64_t n, group;
  int slice, phase, h, w;

  // Its first tap in the weight, the logits or the norms.
  template <class T>
  __device__ T* in(const View<7>& taps) const {
    return taps.at<T>(n, group, slice, phase, 0, h, w);
  }
};

template <class W, class Acc = Accumulator<W>>
__device__ Norm<Acc> find_norm(const AggregationParams& p, const Pixel& pixel) {
  const W* const logits = pixel.in<const W>(p.logits);
  const int64_t stride = p.logits.stride[4];
  Norm<Acc> norm{Acc(sizeof(Acc) == 4 ? -FLT_MAX : -DBL_MAX), 1};
  const auto for_each_batch = [&](auto&& f) {
#pragma unroll 1
    for (int64_t first = 0; first < p.taps(); first += kBatch) {
      Acc batch[kBatch];
#pragma unroll
      for (int t = 0; t < kBatch; ++t) {
        batch[t] = first + t < p.taps() ? widen(logits[(first + t) * stride]) : -INFINITY;
      }
      f(batch);
    }
  };
  for_each_batch([&](const Acc(&batch)[kBatch]) {
#pragma unroll
    for (int t = 0; t < kBatch; ++t) {
      if (batch[t] > norm.largest) norm.largest = batch[t];
    }
  });
  Sums<Acc> sum;
  for_each_batch([&](const Acc(&batch)[kBatch]) {
#pragma unroll
    for (int t = 0; t < kBatch; ++t) sum.run[0] += norm.exponential(batch[t]);
    sum.next(kBatch);
  });
  if (sum.total() != 0) norm.reciprocal = 1 / sum.total();
  if (p.norms.data) {
    Acc* const kept = pixel.in<Acc>(p.norms);
    kept[0] = norm.largest, kept[p.norms.stride[4]] = norm.reciprocal;
  }
  return norm;
}

// A tap of one layer of a window.
struct Tap {
  int row = 0, column = 0;

  __device__ void advance(const Window& window) {
    if (++column == window.columns.kernel) column = 0, ++row;
  }
};

// Where a pixel's weights are stored, for a window that may have shifted.
class TapOrder {
 public:
  __device__ TapOrder(const AggregationParams& p, int slice, int h, int w)
      : p_(p),
        depth_(p.depth.rotation(p.depth_of(slice))),
        rows_(p.window.rows.rotation(h)),
        columns_(p.window.columns.rotation(w)) {}

  __device__ int64_t stored(int a, int i, int j) const {
    return p_.tap(p_.depth.rotated(a, depth_), p_.window.rows.rotated(i, rows_),
                  p_.window.columns.rotated(j, columns_));
  }

 private:
  const AggregationParams& p_;
  int depth_, rows_, columns_;
};

}  // namespace gradops::aggregation

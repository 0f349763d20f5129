// The softmax over the taps of one row of outputs. Exponentials take long enough to hide a fetch
// from memory, so each calls meanwhile(tap, column).
#pragma once

#include <gradops/core/sum.h>
#include <gradops/cpu/exp.h>

namespace gradops::aggregation {

using namespace cpu;

// (taps, width), with contiguous rows. One that is written has room for whole vectors.
template <class Acc>
struct Sheet {
  Acc* data;
  int64_t taps, width, pitch;

  GRADOPS_INLINE Acc* at(int64_t tap, int64_t w) const { return data + tap * pitch + w; }
};

// A row of `AggregationParams::norms`, or null.
template <class Acc>
struct Norms {
  Acc *largest, *reciprocal;
};

// Of x <= 0.
template <class V>
GRADOPS_INLINE V exponential(V x) {
  const auto [scale, excess] = exp_parts(x);
  return x < -kLargestExponent<Lane<V>> ? V{} : scale * excess + scale;
}

// From logits to probabilities, perhaps in place. It writes the norms.
template <class Acc, class F>
[[gnu::noinline]] void softmax(const Sheet<Acc> logits, const Sheet<Acc> to, const Norms<Acc> norms,
                               const F meanwhile) {
  using V = Vec<Acc>;
  for_each_vector<V>(to.width, [&](int64_t w, auto lanes) GRADOPS_INLINE_LAMBDA {
    V largest = std::numeric_limits<Acc>::lowest() - V{};
    for (int64_t tap = 0; tap < to.taps; ++tap) {
      const V logit = lanes.load(logits.at(tap, w));
      largest = logit > largest ? logit : largest;
      store(to.at(tap, w), logit);
    }
    V sum{};
    for (int64_t first = 0; first < to.taps; first += kTermsPerRun) {
      V run{};
      for (int64_t tap = first; tap < lesser(first + kTermsPerRun, to.taps); ++tap) {
        const V e = exponential(load<V>(to.at(tap, w)) - largest);
        meanwhile(tap, w), store(to.at(tap, w), e), run += e;
      }
      sum += run;
    }
    const V reciprocal = 1 / (sum == 0 ? 1 - V{} : sum);
    for (int64_t tap = 0; tap < to.taps; ++tap)
      store(to.at(tap, w), load<V>(to.at(tap, w)) * reciprocal);
    if (norms.largest)
      lanes.store(norms.largest + w, largest), lanes.store(norms.reciprocal + w, reciprocal);
  });
}

// The same for some of the taps, whose norms are known.
template <class Acc, class F>
GRADOPS_INLINE void apply_norms(const Sheet<Acc> logits, const Sheet<Acc> to,
                                const Norms<Acc> norms, const F meanwhile) {
  using V = Vec<Acc>;
  for_each_vector<V>(to.width, [&](int64_t w, auto lanes) GRADOPS_INLINE_LAMBDA {
    const V largest = lanes.load(norms.largest + w), reciprocal = lanes.load(norms.reciprocal + w);
    for (int64_t tap = 0; tap < to.taps; ++tap) {
      meanwhile(tap, w);
      store(to.at(tap, w), exponential(lanes.load(logits.at(tap, w)) - largest) * reciprocal);
    }
  });
}

// A logit's gradient is its probability, times how far that one's gradient is above the mean. Calls
// put(tap, column, lanes, the logits' gradient).
template <class Acc, class F>
GRADOPS_INLINE void softmax_gradient(const Sheet<Acc> probabilities, const Sheet<Acc> grad,
                                     F&& put) {
  using V = Vec<Acc>;
  for_each_vector<V>(grad.width, [&](int64_t w, auto lanes) GRADOPS_INLINE_LAMBDA {
    const auto p = [&](int64_t tap)
                       GRADOPS_INLINE_LAMBDA { return load<V>(probabilities.at(tap, w)); };
    Sums<V> mean;
    for (int64_t tap = 0; tap < grad.taps; ++tap) mean.add(p(tap) * lanes.load(grad.at(tap, w)));
    for (int64_t tap = 0; tap < grad.taps; ++tap) {
      put(tap, w, lanes, p(tap) * (lanes.load(grad.at(tap, w)) - mean.total()));
    }
  });
}

}  // namespace gradops::aggregation

// In a forward pass, each result is the dot product of two contiguous rows, so the lanes run along
// the terms. The microkernel keeps a vector of partial sums for a few units of a few samples. In a
// backward pass, a result is a weighted sum of the weight's rows, which stream by a few at a time.
#include "weight_in_place.h"

namespace gradops::rnn {
namespace {

template <class T>
constexpr int kUnits = lesser(4, cpu::kLanes<cpu::Vec<T>>);
constexpr int kSamples = cpu::kVectorRegisters == 32 ? 6 : 2;

// `weights` are the units' rows, and `ahead` is the distance to the rows to prefetch.
template <int Samples, class T, class S, int Units>
GRADOPS_INLINE void microkernel(const S* const (&weights)[Units], int64_t terms, int64_t ahead,
                                const T* a, const cpu::Row* rows, cpu::Vec<T, Units> bias, T* c) {
  using V = cpu::Vec<T>;
  const T* samples[Samples];
  V sums[Samples][Units];
  cpu::unroll<Samples>([&](auto m) GRADOPS_INLINE_LAMBDA {
    samples[m] = cpu::opaque(a + rows[m].a);
    cpu::unroll<Units>([&](auto u) GRADOPS_INLINE_LAMBDA { sums[m][u] = V{}; });
  });
  cpu::for_each_vector_split<V>(terms, [&](int64_t term, auto lanes) GRADOPS_INLINE_LAMBDA {
    V w[Units];
    cpu::unroll<Units>([&](auto u) GRADOPS_INLINE_LAMBDA {
      w[u] = cpu::in_register(lanes.load(weights[u] + term));
    });
    if (ahead)
      cpu::unroll<Units>([&](auto u) GRADOPS_INLINE_LAMBDA {
        cpu::prefetch(weights[0], ahead + term * Units + u * cpu::kLanes<V>);
      });
    cpu::unroll<Samples>([&](auto m) GRADOPS_INLINE_LAMBDA {
      const V x = cpu::in_register(lanes.load(samples[m] + term));
      cpu::unroll<Units>([&](auto u) GRADOPS_INLINE_LAMBDA { sums[m][u] += x * w[u]; });
    });
  });
  cpu::unroll<Samples>([&](auto m) GRADOPS_INLINE_LAMBDA {
    cpu::store(c + rows[m].c, cpu::lane_sums(sums[m]) + bias);
  });
}

// c[row.c + n] = a[row.a] . weight[n] + bias[n], and zeros up to a multiple of kAlign.
template <class T, class S>
void multiply_rows(const View<2>& weight, const View<1>& bias, const T* a,
                   std::span<const cpu::Row> rows, T* c) {
  constexpr int kCount = kUnits<T>;
  const int64_t units = weight.size[0], terms = weight.size[1], stride = weight.stride[0];
  for (int64_t first = 0; first < units; first += kCount) {
    const S* weights[kCount];
    cpu::Vec<T, kCount> offsets{};
    cpu::unroll<kCount>([&](auto u) GRADOPS_INLINE_LAMBDA {
      const int64_t unit = lesser(first + u, units - 1);
      weights[u] = cpu::opaque(weight.at<S>(unit));
      if (bias.data) offsets[u()] = widen(*bias.at<S>(unit));
    });
    cpu::for_each_block<kSamples, kSamples - kSamples / 3, 2, 1>(
        rows.size(), [&](auto samples, int64_t row) GRADOPS_INLINE_LAMBDA {
          microkernel<samples>(weights, terms, row ? 0 : kCount * stride, a, &rows[row], offsets,
                               c + first);
        });
  }
  for (const cpu::Row& row : units % kAlign ? rows : rows.first(0)) {
    std::fill(c + row.c + units, c + row.c + round_up(units, kAlign), 0);
  }
}

// c[row.c + n] += the sum over k of a[row.a + k] * weight[k][n].
template <class T, class S>
void add_weighted_rows(const View<2>& weight, const T* a, std::span<const cpu::Row> rows, T* c) {
  using V = cpu::Vec<T>;
  const int64_t stride = weight.stride[0];
  cpu::for_each_block<8, 2, 1>(weight.size[0], [&]<int Terms>(Int<Terms>, int64_t first) {
    const cpu::Pointers<const S, Terms> weights(weight.at<S>(first), stride);
    cpu::for_each_vector_split<V>(weight.size[1], [&](int64_t n, auto lanes) GRADOPS_INLINE_LAMBDA {
      V w[Terms];
      cpu::unroll<Terms>([&](auto k)
                             GRADOPS_INLINE_LAMBDA { w[k] = lanes.load(weights.at[k] + n); });
      for (const cpu::Row& row : rows) {
        const T* const factors = a + row.a + first;
        T* const sums = c + row.c + n;
        V sum{};
        cpu::unroll<Terms>([&](auto k) GRADOPS_INLINE_LAMBDA { sum += factors[k] * w[k]; });
        cpu::store(sums, cpu::load<V>(sums) + sum);
      }
    });
  });
}

}  // namespace

InPlace weights_in_place(const Layer& layer, bool is_backward) {
  for (const Weights& each : std::span(layer.weights, layer.directions)) {
    for (const View<2>& weight : {each.input, each.recurrent, each.projection}) {
      if (weight.data && weight.stride[1] != 1) return InPlace::kNone;
    }
  }
  // Dot products are a fifth slower than the packed product. That matches the cost of packing at
  // about so many rows, and packing costs more once the weights overflow the cache.
  const int64_t bytes =
      layer.gates() * layer.hidden * layer.outputs * size_of(accumulator_of(layer.dtype));
  const int64_t most_rows = bytes <= 2 * cpu::kL2Bytes ? 32 : is_backward ? 48 : 96;
  if (layer.schedule.rows() <= most_rows) return InPlace::kAll;

  // A step of a row or two waits for its weights, which packing would widen from 16 bits. With few
  // registers, the packed product would also wait on the latency of its few sums.
  const bool is_thin = layer.schedule.batch() <= 2 && layer.outputs >= 128;
  const bool gains = size_of(layer.dtype) == 2 || cpu::kVectorRegisters < 32;
  return is_thin && gains && !is_backward ? InPlace::kRecurrent : InPlace::kNone;
}

template <class T>
void WeightInPlace<T>::multiply(const T* a, std::span<const cpu::Row> rows, T* c, int64_t index,
                                int64_t splits) const {
  const Columns part = Columns::split(columns.valid, index, splits);
  dispatch_within<T>(weight.dtype, [&]<class S>(S) {
    for (int gate = 0; gate < gates; ++gate) {
      const int64_t first = gate * (weight.size[0] / gates) + columns.begin + part.begin;
      multiply_rows<T, S>(weight.slice(0, first, part.valid), bias.slice(0, first, part.valid), a,
                          rows, c + gate * columns.padded + part.begin);
    }
  });
}

template <class T>
void BackwardWeightInPlace<T>::multiply_columns(const T* a, std::span<const cpu::Row> rows, T* c,
                                                Columns columns, WriteMode mode) const {
  for (const cpu::Row& row : mode.accumulate ? rows.first(0) : rows) {
    std::fill_n(c + row.c + columns.begin, columns.padded, 0);
  }
  const int64_t size = weight.size[0] / gates;
  const View<2> part = weight.slice(1, columns.begin, columns.valid);
  dispatch_within<T>(weight.dtype, [&]<class S>(S) {
    for (int gate = 0; gate < gates; ++gate) {
      add_weighted_rows<T, S>(part.slice(0, gate * size, size), a + gate * round_up(size, kAlign),
                              rows, c + columns.begin);
    }
  });
}

template class BackwardWeightInPlace<float>;
template class BackwardWeightInPlace<double>;
template class WeightInPlace<float>;
template class WeightInPlace<double>;

}  // namespace gradops::rnn

// The passes of params.h. A task is a run of pixels, and vectors run along their channels.
#include <gradops/core/relu.h>
#include <gradops/cpu/column_sums.h>

#include "../params.h"

namespace gradops::nhwc_conv {
namespace {

constexpr int64_t kRunPixels = kTermsPerRun;

int64_t workers_for(const View<4>& features) { return cpu::workers_for(features.numel() / 4); }

// Calls f(worker, run), where run(features) gives that tensor's (pixels, channels) of a task.
template <class F>
void for_each_run(const View<4>& shape, F&& f) {
  const int64_t height = shape.size[1], width = shape.size[2], runs = ceil_div(width, kRunPixels);
  const int64_t tasks = shape.size[0] * height * runs;
  cpu::parallel_for(workers_for(shape), tasks, [&](int64_t worker, int64_t task) {
    const int64_t row = task / runs, first = task % runs * kRunPixels;
    f(worker, [&](const View<4>& features) {
      return features[row / height][row % height].slice(0, first,
                                                        lesser(kRunPixels, width - first));
    });
  });
}

// Calls f(lanes, pixel, channel, that channel among the padded ones) for each vector.
template <class V, class F>
GRADOPS_INLINE void for_each_vector(int64_t pixels, const Channels channels, F f) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    for (int64_t group = 0; group < channels.groups; ++group) {
      cpu::for_each_vector_split<V>(
          channels.real, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
            f(lanes, pixel, group * channels.real + k, group * channels.padded + k);
          });
    }
  }
}

// A run's pixels of one tensor, or the one row of a per-channel one. It is small enough for
// registers, and if `Dense`, so is the code that reads it.
template <class T, bool Dense>
class Sheet {
 public:
  Sheet(const View<2>& view)
      : data_(view.at<T>()), down_(view.stride[0]), across_(view.stride[1]) {}
  Sheet(const View<1>& view) : data_(view.at<T>()), down_(0), across_(view.stride[0]) {}

  explicit operator bool() const { return data_; }

  template <class V>
  GRADOPS_INLINE V load(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel) const {
    const T* const row = data_ + pixel * down_;
    return Dense ? lanes.load(row + channel) : lanes.load(row + channel * across_, across_);
  }

  template <class V>
  GRADOPS_INLINE void store(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel, V value) const {
    lanes.store(data_ + pixel * down_ + channel, value);
  }

 private:
  T* data_;
  int64_t down_, across_;
};

// Calls f(T{}, whether the channels of all these are adjacent).
template <class F, int... Ranks>
void dispatch_sheets(DType dtype, F&& f, const View<Ranks>&... views) {
  const bool dense = ((!views.data || views.stride[Ranks - 1] == 1) && ...);
  dispatch(dtype,
           [&]<class T>(T) { dense ? f(T{}, std::true_type{}) : f(T{}, std::false_type{}); });
}

template <class T, bool Dense>
void finish_as(const FinishParams& p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  for_each_run(p.y, [&](int64_t, auto run) {
    const Sheet<T, Dense> sums = run(p.sums), residual = run(p.residual), y = run(p.y);
    const Sheet<Acc, Dense> scale = p.scale, bias = p.bias;
    const bool rectifies = p.relu;
    const auto finish_vector = [=](auto lanes, int64_t pixel, int64_t k, int64_t padded)
                                   GRADOPS_INLINE_LAMBDA {
                                     V value = sums.load(lanes, pixel, padded);
                                     if (scale) value *= scale.load(lanes, 0, k);
                                     if (bias) value += bias.load(lanes, 0, k);
                                     if (residual) value += residual.load(lanes, pixel, k);
                                     y.store(lanes, pixel, k, rectifies ? relu(value) : value);
                                   };
    for_each_vector<V>(run(p.y).size[0], p.channels, finish_vector);
  });
}

template <class T, bool Dense>
void gate_as(const GateParams& p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const int64_t channels = p.grad_output.size[3], workers = workers_for(p.grad_output);
  const int64_t summed = p.grad_bias.data ? channels : 0;
  const cpu::ColumnSums bias_sums(workers, summed);
  const cpu::Scratch<Acc> tiles(workers, kRunPixels * summed);

  for_each_run(p.grad_output, [&](int64_t worker, auto run) {
    const int64_t pixels = run(p.grad_output).size[0];
    if (const View<2> sums = run(p.grad_sums); sums.data && sums.size[1] > channels) {
      memset(sums.data, 0, sums.numel() * sizeof(T));
    }
    const Sheet<T, Dense> dy = run(p.grad_output), y = run(p.y);
    const Sheet<T, Dense> sums = run(p.grad_sums), residual = run(p.grad_residual);
    const Sheet<Acc, Dense> scale = p.scale;
    Acc* const tile = summed ? tiles[worker] : nullptr;
    const auto gate_vector = [=](auto lanes, int64_t pixel, int64_t k,
                                 int64_t padded) GRADOPS_INLINE_LAMBDA {
      V value = dy.load(lanes, pixel, k);
      if (y) value = gated(value, y.load(lanes, pixel, k));
      if (tile) lanes.store(tile + pixel * channels + k, value);
      if (residual) residual.store(lanes, pixel, k, value);
      if (sums) sums.store(lanes, pixel, padded, scale ? value * scale.load(lanes, 0, k) : value);
    };
    for_each_vector<V>(pixels, p.channels, gate_vector);
    bias_sums.add(worker, 0, summed, tile, pixels, channels);
  });
  for (int64_t k = 0; k < summed; ++k) *p.grad_bias.at<Acc>(k) = bias_sums.total(k);
}

}  // namespace

void finish(const FinishParams& p, Stream) {
  const auto run = [&]<class T>(T, auto dense) { finish_as<T, dense>(p); };
  dispatch_sheets(p.y.dtype, run, p.sums, p.residual, p.scale, p.bias);
}

void gate(const GateParams& p, Stream) {
  const auto run = [&]<class T>(T, auto dense) { gate_as<T, dense>(p); };
  dispatch_sheets(p.grad_output.dtype, run, p.grad_output, p.y, p.scale);
}

}  // namespace gradops::nhwc_conv

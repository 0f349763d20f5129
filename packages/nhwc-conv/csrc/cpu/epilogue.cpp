// The epilogue and its backward pass (params.h) on the CPU. A task takes a tile of adjacent pixels
// through the whole pass, with vectors along their channels.
#include <gradops/core/relu.h>
#include <gradops/cpu/column_sums.h>

#include <algorithm>
#include <vector>

#include "../params.h"
#include "pixel_tiles.h"

namespace gradops::nhwc_conv {
namespace {

int64_t workers_for(const View<4>& features) { return cpu::workers_for(features.numel() / 4); }

// The most pixels in a tile. Few pixels make smaller tiles, so that each worker gets as many. So do
// many workers, since each keeps a tile in scratch for the bias's gradient.
int64_t tile_pixels(const View<4>& shape) {
  const int64_t workers = workers_for(shape),
                pixels = shape.size[0] * shape.size[1] * shape.size[2];
  const int64_t bytes = cpu::scratch_per_worker(workers, shape.numel() * size_of(shape.dtype) / 2);
  const int64_t fitting = bytes / greater(shape.size[3] * size_of(accumulator_of(shape.dtype)), 1);
  return even_part(greater(ceil_div(pixels, workers), 1),
                   std::clamp<int64_t>(fitting, 8, kTermsPerRun));
}

// Calls f(worker, tile_of) for each task, where tile_of(features) returns the task's (pixels,
// channels) of a tensor.
template <class F>
void for_each_tile(const View<4>& shape, F&& f) {
  const int64_t height = shape.size[1], width = shape.size[2], pixels = tile_pixels(shape);
  const int64_t tiles = ceil_div(width, pixels);
  const int64_t tasks = shape.size[0] * height * tiles;
  cpu::parallel_for(workers_for(shape), tasks, [&](int64_t worker, int64_t task) {
    const int64_t row = task / tiles, first = task % tiles * pixels;
    f(worker, [&](const View<4>& features) {
      return features[row / height][row % height].slice(0, first, lesser(pixels, width - first));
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

// A (pixels, channels) tile of a tensor, or a per-channel tensor as a single row. It is
// small enough to stay in registers. If `Dense`, the channels are adjacent, and loads need
// no code for strides.
template <class T, bool Dense>
class PixelMatrix {
 public:
  PixelMatrix(const View<2>& view)
      : data_(view.at<T>()), pixel_stride_(view.stride[0]), channel_stride_(view.stride[1]) {}
  PixelMatrix(const View<1>& view)
      : data_(view.at<T>()), pixel_stride_(0), channel_stride_(view.stride[0]) {}

  explicit operator bool() const { return data_; }

  template <class V>
  GRADOPS_INLINE V load(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel) const {
    const T* const row = data_ + pixel * pixel_stride_;
    return Dense ? lanes.load(row + channel)
                 : lanes.load(row + channel * channel_stride_, channel_stride_);
  }

  template <class V>
  GRADOPS_INLINE void store(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel, V value) const {
    lanes.store(data_ + pixel * pixel_stride_ + channel, value);
  }

 private:
  T* data_;
  int64_t pixel_stride_, channel_stride_;
};

// Calls f(T{}, dense), where `dense` is true_type if the channels of all the views are adjacent.
template <class F, int... Ranks>
void dispatch_dense(DType dtype, F&& f, const View<Ranks>&... views) {
  const bool dense = ((!views.data || views.stride[Ranks - 1] == 1) && ...);
  dispatch(dtype, [&]<class T>(T) {
    if (dense) {
      f(T{}, std::true_type{});
    } else {
      f(T{}, std::false_type{});
    }
  });
}

// Takes several narrow pixels for one, so that their channels fill whole vectors. It rewrites the
// views in place, and holds the per-channel vectors, which it repeats to match.
template <class Acc>
class Folding {
 public:
  template <class... Others>
  Folding(Channels& channels, std::initializer_list<View<1>*> vectors, View<4>& first,
          Others&... others)
      : fold(channels.real == channels.padded
                 ? pixels_to_fold({1, first.size[2], 1, first.size[3]}, {first, others...})
                 : 1) {
    if (fold == 1) return;
    const int64_t narrow = first.size[3], wide = fold * narrow;
    repeats_.resize(vectors.size() * wide);
    Acc* row = repeats_.data();
    for (View<1>* vector : vectors) {
      if (!vector->data) continue;
      for (int64_t k = 0; k < wide; ++k) row[k] = *vector->at<Acc>(k % narrow);
      *vector = {row, vector->dtype, {wide}, {1}};
      row += wide;
    }
    for (View<4>* features : {&first, &others...}) *features = folded(*features, fold);
    channels = {1, wide, wide};
  }

  const int64_t fold;

 private:
  std::vector<Acc> repeats_;
};

template <class T, bool Dense>
void epilogue_as(EpilogueParams p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const Folding<Acc> folding(p.channels, {&p.scale, &p.bias}, p.y, p.sums, p.residual);
  for_each_tile(p.y, [&](int64_t, auto tile_of) {
    const PixelMatrix<T, Dense> sums = tile_of(p.sums), residual = tile_of(p.residual);
    const PixelMatrix<T, Dense> y = tile_of(p.y);
    const PixelMatrix<Acc, Dense> scale = p.scale, bias = p.bias;
    const bool has_relu = p.relu;
    const int64_t pixels = tile_of(p.y).size[0];
    const auto apply = [=](auto lanes, int64_t pixel, auto k, auto padded) GRADOPS_INLINE_LAMBDA {
      V value = sums.load(lanes, pixel, padded);
      if (scale) value *= scale.load(lanes, 0, k);
      if (bias) value += bias.load(lanes, 0, k);
      if (residual) value += residual.load(lanes, pixel, k);
      y.store(lanes, pixel, k, has_relu ? relu(value) : value);
    };
    for_each_vector<V>(pixels, p.channels, apply);
  });
}

template <class T, bool Dense>
void epilogue_backward_as(EpilogueBackwardParams p) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const Folding<Acc> folding(p.channels, {&p.scale}, p.grad_output, p.y, p.grad_sums,
                             p.grad_residual);
  const int64_t channels = p.grad_output.size[3], workers = workers_for(p.grad_output);
  const int64_t summed = p.grad_bias.data ? channels : 0;
  const cpu::ColumnSums bias_sums(workers, summed);
  const cpu::Scratch<Acc> scratch(workers, tile_pixels(p.grad_output) * summed);

  for_each_tile(p.grad_output, [&](int64_t worker, auto tile_of) {
    const int64_t pixels = tile_of(p.grad_output).size[0];
    if (const View<2> sums = tile_of(p.grad_sums); sums.data && sums.size[1] > channels) {
      memset(sums.data, 0, sums.numel() * sizeof(T));
    }
    const PixelMatrix<T, Dense> dy = tile_of(p.grad_output), y = tile_of(p.y);
    const PixelMatrix<T, Dense> sums = tile_of(p.grad_sums), residual = tile_of(p.grad_residual);
    const PixelMatrix<Acc, Dense> scale = p.scale;
    Acc* const tile = summed ? scratch[worker] : nullptr;
    const auto apply = [=](auto lanes, int64_t pixel, auto k, auto padded) GRADOPS_INLINE_LAMBDA {
      V value = dy.load(lanes, pixel, k);
      if (y) value = relu_backward(value, y.load(lanes, pixel, k));
      if (tile) lanes.store(tile + pixel * channels + k, value);
      if (residual) residual.store(lanes, pixel, k, value);
      if (sums) sums.store(lanes, pixel, padded, scale ? value * scale.load(lanes, 0, k) : value);
    };
    for_each_vector<V>(pixels, p.channels, apply);
    bias_sums.add(worker, 0, summed, tile, pixels, channels);
  });
  const int64_t biases = summed / folding.fold;
  cpu::parallel_for(cpu::workers_for(2. * workers * summed), biases, [&](int64_t, int64_t k) {
    double total = 0;
    for (int64_t column = k; column < summed; column += biases) total += bias_sums.total(column);
    *p.grad_bias.at<Acc>(k) = total;
  });
}

}  // namespace

void epilogue(const EpilogueParams& p, Stream) {
  const auto run = [&]<class T>(T, auto dense) { epilogue_as<T, dense>(p); };
  dispatch_dense(p.y.dtype, run, p.sums, p.residual, p.scale, p.bias);
}

void epilogue_backward(const EpilogueBackwardParams& p, Stream) {
  const auto run = [&]<class T>(T, auto dense) { epilogue_backward_as<T, dense>(p); };
  dispatch_dense(p.grad_output.dtype, run, p.grad_output, p.y, p.scale);
}

}  // namespace gradops::nhwc_conv

// A whole layer on the CPU:  y = relu(scale * convolution(x, weight) + bias + residual).
// Views are as in params.h. Those without data still have their shapes.
#pragma once

#include <gradops/conv/problem.h>

#include "../params.h"

namespace gradops::nhwc_conv {

struct Tensors {
  View<4> x;
  View<4> weight;  // (K, R, S, C / groups)
  View<1> bias, scale;
  View<4> residual, y;
};

struct Layer {
  conv::Convolution geometry;  // Its axes and groups.
  Tensors tensors;
  bool relu;
};

// As the shared engine takes it: (N, C, 1, H, W).
inline View<5> channels_second(const View<4>& view) {
  const int64_t *const size = view.size, *const stride = view.stride;
  return {view.data,
          view.dtype,
          {size[0], size[3], 1, size[1], size[2]},
          {stride[0], stride[3], 1, stride[1], stride[2]}};
}

// Writes y.
void forward(const Layer& layer);

// Writes x: the transposed convolution of y, plus the bias, which is then x's.
void transposed(const Layer& layer);

// Reads `grads.y`, and writes the others that have data. They are contiguous.
void backward(const Layer& layer, const Tensors& grads);

}  // namespace gradops::nhwc_conv

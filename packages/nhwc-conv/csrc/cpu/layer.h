// A whole layer on the CPU:  y = relu(scale * convolution(x, weight) + bias + residual).
// Views are as in params.h. Those without data still have their shapes.
#pragma once

#include <gradops/conv/fusion.h>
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
  conv::Convolution geometry;  // Only its axes and groups are set.
  Tensors tensors;
  bool relu;
  const conv::Prologue* prologue = nullptr;
};

// Writes y.
void forward(const Layer& layer);

// Writes x: the transposed convolution of y, plus the bias, which is then x's.
void transposed(const Layer& layer);

// Reads `grads.y`, and writes the other gradients that have data, which must be contiguous.
void backward(const Layer& layer, const Tensors& grads);

}  // namespace gradops::nhwc_conv

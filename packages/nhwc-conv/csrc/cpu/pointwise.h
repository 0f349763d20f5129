// 1x1 layers whose weights stay in a cache, as those of heads do. Memory is their limit, so a
// task takes a short run of pixels through every step, in place: x is read once each way.
#pragma once

#include "layer.h"

namespace gradops::nhwc_conv::pointwise {

// For the forward pass, `grads` has no data.
bool suits(const Layer& layer, const Tensors& grads);

void forward(const Layer& layer);

// The weight's gradient is the unscaled one, and the scale's is left out.
void backward(const Layer& layer, const Tensors& grads);

}  // namespace gradops::nhwc_conv::pointwise

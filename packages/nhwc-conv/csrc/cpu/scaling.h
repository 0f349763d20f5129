// The scale's part in the backward pass. With `unscaled` the weight's gradient at a scale of 1,
//
//   grad_weight[k] = scale[k] * unscaled[k]        grad_scale[k] = weight[k] . unscaled[k]
//
// so a trainable scale needs no saved convolution, and a scale of zero still has its gradient.
#pragma once

#include "layer.h"

namespace gradops::nhwc_conv {

// `unscaled` is contiguous, in the accumulator's type, and may be `grads.weight` itself.
void apply_scale(const View<4>& unscaled, const Tensors& tensors, const Tensors& grads);

}  // namespace gradops::nhwc_conv

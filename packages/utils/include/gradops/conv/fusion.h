// What a fused layer adds to a convolution:  output = relu(scale * convolution + bias + residual).
#pragma once

#include <gradops/core/activation.h>
#include <gradops/core/view.h>

namespace gradops::conv {

// Replaces the input with activation((input - centre) * scale + shift) as it is packed, so that
// this never goes to memory. Zero padding stays zero. The input must be float32, dense and
// channels-last: an element's address then gives its channel.
struct Prologue {
  const float* input;
  int64_t channels;
  const float *centre, *scale, *shift;
  Activation activation;
  float negative_slope;
};

// Any view may have no data. Those of one dimension are per channel, in the accumulator's type, and
// the others have the shape and dtype of the output.
struct Fusion {
  // The output and the input gradient fold the scale into the weights as they pack them.
  View<1> scale{};

  // The output's epilogue applies these two in registers.
  View<5> residual{};
  bool relu = false;

  // The layer's saved output, for both gradients. Where it is not positive, they read the output's
  // gradient as zero.
  View<5> relu_output{};

  // The weight gradient writes this too, if the batch is one set.
  View<1> grad_bias{};

  // For the output and the weight gradient, which read the input.
  const Prologue* prologue = nullptr;

  bool is_plain() const {
    return !prologue && !scale.data && !residual.data && !relu && !relu_output.data &&
           !grad_bias.data;
  }
};

}  // namespace gradops::conv

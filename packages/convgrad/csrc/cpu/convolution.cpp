// On the CPU, the shared engine computes every convolution but the narrow 1-D depthwise ones.
#include <gradops/conv/engine.h>

#include "../as_depthwise1d.h"

namespace gradops::convgrad {
namespace {

// The engine's sliding windows are faster with more taps, or on shorter or transposed rows.
bool suits_depthwise1d(const Convolution& p) {
  return is_depthwise1d(p) && p.taps() <= 4 && p.pixels() >= 256 && p.input.stride[4] == 1 &&
         p.output.stride[4] == 1;
}

// The backward pass has more tiles to widen, so in 16 bits the engine is as fast.
bool suits_depthwise1d_backward(const Convolution& p) {
  return suits_depthwise1d(p) && size_of(p.output.dtype) > 2 && !p.bias.data;
}

}  // namespace

bool folds_padding(const Convolution&) { return false; }

void output(const FeaturesParams& p, Stream stream) {
  if (suits_depthwise1d(p.convolution)) {
    depthwise1d_forward(as_depthwise1d(p.convolution, false), stream);
  } else {
    conv::write_output(p.convolution);
  }
}

void grad_input(const FeaturesParams& p, Stream stream) {
  if (suits_depthwise1d_backward(p.convolution)) {
    depthwise1d_gradients(&p, nullptr, stream);
  } else {
    conv::write_input(p.convolution);
  }
}

void grad_weight(const GradWeightParams& p, Stream stream) {
  if (p.norms.data) {
    conv::write_weight_norms(p.convolution, p.norms);
  } else if (p.convolution.sets == 1 && suits_depthwise1d_backward(p.convolution)) {
    depthwise1d_gradients(nullptr, &p, stream);
  } else {
    conv::write_weight(p.convolution);
  }
}

void gradients(const GradientsParams& p, Stream stream) {
  const Convolution &of_input = p.of_input.convolution, &of_weight = p.of_weight.convolution;
  if (suits_depthwise1d_backward(of_input) && suits_depthwise1d_backward(of_weight)) {
    depthwise1d_gradients(&p.of_input, &p.of_weight, stream);
  } else if (is_channels_last(of_input.input) && conv::has_fused_backward(of_input, {})) {
    Convolution layer = of_input;
    layer.input = of_weight.input;
    conv::write_gradients(layer, {}, {.input = of_input.input, .weight = of_weight.weight});
  } else {
    grad_input(p.of_input, stream);
    grad_weight(p.of_weight, stream);
  }
}

}  // namespace gradops::convgrad

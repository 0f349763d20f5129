// Chooses among the engine's four families of kernels.
#include <gradops/conv/engine.h>

#include "dead_taps.h"
#include "general.h"
#include "planes.h"
#include "pointwise.h"
#include "pointwise_planes.h"
#include "streamed.h"

namespace gradops::conv {

void write_output(const Convolution& whole, const Fusion& all) {
  const Convolution p = without_dead_taps(whole);
  const Fusion fusion{
      .scale = all.scale, .residual = all.residual, .relu = all.relu, .prologue = all.prologue};
  if (fusion.is_plain() && planes::suits_features(p)) {
    planes::write_features(p, false);
  } else if (const auto algorithm = streamed::algorithm_of(p, fusion.scale.data, false)) {
    streamed::write_features(p, fusion, false, *algorithm);
  } else if (fusion.is_plain() && pointwise::suits_planes(p, false)) {
    pointwise::write_planes(p, false);
  } else if (pointwise::suits_output(p, fusion)) {
    pointwise::write_output(p, fusion);
  } else {
    general::write_features(p, fusion, false);
  }
}

void write_input(const Convolution& whole, const Fusion& all) {
  const Convolution p = without_dead_taps(whole);
  const Fusion fusion{.scale = all.scale, .relu_output = all.relu_output};
  if (fusion.is_plain() && planes::suits_features(p)) {
    planes::write_features(p, true);
  } else if (const auto algorithm = streamed::algorithm_of(p, fusion.scale.data, true)) {
    streamed::write_features(p, fusion, true, *algorithm);
  } else if (fusion.is_plain() && pointwise::suits_planes(p, true)) {
    pointwise::write_planes(p, true);
  } else if (pointwise::suits_input(p, fusion)) {
    pointwise::write_gradients(p, fusion, {.input = p.input});
  } else {
    general::write_features(p, fusion, true);
  }
}

void write_weight(const Convolution& whole, const Fusion& fusion) {
  const Convolution p = without_dead_taps(whole);
  if (p.taps() < whole.taps()) clear_weight(whole.weight);
  if (fusion.is_plain() && planes::suits_weights(p)) {
    planes::write_weights(p, {});
  } else if (pointwise::suits_weight(p, fusion)) {
    pointwise::write_gradients(p, fusion, {.weight = p.weight, .bias = fusion.grad_bias});
  } else {
    general::write_weight(p, fusion);
  }
}

void write_weight_norms(const Convolution& whole, const View<1>& norms) {
  const Convolution p = without_dead_taps(whole);
  if (planes::suits_weights(p)) {
    planes::write_weights(p, norms);
  } else {
    general::write_weight_norms(p, norms);
  }
}

Algorithm algorithm_of(const Convolution& whole, bool scaled, bool transposed) {
  const Convolution p = without_dead_taps(whole);
  if (const auto algorithm = streamed::algorithm_of(p, scaled, transposed)) return *algorithm;
  return suits_winograd(p, transposed) ? Algorithm::kWinograd : Algorithm::kDirect;
}

bool has_fused_backward(const Convolution& p, const Fusion& fusion) {
  return pointwise::applies(p, fusion);
}

// A gradient joins the shared pass only if that computes it exactly as a pass of its own would.
void write_gradients(const Convolution& p, const Fusion& fusion, Gradients gradients) {
  Convolution for_input = p, for_weight = p;
  for_input.input = gradients.input;
  for_weight.weight = gradients.weight;
  if (gradients.input.data && (streamed::algorithm_of(for_input, fusion.scale.data, true) ||
                               !pointwise::suits_input(for_input, fusion))) {
    write_input(for_input, fusion);
    gradients.input.data = nullptr;
  }
  // The bias is summed tile by tile in float64, so a float64 total shows where the tiles were cut.
  const bool would_change_bias = gradients.bias.data && gradients.bias.dtype == DType::kFloat64 &&
                                 !pointwise::input_shares_tiles(p, fusion);
  if (gradients.weight.data &&
      (!pointwise::suits_weight(for_weight, fusion) || would_change_bias)) {
    write_weight(for_weight, fusion);
    gradients.weight.data = nullptr;
  }
  if (gradients.any()) pointwise::write_gradients(p, fusion, gradients);
}

}  // namespace gradops::conv

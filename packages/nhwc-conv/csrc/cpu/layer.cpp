// Maps a layer's passes onto the shared convolution engine.
#include "layer.h"

#include <gradops/conv/engine.h>
#include <gradops/cpu/runtime.h>

#include "scaling.h"

namespace gradops::nhwc_conv {
namespace {

// Views (N, H, W, C) as the engine takes it: (N, C, 1, H, W).
View<5> channels_second(const View<4>& view) {
  const int64_t *const size = view.size, *const stride = view.stride;
  return {view.data,
          view.dtype,
          {size[0], size[3], 1, size[1], size[2]},
          {stride[0], stride[3], 1, stride[1], stride[2]}};
}

conv::Convolution convolution(const Layer& layer, const View<4>& x, const View<4>& weight,
                              const View<4>& y, const View<1>& bias = {}) {
  conv::Convolution p = layer.geometry;
  p.input = channels_second(x);
  p.weight = channels_second(weight);
  p.output = channels_second(y);
  p.bias = bias;
  return p;
}

// Writes the gradients of the bias and the residual.
void write_epilogue_gradients(const View<4>& y, const Tensors& grads) {
  const int64_t channels = y.size[3];
  EpilogueBackwardParams p{};
  p.channels = {1, channels, channels};
  p.grad_output = grads.y;
  p.y = y;
  p.grad_bias = grads.bias;
  p.grad_residual = grads.residual;
  join_rows({&p.grad_output, &p.y, &p.grad_residual});
  epilogue_backward(p, nullptr);
}

// Like `backward`, but the weight's gradient is the unscaled one.
void write_gradients(const Layer& layer, Tensors grads) {
  const Tensors& t = layer.tensors;
  const conv::Convolution whole = convolution(layer, t.x, t.weight, grads.y);
  conv::Fusion fusion{
      .scale = t.scale, .relu_output = channels_second(t.y), .prologue = layer.prologue};
  if (conv::has_fused_backward(whole, fusion)) {
    conv::write_gradients(whole, fusion,
                          {.input = channels_second(grads.x),
                           .weight = channels_second(grads.weight),
                           .bias = grads.bias,
                           .residual = channels_second(grads.residual)});
    return;
  }

  // The weight gradient can sum the bias's on its way. It adds in another order than the epilogue's
  // pass, which only a float64 total would show, so in float64 the bias always takes that pass.
  const bool bias_joins_weight = grads.weight.data && grads.y.dtype != DType::kFloat64;
  if (grads.residual.data || (grads.bias.data && !bias_joins_weight)) {
    write_epilogue_gradients(t.y, grads);
  } else {
    fusion.grad_bias = grads.bias;
  }
  // The residual's gradient is the output's with the ReLU's mask applied, so the
  // others can read it.
  if (grads.residual.data) {
    grads.y = grads.residual;
    fusion.relu_output.data = nullptr;
  }
  if (grads.weight.data) conv::write_weight(convolution(layer, t.x, grads.weight, grads.y), fusion);
  if (grads.x.data) conv::write_input(convolution(layer, grads.x, t.weight, grads.y), fusion);
}

}  // namespace

void forward(const Layer& layer) {
  const Tensors& t = layer.tensors;
  conv::write_output(convolution(layer, t.x, t.weight, t.y, t.bias),
                     {.scale = t.scale,
                      .residual = channels_second(t.residual),
                      .relu = layer.relu,
                      .prologue = layer.prologue});
}

void transposed(const Layer& layer) {
  const Tensors& t = layer.tensors;
  conv::write_input(convolution(layer, t.x, t.weight, t.y, t.bias));
}

void backward(const Layer& layer, const Tensors& grads) {
  const bool is_scaled = grads.scale.data || (grads.weight.data && layer.tensors.scale.data);
  if (!is_scaled) {
    write_gradients(layer, grads);
    return;
  }

  const int64_t* const size = grads.weight.size;
  const DType dtype = accumulator_of(grads.y.dtype);
  const bool in_place = grads.weight.data && grads.weight.dtype == dtype;
  const cpu::Scratch<char> scratch(1, in_place ? 0 : grads.weight.numel() * size_of(dtype));
  Tensors unscaled = grads;
  unscaled.weight = {in_place ? grads.weight.data : scratch[0],
                     dtype,
                     {size[0], size[1], size[2], size[3]},
                     {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1}};
  write_gradients(layer, unscaled);
  apply_scale(unscaled.weight, layer.tensors, grads);
}

}  // namespace gradops::nhwc_conv

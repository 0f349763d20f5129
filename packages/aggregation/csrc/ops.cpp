// The ops that _ops.py defines: each checks its arguments, allocates, and calls a kernel.
#include <gradops/torch/device.h>
#include <gradops/torch/padding.h>
#include <gradops/torch/tensor.h>

#include <string>
#include <tuple>

#include "params.h"

namespace gradops::aggregation {
namespace {

void check_pair(Sizes pair, const char* name, int least) {
  check_list(pair, name, 2, least, kMaxSide);
}

Window make_window(Sizes map, Sizes kernel_size, Sizes stride, Sizes padding, Sizes dilation,
                   const std::string& pad_mode) {
  check_pair(map, "the input's height and width", 0);
  check_pair(kernel_size, "kernel_size", 1);
  check_pair(stride, "stride", 1);
  check_pair(padding, "padding", 0);
  check_pair(dilation, "dilation", 1);
  const PadMode mode = parse_pad_mode(pad_mode, "pad_mode");

  const auto make_axis = [&](int dim) {
    const auto at = [&](Sizes pair) { return int(pair[dim]); };
    Axis axis{at(map), 0, at(kernel_size), at(stride), at(padding), at(dilation), mode};
    const int64_t least_input = mode == PadMode::kReflect     ? axis.padding + 1
                                : mode == PadMode::kCircular  ? axis.padding
                                : mode == PadMode::kReplicate ? 1
                                                              : 0;
    check(axis.input >= least_input, pad_mode, " padding ", padding, " is too large for a map of ",
          map);
    const int64_t padded = map[dim] + 2 * padding[dim], slack = padded - axis.span(1);
    check(padded <= kMaxSide, "a padded side must be at most ", kMaxSide, ", but the map is ", map,
          " and padding is ", padding);
    check(slack >= 0, "kernel_size ", kernel_size, " with dilation ", dilation,
          " does not fit a map of ", map, " with padding ", padding);
    axis.output = slack / axis.stride + 1;
    return axis;
  };
  return {make_axis(0), make_axis(1)};
}

Sizes map_of(const View<4>& features) { return {features.size + 2, 2}; }

// Views a tensor that must be (batch, channels, K, L) as (batch, channels, K, Ho, Wo).
View<5> view_taps(const Tensor& tensor, const char* name, int64_t batch, int64_t channels,
                  const Window& window) {
  check_shape(tensor, name, {batch, channels, window.taps(), window.pixels()});
  const View<4> flat = view_of<4>(tensor, name);
  const int64_t height = window.rows.output, width = window.columns.output, step = flat.stride[3];
  return {flat.data,
          flat.dtype,
          {batch, channels, window.taps(), height, width},
          {flat.stride[0], flat.stride[1], flat.stride[2], width * step, step}};
}

void check_groups(int64_t groups, int64_t channels) {
  check(groups > 0 ? channels % groups == 0 : groups == 0 && channels == 0,
        "weight's channels must divide the input's ", channels, ", but are ", groups);
}

void check_weight_dtype(ScalarType weight, ScalarType features) {
  check(weight == features || (weight == ScalarType::Float && features != ScalarType::Double),
        "weight must be ", toString(features), " like the features, or Float beside 16-bit ones, ",
        "but is ", toString(weight));
}

View<5> view_weight(const Tensor& weight, const Tensor& features, const char* features_name,
                    const Window& window) {
  const int64_t groups = view_of<4>(weight, "weight").size[1];
  check_same_device(weight, "weight", features, features_name);
  check_weight_dtype(weight.scalar_type(), features.scalar_type());
  check_groups(groups, features.size(1));
  return view_taps(weight, "weight", features.size(0), groups, window);
}

Tensor aggregation_op(Tensor input, Tensor weight, Sizes kernel_size, Sizes stride, Sizes padding,
                      Sizes dilation, std::string pad_mode, bool channels_last) {
  const View<4> x = view_of<4>(input, "input");
  const Window window = make_window(map_of(x), kernel_size, stride, padding, dilation, pad_mode);
  const View<5> w = view_weight(weight, input, "input", window);

  Tensor output = empty({x.size[0], x.size[1], window.rows.output, window.columns.output},
                        input.scalar_type(), input, channels_last);
  const View<4> y = view_of<4>(output, "output");
  if (y.numel()) run(aggregation, {window, x, w, y}, input);
  return output;
}

Tensor aggregation_grad_input_op(Tensor grad_output, Tensor weight, Sizes map, Sizes kernel_size,
                                 Sizes stride, Sizes padding, Sizes dilation, std::string pad_mode,
                                 bool channels_last) {
  const View<4> dy = view_of<4>(grad_output, "grad_output");
  const Window window = make_window(map, kernel_size, stride, padding, dilation, pad_mode);
  check_shape(grad_output, "grad_output",
              {dy.size[0], dy.size[1], window.rows.output, window.columns.output});
  const View<5> w = view_weight(weight, grad_output, "grad_output", window);

  Tensor grad_input = empty({dy.size[0], dy.size[1], map[0], map[1]}, grad_output.scalar_type(),
                            grad_output, channels_last);
  const View<4> dx = view_of<4>(grad_input, "grad_input");
  if (dx.numel()) run(aggregation_grad_input, {window, dx, w, dy}, grad_output);
  return grad_input;
}

Tensor aggregation_grad_weight_op(Tensor grad_output, Tensor input, int64_t groups,
                                  ScalarType dtype, Sizes kernel_size, Sizes stride, Sizes padding,
                                  Sizes dilation, std::string pad_mode) {
  const View<4> dy = view_of<4>(grad_output, "grad_output"), x = view_of<4>(input, "input");
  const Window window = make_window(map_of(x), kernel_size, stride, padding, dilation, pad_mode);
  check_alike(grad_output, "grad_output", input, "input");
  check_shape(grad_output, "grad_output",
              {x.size[0], x.size[1], window.rows.output, window.columns.output});
  check_weight_dtype(dtype, input.scalar_type());
  check_groups(groups, x.size[1]);

  Tensor grad_weight = empty({x.size[0], groups, window.taps(), window.pixels()}, dtype, input);
  const View<5> dw = view_taps(grad_weight, "grad_weight", x.size[0], groups, window);
  if (dy.numel() == 0) return torch::stable::zero_(grad_weight);
  run(aggregation_grad_weight, {window, x, dw, dy}, input);
  return grad_weight;
}

Tensor subtract(const View<4>& centre, const View<4>& neighbours, const Window& window,
                const Tensor& like, bool channels_last) {
  const int64_t batch = centre.size[0], channels = centre.size[1];
  Tensor output = empty({batch, channels, window.taps(), window.pixels()}, like.scalar_type(), like,
                        channels_last);
  const View<5> y = view_taps(output, "output", batch, channels, window);
  if (y.numel()) run(subtraction, {window, centre, neighbours, y}, like);
  return output;
}

Tensor subtraction_op(Tensor input, Sizes kernel_size, Sizes stride, Sizes padding, Sizes dilation,
                      std::string pad_mode, bool channels_last) {
  const View<4> x = view_of<4>(input, "input");
  const Window window = make_window(map_of(x), kernel_size, stride, padding, dilation, pad_mode);
  return subtract(x, x, window, input, channels_last);
}

Tensor subtraction2_op(Tensor input1, Tensor input2, Sizes kernel_size, Sizes stride, Sizes padding,
                       Sizes dilation, std::string pad_mode, bool channels_last) {
  const View<4> x1 = view_of<4>(input1, "input1"), x2 = view_of<4>(input2, "input2");
  const Window window = make_window(map_of(x1), kernel_size, stride, padding, dilation, pad_mode);
  check_alike(input2, "input2", input1, "input1");
  check_shape(input2, "input2", input1.sizes());
  return subtract(x1, x2, window, input1, channels_last);
}

View<5> view_differences(const Tensor& grad_output, const Window& window) {
  const View<4> flat = view_of<4>(grad_output, "grad_output");
  return view_taps(grad_output, "grad_output", flat.size[0], flat.size[1], window);
}

Tensor subtraction_grad_input_op(Tensor grad_output, Sizes map, Sizes kernel_size, Sizes stride,
                                 Sizes padding, Sizes dilation, std::string pad_mode,
                                 bool channels_last) {
  const Window window = make_window(map, kernel_size, stride, padding, dilation, pad_mode);
  const View<5> dy = view_differences(grad_output, window);

  Tensor grad_input = empty({dy.size[0], dy.size[1], map[0], map[1]}, grad_output.scalar_type(),
                            grad_output, channels_last);
  const View<4> dx = view_of<4>(grad_input, "grad_input");
  if (dx.numel()) run(subtraction_grad_input, {window, dx, dx, dy}, grad_output);
  return grad_input;
}

// A gradient that is not needed comes back with no channels.
std::tuple<Tensor, Tensor> subtraction2_grad_inputs_op(Tensor grad_output, Sizes map, bool needs1,
                                                       bool needs2, Sizes kernel_size, Sizes stride,
                                                       Sizes padding, Sizes dilation,
                                                       std::string pad_mode, bool channels_last) {
  const Window window = make_window(map, kernel_size, stride, padding, dilation, pad_mode);
  const View<5> dy = view_differences(grad_output, window);

  const auto gradient = [&](bool needed) {
    return empty({dy.size[0], needed ? dy.size[1] : 0, map[0], map[1]}, grad_output.scalar_type(),
                 grad_output, channels_last);
  };
  Tensor grad_input1 = gradient(needs1), grad_input2 = gradient(needs2);
  const View<4> dx1 = needs1 ? view_of<4>(grad_input1, "grad_input1") : View<4>{};
  const View<4> dx2 = needs2 ? view_of<4>(grad_input2, "grad_input2") : View<4>{};
  if (dx1.numel() || dx2.numel()) run(subtraction_grad_input, {window, dx1, dx2, dy}, grad_output);
  return {grad_input1, grad_input2};
}

}  // namespace

GRADOPS_LIBRARY_IMPL(aggregation, library) {
  library.impl("aggregation", TORCH_BOX(&aggregation_op));
  library.impl("aggregation_grad_input", TORCH_BOX(&aggregation_grad_input_op));
  library.impl("aggregation_grad_weight", TORCH_BOX(&aggregation_grad_weight_op));
  library.impl("subtraction", TORCH_BOX(&subtraction_op));
  library.impl("subtraction_grad_input", TORCH_BOX(&subtraction_grad_input_op));
  library.impl("subtraction2", TORCH_BOX(&subtraction2_op));
  library.impl("subtraction2_grad_inputs", TORCH_BOX(&subtraction2_grad_inputs_op));
}

}  // namespace gradops::aggregation

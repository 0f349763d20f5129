// The ops that _cpu.py defines: each checks its arguments, allocates, and runs one pass of a layer.
#include <gradops/torch/device.h>
#include <gradops/torch/text.h>

#include <tuple>

#include "cpu_weights.h"

namespace gradops::rnn {
namespace {

using Tensors = std::vector<Tensor>;

View<3> sequences_of(const Tensor& tensor, const char* name) {
  if (tensor.dim() == 3) return view_of<3>(tensor, name);
  const View<2> rows = view_of<2>(tensor, name);
  return {
      rows.data, rows.dtype, {rows.size[0], 1, rows.size[1]}, {rows.stride[0], 0, rows.stride[1]}};
}

States states_of(const Tensor& h, const Optional& c) {
  return {view_of<3>(h, "h"), c && c->dim() == 3 ? view_of<3>(*c, "c") : View<3>{}};
}

Dims layer_dims(const Tensor& input, const Tensor& h, const Optional& c, const std::string& cell) {
  return dims_of(parse_cell(cell), view_of<3>(h, "h").size[0], features_of(input, "input"), h, c);
}

std::vector<int64_t> output_shape(const Tensor& input, const Dims& dims) {
  return with_features(leading_sizes(input, "input"), dims.directions * dims.outputs);
}

// Checks the arguments that the three ops share, and builds their Layer. `h` and `c` are states or
// their gradients.
struct Call {
  Call(const Tensor& input, const Tensor& h, const Optional& c, const Optional& lengths,
       const Optional& batch_sizes, const Optional& resets, const Tensor& reserve,
       const Tensors& weights, const std::string& cell, bool is_forward = false)
      : dims(layer_dims(input, h, c, cell)),
        leading(leading_sizes(input, "input")),
        schedule(schedule_of(leading, h.size(1), lengths, batch_sizes)),
        layer{dims, {}, schedule, nullptr, nullptr} {
    check_alike(input, "input", h, "h");
    check(!resets || (dims.directions == 1 && !batch_sizes), "resets need one direction, unpacked");
    layer.resets = optional_data<bool>(resets, "resets", ScalarType::Bool, leading, h);
    take_weights(layer, weights);

    const int64_t bytes = reserve.defined() ? reserve.numel() : 0;
    void* const data = optional_data(reserve, "reserve", ScalarType::Byte, {bytes}, h);
    if (bytes == 0 && is_forward) return;
    const int64_t element = size_of(accumulator_of(dims.dtype));
    const int64_t row = dims.directions * RowLayout(dims).width * element;
    check(bytes / row >= schedule.rows() && reinterpret_cast<uintptr_t>(data) % element == 0,
          "reserve must be aligned, and have ", schedule.rows(), " rows of ", row, " bytes");
    layer.reserve = data;
    if (is_forward) {
      std::fill(static_cast<char*>(data) + schedule.rows() * row, static_cast<char*>(data) + bytes,
                0);
    }
  }

  View<3> like_output(const Tensor& tensor, const char* name, const Tensor& input) const {
    check_alike(tensor, name, input, "input");
    check_shape(tensor, name, output_shape(input, dims));
    return sequences_of(tensor, name);
  }

  const Dims dims;
  const Sizes leading;
  const Schedule schedule;
  Layer layer;
};

std::tuple<Tensor, Tensor, Tensor> forward_op(Tensor input, Tensor h, Optional c, Optional lengths,
                                              Optional batch_sizes, Optional resets, Tensor reserve,
                                              Tensors weights, Text cell) {
  // Allocate the output first. If it is too large that throws, whereas filling a schedule of that
  // size could get the process killed.
  const Tensor output =
      empty(output_shape(input, layer_dims(input, h, c, cell)), h.scalar_type(), h);
  const Call call(input, h, c, lengths, batch_sizes, resets, reserve, weights, cell, true);
  prefer_huge_pages(reserve);
  const Tensor final_h = new_state(h, h), final_c = new_state(c, h);
  forward(call.layer, sequences_of(input, "input"), states_of(h, c), sequences_of(output, "output"),
          states_of(final_h, final_c));
  return {output, final_h, final_c};
}

std::tuple<Tensor, Tensor, Tensor> backward_data_op(Tensor input, Tensor grad_h, Optional grad_c,
                                                    Optional lengths, Optional batch_sizes,
                                                    Optional resets, Tensor reserve,
                                                    Tensor grad_output, Tensors weights, Text cell,
                                                    bool needs_input, bool needs_state) {
  const Call call(input, grad_h, grad_c, lengths, batch_sizes, resets, reserve, weights, cell);
  const View<3> grads = call.like_output(grad_output, "grad_output", input);
  const Tensor grad_input = new_state(needs_input ? Optional(input) : std::nullopt, input);
  const Tensor initial_h = new_state(needs_state ? Optional(grad_h) : std::nullopt, input);
  const Tensor initial_c = new_state(needs_state ? grad_c : std::nullopt, input);
  backward_data(call.layer, grads, states_of(grad_h, grad_c),
                needs_input ? sequences_of(grad_input, "grad_input") : View<3>{},
                needs_state ? states_of(initial_h, initial_c) : States{});
  return {grad_input, initial_h, initial_c};
}

Tensors backward_weight_op(Tensor input, Tensor h, Optional c, Optional lengths,
                           Optional batch_sizes, Optional resets, Tensor reserve, Optional output,
                           Tensors weights, Text cell, std::vector<bool> needs,
                           std::optional<int64_t> sets) {
  const Call call(input, h, c, lengths, batch_sizes, resets, reserve, weights, cell);
  const int64_t batch = call.schedule.batch();
  check(needs.size() == weights.size(), "needs must have one flag for each weight");
  check(!sets || (*sets > 0 ? batch % *sets == 0 : *sets == batch),
        "sets must divide the batch of ", batch);

  SavedTensors tensors{sequences_of(input, "input"), view_of<3>(h, "h"), {}};
  check(output || has_memory(call.dims.cell), "this cell needs its output");
  if (output) tensors.output = call.like_output(*output, "output", input);

  Tensors results;
  Weights grads[2]{};
  const DType acc_dtype = accumulator_of(call.dims.dtype);
  for_each_weight(
      call.dims, weights.size(), grads,
      [&]<int Rank>(int64_t index, const char*, View<Rank>& view, Sizes shape) {
        std::vector<int64_t> whole(shape.begin(), shape.end());
        if (sets) whole.insert(whole.begin(), *sets);
        if (!needs[index]) whole = {0};
        results.push_back(empty(whole, accumulator_type(acc_dtype), input));
        view = {needs[index] ? results.back().mutable_data_ptr() : nullptr, acc_dtype, {}, {}};
        std::ranges::copy(shape, view.size);
      });
  backward_weight(call.layer, tensors, sets.value_or(1), grads);
  return results;
}

// Returns the number of elements in one direction's row of the reserve.
int64_t row_width_op(Text cell, int64_t hidden, int64_t outputs) {
  check_list({hidden, outputs}, "hidden and outputs", 2, 0, INT32_MAX);
  return RowLayout({parse_cell(cell), DType::kFloat32, 1, 1, hidden, outputs}).width;
}

}  // namespace

GRADOPS_LIBRARY_IMPL(cudnn_rnn, library) {
  library.impl("_cpu_row_width", TORCH_BOX(&row_width_op));
  library.impl("_cpu_forward", TORCH_BOX(&forward_op));
  library.impl("_cpu_backward_data", TORCH_BOX(&backward_data_op));
  library.impl("_cpu_backward_weight", TORCH_BOX(&backward_weight_op));
}

}  // namespace gradops::rnn

// The ops of _recurrence/ops.py: each checks its arguments, allocates, and calls the kernel.
#include <gradops/torch/device.h>

#include <tuple>

#include "operands.h"
#include "recurrence.h"

namespace gradops::prodgrad::recurrence {
namespace {

class ScanCall {
 public:
  // `first` has the shape, the dtype and the device of the output.
  ScanCall(const Tensor& first, const char* name, const Optional& gates, const Optional& initial,
           const Optional& offsets, double gate, int64_t dim, bool reverse)
      : first_(first), name_(name), dim_(dim) {
    check(first.defined(), name, " must be a tensor, but is None");
    check(0 <= dim && dim < first.dim(), "dim must be from 0 to ", first.dim() - 1, ", but is ",
          dim);
    dtype_of(first.scalar_type(), name);
    for (const int64_t size : first.sizes()) dims_.push_back({size, {}});
    p_.reverse = reverse;
    p_.gate = gate;
    if (offsets) {
      check_same_device(*offsets, "offsets", first, name);
      p_.segments = offsets_of(*offsets, first.size(dim));
    }
    if (gates) bind_gates(*gates);
    if (initial) bind_alike(kInitial, *initial, "initial", initial_shape());
  }

  Tensor output() {
    bind(kInputs, first_, name_);
    const Tensor output = result(kOutput, empty_like(first_, first_.scalar_type()));
    compute();
    return output;
  }

  std::tuple<Tensor, Tensor, Tensor> gradients(const Optional& inputs, const Optional& gates,
                                               bool needs_inputs, bool needs_gates,
                                               bool needs_initial) {
    check(!needs_gates || (inputs && gates), "the gradient of gates needs inputs and gates");
    p_.backward = true;
    bind(kOutput, first_, name_);
    if (inputs) bind_alike(kInputs, *inputs, "inputs", first_.sizes());
    if (!needs_gates) p_.data[kInputs] = p_.data[kInitial] = nullptr;

    const ScalarType type = first_.scalar_type();
    const auto none = [&] { return empty({0}, type, first_); };
    const Tensor grad_inputs =
        needs_inputs ? result(kGradInputs, empty_like(inputs ? *inputs : first_, type)) : none();
    const Tensor grad_gates =
        needs_gates ? result(kGradGates, empty_like(*gates, gates->scalar_type())) : none();
    const Tensor grad_initial =
        needs_initial ? result(kGradInitial, empty(initial_shape(), type, first_)) : none();
    p_.gate_count = grad_gates.numel();
    if (needs_inputs || needs_gates || needs_initial) compute();
    return {grad_inputs, grad_gates, grad_initial};
  }

 private:
  std::vector<int64_t> initial_shape() const {
    std::vector<int64_t> shape(first_.sizes().begin(), first_.sizes().end());
    shape[dim_] = p_.is_segmented() ? p_.segments.count : 1;
    return shape;
  }

  void bind_gates(const Tensor& gates) {
    check_same_device(gates, "gates", first_, name_);
    if (gates.scalar_type() != ScalarType::Float || first_.element_size() != 2) {
      check_same_dtype(gates, "gates", first_, name_);
    }
    const auto fits = [](int64_t own, int64_t size) { return own == size || own == 1; };
    check(std::ranges::equal(gates.sizes(), first_.sizes(), fits), "gates must have shape ",
          first_.sizes(), ", or ones in its place, but has shape ", gates.sizes());
    bind(kGates, gates, "gates");
  }

  void bind_alike(Operand operand, const Tensor& tensor, const char* name, Sizes shape) {
    check_alike(tensor, name, first_, name_);
    check_shape(tensor, name, shape);
    bind(operand, tensor, name);
  }

  // Records an operand's data, dtype and strides. The caller has checked its shape.
  void bind(Operand operand, const Tensor& tensor, const char* name) {
    p_.dtype[operand] = dtype_of(tensor.scalar_type(), name);
    p_.data[operand] = data_of(tensor, name);
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t d = 0; d < dims_.size(); ++d)
      dims_[d].stride[operand] = sizes[d] == 1 ? 0 : strides[d];
  }

  Tensor result(Operand operand, Tensor tensor) {
    if (first_.numel() == 0) torch::stable::zero_(tensor);
    bind(operand, tensor, "a result");
    return tensor;
  }

  void compute() {
    p_.steps = dims_[dim_];
    dims_.erase(dims_.begin() + dim_);
    p_.lines = axis_of(first_.numel() ? std::move(dims_) : std::vector<Dim>(1));
    Tensor workspace;
    p_.workspace = workspace_in(workspace, first_);
    run(scan, p_, first_);
  }

  const Tensor& first_;
  const char* name_;
  int64_t dim_;
  std::vector<Dim> dims_;
  Params p_{};
};

Tensor recurrence_op(Tensor inputs, Optional gates, Optional initial, Optional offsets, double gate,
                     int64_t dim, bool reverse) {
  return ScanCall(inputs, "inputs", gates, initial, offsets, gate, dim, reverse).output();
}

std::tuple<Tensor, Tensor, Tensor> recurrence_backward_op(Tensor grad_output, Optional inputs,
                                                          Optional gates, Optional initial,
                                                          Optional offsets, double gate,
                                                          int64_t dim, bool reverse,
                                                          bool needs_inputs, bool needs_gates,
                                                          bool needs_initial) {
  return ScanCall(grad_output, "grad_output", gates, initial, offsets, gate, dim, reverse)
      .gradients(inputs, gates, needs_inputs, needs_gates, needs_initial);
}

}  // namespace

GRADOPS_LIBRARY_IMPL(prodgrad, library) {
  library.impl("recurrence", TORCH_BOX(&recurrence_op));
  library.impl("recurrence_backward", TORCH_BOX(&recurrence_backward_op));
}

}  // namespace gradops::prodgrad::recurrence

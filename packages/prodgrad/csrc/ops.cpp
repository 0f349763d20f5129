// The ops that _ops.py defines: each checks its arguments, allocates, and calls the kernel.
#include <gradops/torch/device.h>
#include <gradops/torch/text.h>

#include <string>

#include "operands.h"
#include "params.h"

namespace gradops::prodgrad {
namespace {

Readout parse_readout(const std::string& name) {
  if (name == "total") return Readout::kTotal;
  if (name == "inclusive") return Readout::kInclusive;
  if (name == "exclusive") return Readout::kExclusive;
  fail("readout must be total, inclusive or exclusive, but is '", name, "'");
}

// Checks the arguments that the two ops share, builds their Params, and runs the kernel.
class ProductCall {
 public:
  ProductCall(const Tensor& input, const Optional& direction, const Optional& offsets, Sizes dims,
              const std::string& readout, bool reverse, bool keepdim)
      : input_(input), reverse_(reverse), keepdim_(keepdim) {
    check(input.defined(), "input must be a tensor, but is None");
    p_.readout = parse_readout(readout);
    p_.directed = direction.has_value();
    check(!reverse || !is_total(), "reverse is only for a cumulative readout");
    check(!keepdim || (is_total() && !offsets), "keepdim is only for a total without offsets");
    read_dims(dims);
    bind(kInput, input, "input");
    if (direction) {
      check_alike(*direction, "direction", input, "input");
      check_shape(*direction, "direction", input.sizes());
      bind(kDirection, *direction, "direction");
    }
    if (offsets) {
      check_same_device(*offsets, "offsets", input, "input");
      check(dims.equals({0}), "offsets cut dimension 0, but dims is ", dims);
      p_.segments = {offsets_of(*offsets, input.size(0), reverse), {}};
      p_.segments.totals.size = p_.segments.count;
    }
  }

  Tensor output(ScalarType type) {
    check_output_dtype(type, "dtype");
    // `cumprod` must end up contiguous, and the CPU's kernels transpose faster than a copy would.
    const bool is_contiguous = is_total() || (input_.is_cpu() && !p_.is_segmented());
    return compute(is_contiguous ? empty(output_shape(), type, input_) : empty_like(input_, type));
  }

  Tensor grad_input(const Optional& grad_output, const Optional& grad_direction) {
    p_.backward = true;
    check(grad_output || is_total(), "a cumulative readout needs grad_output");
    check(!grad_direction || p_.directed, "grad_direction needs direction");
    if (grad_output) bind_gradient(kOutput, *grad_output, "grad_output");
    if (grad_direction) bind_gradient(kGradDirection, *grad_direction, "grad_direction");
    return compute(empty_like(input_, input_.scalar_type()));
  }

 private:
  struct InputDim {
    Dim dim;
    bool is_step;
  };

  bool is_total() const { return p_.readout == Readout::kTotal; }

  void read_dims(Sizes dims) {
    for (const int64_t size : input_.sizes()) dims_.push_back({{size, {}}, false});
    const int64_t rank = dims_.size();
    int64_t min_dim = 0;
    for (const int64_t dim : dims) {
      check(min_dim <= dim && dim < rank, "dims must ascend from 0 to at most ", rank - 1,
            ", but is ", dims);
      dims_[dim].is_step = true;
      min_dim = dim + 1;
    }
    check(is_total() ? !dims.empty() : dims.size() == 1, "dims must name ",
          is_total() ? "a dimension" : "one dimension", ", but is ", dims);
  }

  void check_output_dtype(ScalarType type, const char* name) const {
    const ScalarType own = input_.scalar_type();
    check(type == own || (type == ScalarType::Float && own != ScalarType::Double), name,
          " must be ", toString(own), " like input, or Float beside a 16-bit one, but is ",
          toString(type));
  }

  std::vector<int64_t> output_shape() const {
    std::vector<int64_t> shape;
    for (const InputDim& input_dim : dims_) {
      if (!input_dim.is_step || !is_total()) {
        shape.push_back(input_dim.dim.size);
      } else if (keepdim_ || p_.is_segmented()) {
        shape.push_back(keepdim_ ? 1 : p_.segments.count);
      }
    }
    return shape;
  }

  void bind_gradient(Operand operand, const Tensor& tensor, const char* name) {
    check_same_device(tensor, name, input_, "input");
    check_output_dtype(tensor.scalar_type(), name);
    check_shape(tensor, name, output_shape());
    bind(operand, tensor, name);
  }

  // Records an operand's data, dtype and strides. The caller has checked its shape.
  void bind(Operand operand, const Tensor& tensor, const char* name) {
    p_.dtype[operand] = dtype_of(tensor.scalar_type(), name);
    char* data = static_cast<char*>(data_of(tensor, name));
    const int64_t* stride = tensor.strides().data();
    for (auto& [dim, is_step] : dims_) {
      if (is_step && p_.is_total(operand)) {
        if (keepdim_ || p_.is_segmented()) p_.segments.totals.stride[operand] = *stride++;
      } else if (is_step && reverse_ && tensor.numel()) {
        data += (dim.size - 1) * *stride * size_of(p_.dtype[operand]);
        dim.stride[operand] = -*stride++;
      } else {
        dim.stride[operand] = *stride++;
      }
    }
    p_.data[operand] = data;
  }

  Tensor compute(Tensor result) {
    if (input_.numel() == 0 && !p_.is_segmented()) {
      return torch::stable::fill_(result, p_.empty_result());
    }
    bind(p_.result(), result, "the result");
    std::vector<Dim> lines, steps;
    for (const auto& [dim, is_step] : dims_) (is_step ? steps : lines).push_back(dim);
    // With no result to write, the backend only checks the offsets.
    p_.lines = axis_of(result.numel() ? std::move(lines) : std::vector<Dim>(1));
    p_.steps = axis_of(std::move(steps));

    const int64_t bytes = workspace_bytes(p_);
    const Optional workspace = bytes ? empty({bytes}, ScalarType::Byte, input_) : Optional{};
    run(multiply, {p_, workspace ? workspace->mutable_data_ptr() : nullptr}, input_);
    return result;
  }

  const Tensor& input_;
  bool reverse_, keepdim_;
  std::vector<InputDim> dims_;
  Params p_{};
};

Tensor product_op(Tensor input, Optional direction, Optional offsets, Sizes dims, Text readout,
                  bool reverse, bool keepdim, ScalarType dtype) {
  return ProductCall(input, direction, offsets, dims, readout, reverse, keepdim).output(dtype);
}

Tensor product_backward_op(Tensor input, Optional direction, Optional offsets, Optional grad_output,
                           Optional grad_direction, Sizes dims, Text readout, bool reverse,
                           bool keepdim) {
  return ProductCall(input, direction, offsets, dims, readout, reverse, keepdim)
      .grad_input(grad_output, grad_direction);
}

}  // namespace

GRADOPS_LIBRARY_IMPL(prodgrad, library) {
  library.impl("product", TORCH_BOX(&product_op));
  library.impl("product_backward", TORCH_BOX(&product_backward_op));
}

}  // namespace gradops::prodgrad

"""The native engine: the kernels behind csrc/ops.cpp, bound as `gradops_utils.conv.aten` binds.

In a build without kernels for the device, ATen stands in. It keeps one long running sum, so
only in float64 is it as accurate as the kernels.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradops_utils import Extension
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.aten import Kernel
from gradops_utils.conv.padding import grad_input_through_padding
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.routing import Router

extension = Extension("convgrad")
router = Router(extension)

_STEPS = "int[] stride, int[] padding, int[] dilation, int groups"


def output(problem: Problem) -> Kernel:
    options = *problem.geometry, problem.channels_last
    return lambda input, weight, bias: _output(input, weight, bias, *options)


def grad_input(problem: Problem) -> Kernel:
    *steps, padding_mode = problem.geometry
    if padding_mode == "zeros" or not any(problem.geometry.padding):
        kernel, options = _grad_input, (problem.input[2:], *steps, problem.channels_last)
    elif _folds_padding(problem):
        kernel, options = _padded_grad_input, (problem.input[2:], *problem.geometry, False)
    else:
        return partial(grad_input_through_padding, grad_input, problem)
    return lambda grad_output, weight, bias: kernel(grad_output, weight, bias, *options)


def has_gradients(problem: Problem) -> bool:
    """Whether one call can compute the gradients of both the input and the weight."""
    return problem.geometry.padding_mode == "zeros" or _folds_padding(problem)


def gradients(problem: Problem, channels_last: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    """`channels_last` is the weight's format."""
    options = *problem.geometry, problem.channels_last, channels_last
    return lambda grad_output, input, weight: _gradients(grad_output, input, weight, *options)


def grad_weight(problem: Problem, sets: int, channels_last: bool) -> Kernel:
    options = problem.kernel_size, sets, *problem.geometry, channels_last
    return lambda grad_output, input: _grad_weight(grad_output, input, *options)


def grad_weight_norm(problem: Problem) -> Kernel:
    options = problem.kernel_size, *problem.geometry
    return lambda grad_output, input: _grad_weight_norm(grad_output, input, *options)


def _folds_padding(problem: Problem) -> bool:
    """Whether a CUDA kernel differentiates the problem's padding, whatever its mode."""
    device = problem.device
    if extension.backend(device) != "cuda" or extension.lacks_kernels(device):
        return False
    shapes = problem.input, problem.weight
    # The kernel would take channels_last, but its accesses would not coalesce.
    return not problem.channels_last and _ask_folds_padding[device.type](
        *shapes, *problem.geometry, problem.dtype
    )


def _on_aten(name: str, first: Tensor, *rest: object) -> Tensor:
    """Runs the package's op of that name on the torch engine, in float64."""
    wide = [arg.double() if isinstance(arg, Tensor) else arg for arg in (first, *rest)]
    dtype = accumulator_dtype(first) if name == "grad_weight_norm" else first.dtype
    return getattr(torch.ops.convgrad, name)(*wide).to(dtype)


def _gradients_on_aten(
    grad_output: Tensor, input: Tensor, weight: Tensor, *options: object
) -> tuple[Tensor, Tensor]:
    *geometry, layout, weight_layout = options
    size, kernel_size = input.shape[2:], weight.shape[2:]
    dx = _on_aten("grad_input", grad_output, weight, None, size, *geometry, "torch", layout)
    dw = _on_aten(
        "grad_weight", grad_output, input, kernel_size, 1, *geometry, "torch", weight_layout
    )
    return dx, dw


_ask_folds_padding = extension.define_query(
    f"_cuda_folds_padding(int[] input, int[] weight, {_STEPS}, str padding_mode, ScalarType dtype) "
    "-> bool"
)
_output = extension.define_inner(
    f"_native_output(Tensor input, Tensor weight, Tensor? bias, {_STEPS}, str padding_mode, "
    "bool channels_last) -> Tensor",
    lambda *args: _on_aten("convolution", *args[:-1], "torch", args[-1]),
)
_grad_input = extension.define_inner(
    "_native_grad_input(Tensor grad_output, Tensor weight, Tensor? bias, int[] size, "
    f"{_STEPS}, bool channels_last) -> Tensor",
    lambda *args: _on_aten("grad_input", *args[:-1], "zeros", "torch", args[-1]),
)
_padded_grad_input = extension.define_inner(
    "_cuda_padded_grad_input(Tensor grad_output, Tensor weight, Tensor? bias, int[] size, "
    f"{_STEPS}, str padding_mode, bool channels_last) -> Tensor",
    lambda *args: _on_aten("grad_input", *args[:-1], "torch", args[-1]),
)
_gradients = extension.define_inner(
    f"_native_gradients(Tensor grad_output, Tensor input, Tensor weight, {_STEPS}, "
    "str padding_mode, bool channels_last, bool weight_channels_last) -> (Tensor, Tensor)",
    _gradients_on_aten,
)
_grad_weight = extension.define_inner(
    "_native_grad_weight(Tensor grad_output, Tensor input, int[] kernel_size, int sets, "
    f"{_STEPS}, str padding_mode, bool channels_last) -> Tensor",
    lambda *args: _on_aten("grad_weight", *args[:-1], "torch", args[-1]),
)
_grad_weight_norm = extension.define_inner(
    "_native_grad_weight_norm(Tensor grad_output, Tensor input, int[] kernel_size, "
    f"{_STEPS}, str padding_mode) -> Tensor",
    lambda *args: _on_aten("grad_weight_norm", *args, "torch"),
)
grad_bias = extension.define_inner(
    "_native_grad_bias(Tensor grad_output, int sets) -> Tensor",
    lambda *args: _on_aten("grad_bias", *args, "torch"),
)

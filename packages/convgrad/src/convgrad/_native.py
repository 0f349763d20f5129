"""The native engine: the kernels behind csrc/ops.cpp, as the same five functions as `_aten.py`.

Their ops run below autograd. In a build without kernels for the device, the torch engine stands in.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from gradops_utils import Extension, InnerOperator
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.geometry import Geometry, Shape
from gradops_utils.conv.padding import grad_input_through_padding

from . import _aten

extension = Extension("convgrad")

_STEPS = "int[] stride, int[] padding, int[] dilation, int groups"


def output(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    return _output(input, weight, bias, *geometry, channels_last)


def grad_input(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Shape,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    if geometry.padding_mode == "zeros" or not any(geometry.padding):
        return _grad_input(grad_output, weight, bias, size, *geometry[:-1], channels_last)
    arguments = grad_output, weight, bias, size, geometry, channels_last
    return grad_input_through_padding(grad_input, *arguments)


def grad_weight(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Shape,
    sets: int,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    return _grad_weight(grad_output, input, kernel_size, sets, *geometry, channels_last)


def grad_weight_norm(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Tensor:
    return _grad_weight_norm(grad_output, input, kernel_size, *geometry)


def grad_bias(grad_output: Tensor, sets: int) -> Tensor:
    return _grad_bias(grad_output, sets)


def _in_float64(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """ATen adds in one long run, so only this is as accurate as the kernels."""
    wide = [arg.double() if isinstance(arg, Tensor) else arg for arg in args]
    return function(*wide).to(args[0].dtype)


class _Output(InnerOperator):
    schema = (
        f"_native_output(Tensor input, Tensor weight, Tensor? bias, {_STEPS}, str padding_mode, "
        "bool channels_last) -> Tensor"
    )

    @staticmethod
    def reference(*args: Any) -> Tensor:
        return _in_float64(_aten.output, *args[:3], Geometry(*args[3:-1]), args[-1])

    fake = reference


class _GradInput(InnerOperator):
    schema = (
        "_native_grad_input(Tensor grad_output, Tensor weight, Tensor? bias, int[] size, "
        f"{_STEPS}, bool channels_last) -> Tensor"
    )

    @staticmethod
    def reference(*args: Any) -> Tensor:
        return _in_float64(
            _aten.grad_input, *args[:4], Geometry._make((*args[4:-1], "zeros")), args[-1]
        )

    fake = reference


class _GradWeight(InnerOperator):
    schema = (
        "_native_grad_weight(Tensor grad_output, Tensor input, int[] kernel_size, int sets, "
        f"{_STEPS}, str padding_mode, bool channels_last) -> Tensor"
    )

    @staticmethod
    def reference(*args: Any) -> Tensor:
        return _in_float64(_aten.grad_weight, *args[:4], Geometry(*args[4:-1]), args[-1])

    fake = reference


class _GradWeightNorm(InnerOperator):
    schema = (
        "_native_grad_weight_norm(Tensor grad_output, Tensor input, int[] kernel_size, "
        f"{_STEPS}, str padding_mode) -> Tensor"
    )

    @staticmethod
    def reference(*args: Any) -> Tensor:
        wide = [tensor.to(accumulator_dtype(tensor)) for tensor in args[:2]]
        return _in_float64(_aten.grad_weight_norm, *wide, args[2], Geometry(*args[3:]))

    fake = reference


class _GradBias(InnerOperator):
    schema = "_native_grad_bias(Tensor grad_output, int sets) -> Tensor"
    fake = reference = staticmethod(partial(_in_float64, _aten.grad_bias))


_output = extension.define(_Output)
_grad_input = extension.define(_GradInput)
_grad_weight = extension.define(_GradWeight)
_grad_weight_norm = extension.define(_GradWeightNorm)
_grad_bias = extension.define(_GradBias)

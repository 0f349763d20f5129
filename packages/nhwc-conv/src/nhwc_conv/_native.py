"""Our kernels: whole layers on the CPU, and on either device the epilogue of ATen's convolution.

In a build without kernels for the device, torch's ops stand in. ATen keeps one long running
sum, so only in float64 is it as accurate as the kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Extension, Gradients, Needs
from gradops_utils.conv.aten import Optional
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.routing import Router

from . import _fallback
from ._shapes import channels_last
from ._staged import Staged, as_gradients

extension = Extension("nhwc_conv")
router = Router(extension)

NEEDS = "bool needs_x, bool needs_weight, bool needs_bias, bool needs_scale, bool needs_residual"
STEPS = "int[] stride, int[] padding, int[] dilation, int groups"


def define_for_cpu(schema: str) -> Callable[..., Any]:
    """Registers a kernel that has no stand-in, since only the CPU's library is asked for it."""

    def refuse(*_: object) -> None:
        raise RuntimeError(f"only the CPU's kernels have {schema.partition('(')[0]}")

    return extension.define_inner(schema, refuse)


class Native:
    """A layer as one call into C++ each way. `Staged` has the same methods."""

    def __init__(self, problem: Problem) -> None:
        stride, padding, dilation, groups, _ = problem.geometry
        self._problem, self._steps = problem, (stride, padding, dilation, groups)
        self._x, self._weight = channels_last(problem.input), channels_last(problem.weight)

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Optional,
        scale: Optional,
        residual: Optional,
        relu: bool,
    ) -> Tensor:
        y, left_range = _conv2d(x, weight, bias, scale, residual, *self._steps, relu)
        if left_range and _has_huge_values(x, weight, scale):
            wide: Any = *_in_float64(x, weight, bias, scale, residual), relu
            return self._retry_engine().conv2d(*wide).to(x.dtype)
        return y

    def conv_transpose2d(self, y: Tensor, weight: Tensor, bias: Optional) -> Tensor:
        return _conv_transpose2d(y, weight, bias, self._x, *self._steps)

    def conv2d_backward(
        self,
        grad: Tensor,
        x: Optional,
        weight: Optional,
        scale: Optional,
        y: Optional,
        needs: Needs,
    ) -> Gradients:
        options = self._x, self._weight, *self._steps, *needs
        *grads, left_range = _conv2d_backward(grad, x, weight, scale, y, *options)
        if left_range and _has_huge_values(grad, x, weight, scale):
            wide: Any = *_in_float64(grad, x, weight, scale, y), needs
            return as_gradients(self._retry_engine().conv2d_backward(*wide), grad)
        return grads

    def _retry_engine(self) -> "Native | Staged":
        """The engine to retry on after a range error: float64, and then the reference's order."""
        if self._problem.dtype == torch.float64:
            return Staged(self._problem)
        return Native(self._problem._replace(dtype=torch.float64))


def _has_huge_values(*tensors: Optional) -> bool:
    """Whether a value exceeds 2**24. If none does, no sum overflows, and underflow is harmless."""
    extremes = [bound for t in tensors if t is not None for bound in t.detach().aminmax()]
    return not all(abs(float(bound)) <= 2**24 for bound in extremes)


def _in_float64(*args: Any) -> list[Any]:
    return [arg.double() if isinstance(arg, Tensor) else arg for arg in args]


def _conv2d_on_aten(*args: Any) -> tuple[Tensor, bool]:
    *tensors, stride, padding, dilation, groups, relu = _in_float64(*args)
    setup = stride, padding, dilation, groups, "torch", False
    return torch.ops.nhwc_conv.conv2d(*tensors, relu, *setup).to(args[0].dtype), False


def _conv_transpose2d_on_aten(*args: Any) -> Tensor:
    x = torch.ops.nhwc_conv.conv_transpose2d(*_in_float64(*args), "torch", False)
    return x.to(args[0].dtype)


def _conv2d_backward_on_aten(*args: Any) -> tuple[Any, ...]:
    *operands, stride, padding, dilation, groups = _in_float64(*args[: -len(_FLAGS)])
    setup = stride, padding, dilation, groups, "torch", False
    grads = torch.ops.nhwc_conv.conv2d_backward(*operands, *args[-len(_FLAGS) :], *setup)
    return *as_gradients(grads, args[0]), False


_FLAGS = NEEDS.split(",")

_conv2d = extension.define_inner(
    "_native_conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, "
    f"{STEPS}, bool relu) -> (Tensor, bool left_range)",
    _conv2d_on_aten,
)
_conv_transpose2d = extension.define_inner(
    "_native_conv_transpose2d(Tensor x, Tensor weight, Tensor? bias, int[] shape, "
    f"{STEPS}) -> Tensor",
    _conv_transpose2d_on_aten,
)
_conv2d_backward = extension.define_inner(
    "_native_conv2d_backward(Tensor grad_output, Tensor? x, Tensor? weight, Tensor? scale, "
    f"Tensor? y, int[] x_shape, int[] weight_shape, {STEPS}, {NEEDS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, bool left_range)",
    _conv2d_backward_on_aten,
)
epilogue = extension.define_inner(
    "_native_epilogue(Tensor sums, Tensor? bias, Tensor? scale, Tensor? residual, int channels, "
    "int groups, bool relu) -> Tensor",
    _fallback.epilogue,
)
epilogue_backward = extension.define_inner(
    "_native_epilogue_backward(Tensor grad_output, Tensor? y, Tensor? scale, int padded, "
    "int groups, bool needs_sums, bool needs_bias, bool needs_residual) "
    "-> (Tensor, Tensor, Tensor)",
    _fallback.epilogue_backward,
)

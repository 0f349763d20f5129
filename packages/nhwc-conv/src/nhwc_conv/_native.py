"""Our kernels: whole layers on the CPU, and on either device the passes around ATen's convolution.

Their ops run below autograd. In a build without kernels for the device, torch's ops stand in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Extension, InnerOperator, Needs
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.geometry import Geometry

from . import _passes
from ._layer import Layer, y_shape
from ._staged import TORCH, Staged

extension = Extension("nhwc_conv")

NEEDS = "bool needs_x, bool needs_weight, bool needs_bias, bool needs_scale, bool needs_residual"
_STEPS = "int[] stride, int[] padding, int[] dilation, int groups"


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    layer: Layer,
) -> Tensor:
    y, left_range = _conv2d(x, weight, bias, scale, residual, *layer.geometry[:4], relu)
    if left_range and _has_huge_values(x, weight, scale):
        operands: Any = *_in_float64(x, weight, bias, scale, residual), relu, layer
        return (TORCH.conv2d if x.dtype == torch.float64 else conv2d)(*operands).to(x.dtype)
    return y


def conv_transpose2d(y: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    return _conv_transpose2d(y, weight, bias, layer.x, *layer.geometry[:4])


def conv2d_backward(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    y: Tensor | None,
    needs: Needs,
    layer: Layer,
) -> Sequence[Tensor]:
    shapes, steps = (layer.x, layer.weight), layer.geometry[:4]
    *grads, left_range = _conv2d_backward(grad_output, x, weight, scale, y, *shapes, *steps, *needs)
    if left_range and _has_huge_values(grad_output, x, weight, scale):
        again = TORCH.conv2d_backward if grad_output.dtype == torch.float64 else conv2d_backward
        operands: Any = *_in_float64(grad_output, x, weight, scale, y), needs, layer
        return as_gradients(again(*operands), grad_output)
    return tuple(grads)


def _has_huge_values(*tensors: Tensor | None) -> bool:
    """Without any, no sum of their products overflows, and what underflows is lost to rounding.

    With one, a scaled layer is computed again: in float64, or from there in the reference's order.
    """
    extremes = [bound for t in tensors if t is not None for bound in t.detach().aminmax()]
    return not all(abs(float(bound)) <= 2**24 for bound in extremes)


def as_gradients(grads: Sequence[Tensor | None], grad_output: Tensor) -> tuple[Tensor, ...]:
    pairs = zip(grads, gradient_dtypes(grad_output), strict=True)
    return tuple(grad_output.new_empty(0, dtype=d) if g is None else g.to(d) for g, d in pairs)


def _layer(x: Sequence[int], weight: Sequence[int], *steps: Any) -> Layer:
    geometry = Geometry._make((*steps, "zeros"))
    return Layer(x, weight, y_shape(x, weight, geometry), geometry)


def _in_float64(*tensors: Tensor | None) -> list[Any]:
    """ATen adds in one long run, so only this is as accurate as the kernels."""
    return [None if tensor is None else tensor.double() for tensor in tensors]


class _Conv2d(InnerOperator):
    schema = (
        "_native_conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, "
        f"{_STEPS}, bool relu) -> (Tensor, bool left_range)"
    )

    @staticmethod
    def reference(*args: Any) -> tuple[Tensor, bool]:
        layer = _layer(args[0].shape, args[1].shape, *args[5:-1])
        operands: Any = *_in_float64(*args[:5]), args[-1], layer
        return TORCH.conv2d(*operands).to(args[0].dtype), False

    fake = reference


class _ConvTranspose2d(InnerOperator):
    schema = (
        "_native_conv_transpose2d(Tensor x, Tensor weight, Tensor? bias, int[] shape, "
        f"{_STEPS}) -> Tensor"
    )

    @staticmethod
    def reference(*args: Any) -> Tensor:
        operands: Any = *_in_float64(*args[:3]), _layer(args[3], args[1].shape, *args[4:])
        return TORCH.conv_transpose2d(*operands).to(args[0].dtype)

    fake = reference


class _Conv2dBackward(InnerOperator):
    schema = (
        "_native_conv2d_backward(Tensor grad_output, Tensor? x, Tensor? weight, Tensor? scale, "
        f"Tensor? y, int[] x_shape, int[] weight_shape, {_STEPS}, {NEEDS}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor, bool left_range)"
    )

    @staticmethod
    def reference(*args: Any) -> tuple[Any, ...]:
        operands: Any = *_in_float64(*args[:5]), args[-5:], _layer(*args[5:-5])
        return *as_gradients(TORCH.conv2d_backward(*operands), args[0]), False

    fake = reference


def gradient_dtypes(grad_output: Tensor) -> Sequence[torch.dtype]:
    own, wide = grad_output.dtype, accumulator_dtype(grad_output)
    return own, own, wide, wide, own


class _Finish(InnerOperator):
    schema = (
        "_native_finish(Tensor sums, Tensor? bias, Tensor? scale, Tensor? residual, int channels, "
        "int groups, bool relu) -> Tensor"
    )
    fake = reference = staticmethod(_passes.finish)


class _Gate(InnerOperator):
    schema = (
        "_native_gate(Tensor grad_output, Tensor? y, Tensor? scale, int padded, int groups, "
        "bool needs_sums, bool needs_bias, bool needs_residual) -> (Tensor, Tensor, Tensor)"
    )
    fake = reference = staticmethod(_passes.gate)


_conv2d = extension.define(_Conv2d)
_conv_transpose2d = extension.define(_ConvTranspose2d)
_conv2d_backward = extension.define(_Conv2dBackward)
STAGED = Staged(extension.define(_Finish), extension.define(_Gate))

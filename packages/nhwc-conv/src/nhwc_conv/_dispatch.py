"""What an op does on a device: it checks, deals with empty tensors, and picks an engine."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from gradops_utils.arguments import accumulator_dtype, check_same_device, check_tensor
from gradops_utils.conv.geometry import Geometry, Shape, check_op_arguments
from gradops_utils.conv.onednn import has_onednn

from . import _native, _passes
from ._layer import Layer, channels_second, check_shape, y_shape
from ._routing import choose, tensor_core_multiple


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    *setup: Any,
) -> Tensor:
    engine, layer = _plan(x, x.shape, weight.shape, *setup)
    _check(x, weight=(weight, layer.weight), residual=(residual, layer.y))
    _check(x, bias=(bias, layer.y[3:]), scale=(scale, layer.y[3:]))
    if x.numel() and weight.numel():
        return engine.conv2d(x, weight, bias, scale, residual, relu, layer)
    return _passes.finish(x.new_zeros(layer.y), bias, scale, residual, layer.y[3], 1, relu)


def conv_transpose2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, *setup: Any
) -> Tensor:
    engine, layer = _plan(x, tuple(shape), weight.shape, *setup)
    _check(x, x=(x, layer.y), weight=(weight, layer.weight), bias=(bias, layer.x[3:]))
    if x.numel() and all(shape):
        return engine.conv_transpose2d(x, weight, bias, layer)
    return _passes.finish(x.new_zeros(shape), bias, None, None, shape[3], 1, False)


def conv2d_backward(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    y: Tensor | None,
    x_shape: Shape,
    weight_shape: Shape,
    *options: Any,
) -> tuple[Tensor, ...]:
    needs, setup = options[:5], options[5:]
    engine, layer = _plan(grad_output, tuple(x_shape), tuple(weight_shape), *setup)
    _check(grad_output, grad_output=(grad_output, layer.y), y=(y, layer.y), x=(x, layer.x))
    _check(grad_output, weight=(weight, layer.weight), scale=(scale, layer.y[3:]))
    if (x is None and (needs[1] or needs[3])) or (weight is None and (needs[0] or needs[3])):
        raise ValueError("the gradient of x needs weight, that of weight x, and that of scale both")

    if grad_output.numel() and all(x_shape):
        grads = engine.conv2d_backward(grad_output, x, weight, scale, y, needs, layer)
        if engine is _native:
            return grads
    else:
        grads = [
            grad.zero_() for grad in empty_gradients(grad_output, x_shape, weight_shape, needs)
        ]
        _, grads[2], grads[4] = _passes.gate(grad_output, y, None, 0, 1, False, needs[2], needs[4])
    return _native.as_gradients(grads, grad_output)


def empty_gradients(
    grad_output: Tensor, x_shape: Shape, weight_shape: Shape, needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    """Of x, weight, bias, scale and residual. One that is not needed has no elements."""
    shapes = x_shape, weight_shape, weight_shape[:1], weight_shape[:1], grad_output.shape
    kinds = zip(shapes, _native.gradient_dtypes(grad_output), needs, strict=True)
    return tuple(grad_output.new_empty(s if need else (0,), dtype=d) for s, d, need in kinds)


def _plan(
    first: Tensor,
    x: Shape,
    weight: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    engine: str,
    pad_channels: bool,
) -> tuple[Any, Layer]:
    check_tensor(first, "the first tensor", ("N", "H", "W", "C"))
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), groups, "zeros")
    dtype, device = first.dtype, first.device
    backend = _native.extension.backend(device)
    chosen, layer = _route(x, weight, geometry, engine, dtype, device, backend, has_onednn())
    if pad_channels and backend == "cuda" and chosen is _native.STAGED:
        return chosen, Layer(*layer[:4], tensor_core_multiple(layer, dtype))
    return chosen, layer


@lru_cache(maxsize=4096)
def _route(
    x: Shape, weight: Shape, geometry: Geometry, engine: str, *where: Any
) -> tuple[Any, Layer]:
    if len(x) != 4 or len(weight) != 4:
        raise ValueError(f"x and weight must have 4 dimensions, but have shapes {x} and {weight}")
    check_op_arguments(channels_second(x), channels_second(weight), geometry)
    layer = Layer(x, weight, y_shape(x, weight, geometry), geometry)
    return choose(engine, layer, *where), layer


def _check(first: Tensor, /, **tensors: tuple[Tensor | None, Shape]) -> None:
    """Those of one dimension are in the accumulator's dtype."""
    device = first.device
    for name, (tensor, shape) in tensors.items():
        if tensor is None:
            continue
        dtype = accumulator_dtype(first) if len(shape) == 1 else first.dtype
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            check_same_device(tensor, name, first, "the first tensor")
            check_shape(tensor, name, shape)
            raise TypeError(f"{name} must be {dtype}, but is {tensor.dtype}")

"""The gradients of an ordinary or a transposed convolution, in terms of the ops."""

import operator
from typing import Any

import torch
from torch import Tensor

from gradops_utils.arguments import remembered
from gradops_utils.conv.engines import check_engine
from gradops_utils.conv.geometry import (
    Geometry,
    Ints,
    Padding,
    Shape,
    least_transposed_size,
    make_geometry,
    most_output_padding,
    output_shape,
    with_output_padding,
)
from gradops_utils.conv.tensors import SHAPES

from . import _ops


class Problem:
    """A convolution with its output's gradient. Making one checks that the shapes agree."""

    def __init__(
        self,
        grad_output: Tensor,
        input_size: Shape,
        weight_size: Shape,
        stride: Ints,
        padding: Padding,
        dilation: Ints,
        groups: int,
        padding_mode: str,
        transposed: bool,
        engine: str,
    ) -> None:
        check_engine(engine)
        shapes = grad_output.shape, tuple(input_size), tuple(weight_size)
        options = stride, padding, dilation, groups, padding_mode, bool(transposed)
        geometry = _geometry(*shapes, *options)
        self._grad_output, self._transposed = grad_output, transposed
        self._size, self._kernel_size = input_size[2:], weight_size[2:]
        self._setup = *geometry, engine

    def grad_input(self, weight: Tensor, channels_last: bool) -> Tensor:
        operands = self._grad_output, weight, None
        if self._transposed:
            return _ops.convolution(*operands, *self._setup, channels_last)
        return _ops.grad_input(*operands, self._size, *self._setup, channels_last)

    def grad_weight(self, input: Tensor, channels_last: bool) -> Tensor:
        return _ops.grad_weight(*self._operands(input), 1, *self._setup, channels_last)

    def per_sample_grad_weight(self, input: Tensor) -> Tensor:
        return _ops.per_sample_grad_weight(*self._operands(input), *self._setup)

    def per_sample_grad_norm(self, input: Tensor) -> Tensor:
        """In the accumulator's dtype."""
        return _ops.grad_weight_norm(*self._operands(input), *self._setup)

    def _operands(self, input: Tensor) -> tuple[Tensor, Tensor, Shape]:
        if self._transposed:
            return input, self._grad_output, self._kernel_size
        return self._grad_output, input, self._kernel_size


@remembered
def _geometry(shape: Shape, input_size: Shape, weight_size: Shape, *options: Any) -> Geometry:
    """`shape` is that of grad_output, and `options` are `make_geometry`'s."""
    for name, size in (("input", input_size), ("weight", weight_size)):
        if len(size) != len(shape):
            raise ValueError(
                f"{name} must have {len(shape)} dimensions like grad_output, "
                f"but has shape {tuple(size)}"
            )
    geometry, transposed = make_geometry(weight_size, *options), options[-1]
    if transposed:
        least = least_transposed_size(input_size, weight_size, geometry)
        most = most_output_padding(geometry)
        extras = [min(max(n - m, 0), k) for n, m, k in zip(shape[2:], least, most, strict=True)]
        size = [n + extra for n, extra in zip(least, extras, strict=True)]
        expected = input_size[0], weight_size[1] * geometry.groups, *size
        geometry = with_output_padding(geometry, extras)
    else:
        expected = output_shape(input_size, weight_size, geometry)
    if tuple(shape) != expected:
        raise ValueError(f"grad_output must have shape {expected}, but has shape {tuple(shape)}")
    return geometry


def check_rank(shape: Shape, name: str) -> None:
    if len(shape) not in SHAPES:
        raise ValueError(
            f"{name} must have shape {' or '.join(SHAPES.values())}, but has shape {tuple(shape)}"
        )


def as_shape(value: Any, name: str) -> Shape:
    """Symbolic sizes stay symbolic."""
    try:
        shape: Any = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in value]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, but is {value!r}") from None
    for n in shape:
        if n < 0:
            raise ValueError(f"{name} must not be negative, but is {value!r}")
    return shape

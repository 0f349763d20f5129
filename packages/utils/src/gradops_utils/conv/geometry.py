"""A convolution's geometry: from users' arguments to the ops', with every check of shapes.

The ops know only ordinary convolutions. A transposed one is the input gradient of the ordinary one
that runs the other way.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from torch.nn.modules.conv import _ConvNd

from ..arguments import ints
from ..errors import ArgumentValueError

Ints = int | Sequence[int]
Padding = Ints | str
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
Shape = Sequence[int]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
LARGEST = 2**30


class _TransposedPaddingError(ArgumentValueError, TypeError):
    """Torch's transposed functions take no string at all, and so raise a TypeError."""


class Sides(NamedTuple):
    """Padding that may be uneven: before each axis, then after each."""

    each: Any


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    """The padding before each axis, then after each. A negative one after crops the input."""

    dilation: Sequence[int]
    groups: int
    padding_mode: str = "zeros"

    def pads(self) -> list[tuple[int, int]]:
        dims = len(self.stride)
        return [(self.padding[dim], self.padding[dims + dim]) for dim in range(dims)]

    def padded_size(self, size: Shape) -> list[int]:
        return [before + n + after for n, (before, after) in zip(size, self.pads(), strict=True)]

    def output_size(self, size: Shape, kernel_size: Shape) -> list[int]:
        axes = zip(self.padded_size(size), kernel_size, self.stride, self.dilation, strict=True)
        return [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]

    def without_padding(self) -> "Geometry":
        return Geometry(self.stride, (0,) * len(self.padding), self.dilation, self.groups)


def per_axis(
    value: object, name: str, dims: int, least: int, most: int | None = LARGEST
) -> tuple[int, ...]:
    # Like torch, this takes a sequence of one for all the axes.
    value = value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value
    return ints(value, name, dims, least, most, f"a sequence of {dims}")


def make_geometry(
    weight_size: Shape,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: str = "zeros",
    transposed: bool = False,
) -> Geometry:
    dims = len(weight_size) - 2
    strides = per_axis(stride, "stride", dims, 1)
    dilations = per_axis(dilation, "dilation", dims, 1)
    if isinstance(groups, (tuple, list)):
        raise TypeError(f"groups must be an int, but is {groups!r}")
    (groups,) = ints(groups, "groups", 1, 1, None, "another kind of integer")
    if padding_mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, but is {padding_mode!r}")
    if transposed and padding_mode != "zeros":
        raise ValueError(f"padding_mode must be 'zeros' if transposed, but is {padding_mode!r}")

    if isinstance(padding, Sides):
        pads = ints(padding.each, "padding", 2 * dims, 0, None, "one for each side")
    elif not isinstance(padding, str):
        pads = per_axis(padding, "padding", dims, 0, None) * 2
    elif padding == "valid":
        pads = (0,) * (2 * dims)
    elif transposed:
        raise _TransposedPaddingError(
            f"padding must not be {padding!r} in a transposed convolution"
        )
    elif padding != "same":
        raise ValueError(f"padding must be 'same', 'valid' or integers, but is {padding!r}")
    elif max(strides) > 1:
        raise ValueError(f"stride must be 1 with padding='same', but is {stride!r}")
    else:
        totals = [(k - 1) * d for k, d in zip(weight_size[2:], dilations, strict=True)]
        pads = (*[total // 2 for total in totals], *[total - total // 2 for total in totals])
    return Geometry(strides, pads, dilations, groups, padding_mode)


def padding_of(layer: _ConvNd) -> Padding:
    """A layer's padding. Non-zero modes use a private copy, which users edit to wrap one axis."""
    if layer.padding_mode == "zeros":
        return layer.padding
    reverse = layer._reversed_padding_repeated_twice
    return Sides((*reverse[-2::-2], *reverse[::-2]))


def output_shape(input_size: Shape, weight_size: Shape, geometry: Geometry) -> tuple[int, ...]:
    """An ordinary convolution's output shape. Raises if the arguments do not fit together."""
    _check_weight(weight_size, geometry)
    size, kernel_size, mode = input_size[2:], weight_size[2:], geometry.padding_mode
    if input_size[1] != weight_size[1] * geometry.groups:
        raise _wrong_channels(input_size, weight_size[1] * geometry.groups, weight_size, geometry)
    if mode != "zeros":
        for n, pads in zip(size, geometry.pads(), strict=True):
            if n < 1 or (mode == "reflect" and max(pads) >= n):
                raise ValueError(
                    f"padding {_shown(geometry)} is too large to {mode} an input of {tuple(size)}"
                    if mode == "reflect"
                    else f"input must not be empty with {mode} padding, but is {tuple(size)}"
                )
    result = geometry.output_size(size, kernel_size)
    for n in result:
        if n < 1:
            raise ValueError(
                f"input of size {tuple(size)} with padding {_shown(geometry)} is too small for a "
                f"kernel of {tuple(kernel_size)} with dilation {tuple(geometry.dilation)}"
            )
    return input_size[0], weight_size[0], *result


def least_transposed_size(input_size: Shape, weight_size: Shape, geometry: Geometry) -> list[int]:
    """The size of a transposed convolution's output, before its output padding."""
    _check_weight(weight_size, geometry)
    if input_size[1] != weight_size[0]:
        raise _wrong_channels(input_size, weight_size[0], weight_size, geometry)
    for n in input_size[2:]:
        if n < 1:
            raise ValueError(f"input must have pixels if transposed, but is {tuple(input_size)}")
    axes = input_size[2:], weight_size[2:], geometry.stride, geometry.dilation, geometry.pads()
    return [(n - 1) * s + (k - 1) * d + 1 - 2 * p for n, k, s, d, (p, _) in zip(*axes, strict=True)]


def most_output_padding(geometry: Geometry) -> list[int]:
    return [max(s, d) - 1 for s, d in zip(geometry.stride, geometry.dilation, strict=True)]


def with_output_padding(geometry: Geometry, output_padding: Shape) -> Geometry:
    """The geometry of the convolution with that much more input, and the same output."""
    before = geometry.padding[: len(output_padding)]
    axes = zip(before, output_padding, geometry.stride, strict=True)
    after = [p if extra < s else p - extra for p, extra, s in axes]
    return Geometry(geometry.stride, (*before, *after), *geometry[2:])


def transposed_size(
    input_size: Shape, weight_size: Shape, geometry: Geometry, output_padding: Ints
) -> tuple[list[int], Geometry]:
    """A transposed convolution's output size, and the ordinary one that runs the other way."""
    dims = len(geometry.stride)
    extras = per_axis(output_padding, "output_padding", dims, 0)
    most = most_output_padding(geometry)
    least = least_transposed_size(input_size, weight_size, geometry)
    size = [n + extra for n, extra in zip(least, extras, strict=True)]
    for dim in range(dims):
        if extras[dim] > most[dim]:
            raise ValueError(
                f"output_padding must be less than the stride or the dilation, so at most "
                f"{tuple(most)}, but is {output_padding!r}"
            )
        if size[dim] < 1:
            raise ValueError(f"padding {_shown(geometry)} leaves an output of size {tuple(size)}")
    return size, with_output_padding(geometry, extras)


def check_op_arguments(input_size: Shape, weight_size: Shape, geometry: Geometry) -> None:
    """Checks what `make_geometry` guarantees, for those who call `torch.ops` directly."""
    if not 3 <= len(input_size) <= 5 or min(input_size) < 0 or min(weight_size) < 0:
        raise ValueError(f"{input_size} and {weight_size} are not the shapes of a convolution")
    _check_geometry(len(input_size) - 2, weight_size, geometry)


@lru_cache(maxsize=1024)  # A layer keeps its geometry, however often its input changes size.
def _check_geometry(dims: int, weight_size: Shape, geometry: Geometry) -> None:
    stride, padding, dilation, groups, padding_mode = geometry
    if (len(weight_size) - 2, len(stride), len(dilation), len(padding) / 2) != (dims,) * 4:
        raise ValueError(f"{geometry} and a weight of {weight_size} are not {dims}-dimensional")
    make_geometry(weight_size, stride, 0, dilation, groups, padding_mode)
    per_axis(padding[:dims], "padding", dims, 0)
    per_axis(padding[dims:], "padding", dims, -LARGEST if padding_mode == "zeros" else 0)


def _check_weight(weight_size: Shape, geometry: Geometry) -> None:
    if weight_size[0] % geometry.groups:
        raise ValueError(
            f"groups must divide the weight's first dimension, but is {geometry.groups} for a "
            f"weight of shape {tuple(weight_size)}"
        )
    for k in weight_size[2:]:
        if k < 1:
            raise ValueError(f"weight must have at least one tap, but is {tuple(weight_size)}")


def _wrong_channels(
    input_size: Shape, channels: int, weight_size: Shape, geometry: Geometry
) -> ValueError:
    return ValueError(
        f"input must have {channels} channels for a weight of shape {tuple(weight_size)} and "
        f"groups={geometry.groups}, but has shape {tuple(input_size)}"
    )


def _shown(geometry: Geometry) -> tuple[int | tuple[int, int], ...]:
    return tuple(
        before if before == after else (before, after) for before, after in geometry.pads()
    )

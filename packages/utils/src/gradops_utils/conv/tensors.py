"""Checks, casts, layouts and sums of a convolution's tensors."""

import torch
from torch import Tensor

from ..arguments import is_channels_last, memory_format
from .geometry import Shape

SHAPES = {3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}


def gives_channels_last(features: Tensor, weight: Tensor) -> bool:
    """Whether the result is channels_last. As in torch, it is if either operand is."""
    return is_channels_last(features) or any(map(_has_channels_last_strides, (features, weight)))


def _has_channels_last_strides(tensor: Tensor) -> bool:
    """Torch's test, which also reads the strides of a dimension of size 1."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) < 4 or strides[1] == 0:
        return False
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1)):
        if shape[dim] == 0 or strides[dim] < least:
            return False
        least = strides[dim] * shape[dim]
    return bool(least != strides[1] and strides[0] >= least)


def check_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), but has shape {tuple(bias.shape)}")


def empty(shape: Shape, like: Tensor, channels_last: bool) -> Tensor:
    layout = memory_format(channels_last, len(shape))
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor with the format's exact strides, even at size 1: oneDNN misreads others."""
    strides = dense_strides(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    tensor = tensor.contiguous(memory_format=memory_format(channels_last, tensor.dim()))
    return tensor.as_strided(tensor.shape, strides)


def dense_strides(shape: Shape, channels_last: bool) -> tuple[int, ...]:
    rank = len(shape)
    order = (1, *range(rank - 1, 1, -1), 0) if channels_last and rank > 3 else range(rank)[::-1]
    strides, step = [0] * rank, 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def channel_sums(
    terms: Tensor, pixels: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    """Sums over the batch and the dimensions of the `pixels`.

    On the CPU, torch sums adjacent dimensions in a cascade, but any further one in one long run.
    """
    if terms.is_cpu:
        return terms.sum(pixels, dtype=dtype).sum(0)
    return terms.sum((0, *pixels), dtype=dtype)

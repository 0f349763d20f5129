"""Checks, casts and layouts of a convolution's tensors."""

import torch
from torch import Tensor

from ..arguments import (
    is_channels_last,
    memory_format,
)
from .geometry import Shape

SHAPES = {3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}


def gives_channels_last(features: Tensor, weight: Tensor) -> bool:
    """Features of one channel are in both formats at once, so then the weight decides."""
    if features.shape[1] == 1 and weight.dim() > 3:
        return bool(weight.stride(1) < weight.stride(2))
    return is_channels_last(features)


def check_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), but has shape {tuple(bias.shape)}")


def empty(shape: Shape, like: Tensor, channels_last: bool) -> Tensor:
    layout = memory_format(channels_last, len(shape))
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)

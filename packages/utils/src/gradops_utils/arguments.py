"""Normalises and checks the arguments of public functions. Dynamo can trace all of it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "KERNEL_DTYPES",
    "IntOrPair",
    "Pair",
    "autocast_dtype",
    "check_dense",
    "check_same_device",
    "check_tensor",
    "is_channels_last",
    "memory_format",
    "pair",
]

Pair = tuple[int, int]
IntOrPair = int | Sequence[int]

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def pair(value: Any, name: str, least: int, most: int) -> Pair:
    """An int, or an (h, w) pair of them, as a pair."""
    items = value if isinstance(value, (tuple, list)) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{name} must be an int or an (h, w) pair, but is {value!r}")
    try:
        h, w = operator.index(items[0]), operator.index(items[1])
    except TypeError:
        raise TypeError(f"{name} must be an int or an (h, w) pair, but is {value!r}") from None
    if not (least <= h <= most and least <= w <= most):
        raise ValueError(f"{name} must be from {least} to {most}, but is {value!r}")
    return h, w


def check_dense(tensor: Any, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is nested")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, but has layout {tensor.layout}")


def check_tensor(tensor: Any, name: str, dims: Sequence[str] | None = None) -> None:
    """That it is a dense floating-point tensor, with as many dimensions as `dims` names, if any."""
    check_dense(tensor, name)
    if tensor.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"{name} must be float32, float64, bfloat16 or float16, but is {tensor.dtype}"
        )
    if dims is not None and tensor.dim() != len(dims):
        raise ValueError(
            f"{name} must have shape ({', '.join(dims)}), but has shape {tuple(tensor.shape)}"
        )


def check_same_device(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} must be on {other.device} like {other_name}, but is on {tensor.device}"
        )


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would convolve `tensor`: its own, when it is off."""
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the channels of a 4-D tensor are its innermost dimension, even if it is a slice."""
    _, channels, height, width = tensor.shape
    _, channel_stride, row_stride, column_stride = tensor.stride()
    if channels <= 1 or channel_stride == 0:
        return False
    if width > 1:
        return bool(channel_stride < column_stride)
    return bool(height > 1 and channel_stride < row_stride)


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format

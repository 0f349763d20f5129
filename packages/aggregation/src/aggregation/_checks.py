"""Checks the functions' tensors, and gives them the dtypes that autocast asks for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradops_utils.arguments import alike, autocast, check_same_device, check_tensor

from ._window import Sizes, Window

MAP = "N", "C", "H", "W"


def dims_of(features: Tensor, name: str) -> int:
    check_tensor(features, name)
    if not 3 <= features.dim() <= 5:
        raise ValueError(
            f"{name} must have shape (N, C, W), (N, C, H, W) or (N, C, D, H, W), "
            f"but has shape {tuple(features.shape)}"
        )
    return features.dim() - 2


def planar(features: Tensor, name: str, window: Window) -> tuple[Tensor, Sizes]:
    """With the size of the output map."""
    check_tensor(features, name, MAP)
    return autocast(features), window.fit(features.shape[2:])


def second_features(input2: Tensor, input1: Tensor) -> Tensor:
    check_tensor(input2, "input2", MAP)
    if input2.shape != input1.shape:
        raise ValueError(
            f"input2 must have shape {tuple(input1.shape)} like input1, "
            f"but has shape {tuple(input2.shape)}"
        )
    return alike(input2, "input2", input1, "input1")


def shape(tensor: Tensor, name: str, form: str, expected: Sequence[int], window: Window) -> None:
    if tensor.shape != tuple(expected):
        scale = f" and scale_factor {window.scale}" if window.scale > 1 else ""
        raise ValueError(
            f"{name} must have shape ({form}) = {tuple(expected)} for kernel_size "
            f"{window.kernel_size}{scale}, but has shape {tuple(tensor.shape)}"
        )


def groups(count: int, name: str, channels: int) -> None:
    if (channels % count if count else channels) != 0:
        raise ValueError(f"{name} must divide the input's {channels} channels, but is {count}")


def weight(weight: Tensor, name: str, features: Tensor, features_name: str) -> Tensor:
    check_same_device(weight, name, features, features_name)
    # Kernels read float32 weights as they are: a cast would copy and round the largest tensor.
    if weight.dtype == torch.float32 and features.dtype != torch.float64:
        return weight
    weight = autocast(weight)
    if weight.dtype != features.dtype:
        raise TypeError(
            f"{name} must be {features.dtype} like {features_name}, or float32 beside 16-bit "
            f"features, but is {weight.dtype}"
        )
    return weight

"""The public functions: each checks its arguments, follows autocast, and calls its op.

Geometry is an int or an (h, w) pair. The output map (Ho, Wo) follows the convolution formula, with
L = Ho * Wo pixels and K = kh * kw taps. Tap i * kw + j of output pixel (h, w) reads the input at
(h * stride - padding + i * dilation, w * stride - padding + j * dilation). `pad_mode` is 0 or
"zeros", 1 or "reflect", "replicate" or "circular", as in `F.pad`.
"""

import torch
from torch import Tensor

from gradops_utils.arguments import (
    IntOrPair,
    autocast_dtype,
    check_same_device,
    check_tensor,
    is_channels_last,
)

from . import _ops
from ._window import PadMode, Window, make_window

__all__ = [
    "aggregation",
    "aggregation_refpad",
    "aggregation_zeropad",
    "subtraction",
    "subtraction2",
    "subtraction2_refpad",
    "subtraction2_zeropad",
    "subtraction_refpad",
    "subtraction_zeropad",
]


def aggregation(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    """Filters each pixel with its own kernel: y[c] = sum over t of weight[c % Cw, t] * x[c, tap t].

    Args:
        input: (N, C, H, W).
        weight: (N, Cw, K, L), where Cw divides C. It has the input's dtype, or is float32 beside a
            16-bit input.

    Returns:
        (N, C, Ho, Wo), in the input's memory format and dtype, or autocast's dtype while it is on.
    """
    window = make_window(kernel_size, stride, padding, dilation, pad_mode)
    input = _features(input, "input", window)
    weight = _weight(weight, input, window)
    return _ops.aggregation(input, weight, *window, is_channels_last(input))


def subtraction(
    input: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    """Each window's centre, tap ((kh - 1) // 2, (kw - 1) // 2), minus each of its taps.

    Args:
        input: (N, C, H, W).

    Returns:
        (N, C, K, L), in the input's memory format and dtype, or autocast's dtype while it is on.
    """
    window = make_window(kernel_size, stride, padding, dilation, pad_mode)
    input = _features(input, "input", window)
    return _ops.subtraction(input, *window, is_channels_last(input))


def subtraction2(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    """`subtraction` with the centre from `input1`, and the taps from `input2`.

    Args:
        input1: (N, C, H, W).
        input2: the same shape, dtype and device.

    Returns:
        (N, C, K, L), in input1's memory format and dtype, or autocast's dtype while it is on.
    """
    window = make_window(kernel_size, stride, padding, dilation, pad_mode)
    input1 = _features(input1, "input1", window)
    input2 = _second_features(input2, input1)
    return _ops.subtraction2(input1, input2, *window, is_channels_last(input1))


def aggregation_zeropad(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`aggregation` with zero padding."""
    return aggregation(input, weight, kernel_size, stride, padding, dilation, "zeros")


def aggregation_refpad(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`aggregation` with reflect padding."""
    return aggregation(input, weight, kernel_size, stride, padding, dilation, "reflect")


def subtraction_zeropad(
    input: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`subtraction` with zero padding."""
    return subtraction(input, kernel_size, stride, padding, dilation, "zeros")


def subtraction_refpad(
    input: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`subtraction` with reflect padding."""
    return subtraction(input, kernel_size, stride, padding, dilation, "reflect")


def subtraction2_zeropad(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`subtraction2` with zero padding."""
    return subtraction2(input1, input2, kernel_size, stride, padding, dilation, "zeros")


def subtraction2_refpad(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`subtraction2` with reflect padding."""
    return subtraction2(input1, input2, kernel_size, stride, padding, dilation, "reflect")


def _features(features: Tensor, name: str, window: Window) -> Tensor:
    check_tensor(features, name, ("N", "C", "H", "W"))
    window.check_fits(features.shape[2:])
    return _autocast(features)


def _second_features(input2: Tensor, input1: Tensor) -> Tensor:
    check_tensor(input2, "input2", ("N", "C", "H", "W"))
    check_same_device(input2, "input2", input1, "input1")
    if input2.shape != input1.shape:
        raise ValueError(
            f"input2 must have shape {tuple(input1.shape)} like input1, "
            f"but has shape {tuple(input2.shape)}"
        )
    input2 = _autocast(input2)
    if input2.dtype != input1.dtype:
        raise TypeError(f"input2 must be {input1.dtype} like input1, but is {input2.dtype}")
    return input2


def _weight(weight: Tensor, input: Tensor, window: Window) -> Tensor:
    check_tensor(weight, "weight", ("N", "Cw", "K", "L"))
    check_same_device(weight, "weight", input, "input")
    (batch, channels), groups = input.shape[:2], weight.shape[1]
    height, width = window.output_size(input.shape[2:])
    expected = batch, groups, window.taps(), height * width
    if weight.shape != expected:
        raise ValueError(
            f"weight must have shape (N, Cw, K, L) = {expected} for kernel_size "
            f"{window.kernel_size} and an output map of {(height, width)}, "
            f"but has shape {tuple(weight.shape)}"
        )
    if (channels % groups if groups else channels) != 0:
        raise ValueError(
            f"weight's Cw must divide the input's {channels} channels, but is {groups}"
        )

    # Kernels read float32 weights as they are: a cast would copy and round the largest tensor.
    if weight.dtype == torch.float32 and input.dtype != torch.float64:
        return weight
    weight = _autocast(weight)
    if weight.dtype != input.dtype:
        raise TypeError(
            f"weight must be {input.dtype} like input, or float32 beside a 16-bit input, "
            f"but is {weight.dtype}"
        )
    return weight


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)

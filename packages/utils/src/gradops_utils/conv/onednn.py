"""Whether torch has oneDNN, its library on the CPU, and the convolutions that it gets wrong."""

import math

import torch
from torch import Tensor

from ..arguments import is_channels_last
from .geometry import Geometry, Shape


def has_onednn() -> bool:
    """Whether oneDNN is built in and enabled. Without it, torch unfolds the whole input."""
    return bool(torch.backends.mkldnn.enabled) and torch.backends.mkldnn.is_available()


def has_onednn_fault(size: Shape, kernel_size: Shape, geometry: Geometry) -> bool:
    """Whether a strided or 3-D layer has an axis of two outputs at most, or shorter than a window.

    On some of those, oneDNN's AVX-512 kernels give wrong results or write out of bounds.
    """
    if max(geometry.stride) == 1 and len(size) < 3:
        return False
    axes = (
        size,
        geometry.output_size(size, kernel_size),
        kernel_size,
        geometry.stride,
        geometry.dilation,
    )
    return any(
        (out <= 2 and k * s > 1) or max((k - 1) * d, s - 1) >= n
        for n, out, k, s, d in zip(*axes, strict=True)
    )


def has_onednn_fault_at_any_order(input: Shape, weight: Shape, geometry: Geometry) -> bool:
    """Whether torch's autograd could reach a known fault, in any derivative of the layer.

    Its double backward convolves the input by the output's gradient. That swaps the batch with the
    channels, and the stride with the dilation. After two such swaps, the same layers recur.
    """
    size, kernel_size = input[2:], weight[2:]
    for inputs in 2 * (weight[1], input[0]):
        overruns = overruns_onednn_buffer(inputs, kernel_size, geometry.stride)
        if overruns or has_onednn_fault(size, kernel_size, geometry):
            return True
        kernel_size = geometry.output_size(size, kernel_size)
        geometry = geometry._replace(stride=geometry.dilation, dilation=geometry.stride)
    return False


def overruns_onednn_buffer(inputs: int, kernel_size: Shape, stride: Shape) -> bool:
    """Whether the layer is a strided 1x1 with fewer input channels than a vector may hold.

    For its weight gradient in channels_last, oneDNN gathers the pixels beyond the end of a buffer.
    """
    return skips_pixels(kernel_size, stride) and inputs < 16


def unstrided(input: Tensor, kernel_size: Shape, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """Gives a strided 1x1 layer only the pixels that it reads, so that oneDNN need not gather."""
    stride = geometry.stride
    if not input.is_cpu or not skips_pixels(kernel_size, stride) or any(geometry.padding):
        return input, geometry
    pixels = input[tuple(slice(None, None, step) for step in (1, 1, *stride))]
    # oneDNN can misread a slice's strides where a size is 1. vmap has no channels_last clone.
    channels = -1 if is_channels_last(input) else 1
    dense = pixels.movedim(1, channels).clone(memory_format=torch.contiguous_format)
    return dense.movedim(channels, 1), geometry._replace(stride=[1] * len(stride))


def skips_pixels(kernel_size: Shape, stride: Shape) -> bool:
    return math.prod(kernel_size) == 1 and max(stride) > 1

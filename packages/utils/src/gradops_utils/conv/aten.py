"""A convolution's three kernels from ATen, which are oneDNN's on the CPU and cuDNN's on CUDA.

Their arguments have been checked, and none is empty.
"""

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import runs_on_onednn
from ..arguments import memory_format, without_autocast
from .geometry import Geometry, Shape
from .onednn import unstrided, upsets_onednn
from .padding import grad_input_through_padding, pad
from .tensors import empty

_convolution_backward = torch.ops.aten.convolution_backward.default


def as_kernel(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a function of torch's ops behave like one compiled kernel."""

    @wraps(function)
    def wrapper(first: Tensor, *rest: Any) -> Tensor:
        with without_autocast(first.device):
            # Autograd would forbid changing a view in place, and ATen's 1-D results are views.
            return function(first, *rest).detach()

    return wrapper


@as_kernel
def output(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    dtype = input.dtype
    if not _can_pad(geometry):
        input, geometry = pad(input, geometry), geometry.without_padding()
    options = _options(geometry)
    if wide := _wider_dtype(input, weight, options, input.shape[2:], geometry):
        input, weight, bias = (
            input.to(wide),
            weight.to(wide),
            None if bias is None else bias.to(wide),
        )
    input, weight = laid_out(input, channels_last), laid_out(weight, channels_last)
    result = torch.convolution(input, weight, bias, *options)
    return laid_out(result, channels_last, dtype)


@as_kernel
def grad_input(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Shape,
    geometry: Geometry,
    channels_last: bool,
    lender: Tensor | None = None,
) -> Tensor:
    """A `lender` as large as the result, which is never read, spares an allocation."""
    dtype, arguments = weight.dtype, (grad_output, weight, bias, size, geometry, channels_last)
    if not _can_pad(geometry):
        return grad_input_through_padding(grad_input, *arguments)
    grad_output, weight = laid_out(grad_output, channels_last), laid_out(weight, channels_last)
    options = _options(geometry)
    if bias is None:
        shape = len(grad_output), weight.shape[1] * geometry.groups, *size
        input = _stand_in(shape, grad_output if lender is None else lender, channels_last)
        if wide := _wider_dtype(input, weight, options, size, geometry):
            return grad_input(grad_output.to(wide), weight.to(wide), *arguments[2:]).to(dtype)
        needs = True, False, False
        result, _, _ = _convolution_backward(grad_output, input, weight, None, *options, needs)
        return laid_out(result, channels_last)

    # Only as a transposed convolution does ATen add a bias before it rounds.
    stride, padding, dilation, _, _, groups = options
    axes = zip(size, padding, weight.shape[2:], dilation, stride, strict=True)
    unread = [(n + 2 * p - (k - 1) * d - 1) % s for n, p, k, d, s in axes]
    options = stride, padding, dilation, True, unread, groups
    if wide := _wider_dtype(grad_output, weight, options, size, geometry):
        grad_output, weight, bias = grad_output.to(wide), weight.to(wide), bias.to(wide)
    result = torch.convolution(grad_output, weight, bias, *options)
    return laid_out(result, channels_last, dtype)


@as_kernel
def grad_weight(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry, channels_last: bool
) -> Tensor:
    """It works in that format, and gives a wider dtype if it had to use one."""
    if not _can_pad(geometry):
        input, geometry = pad(input, geometry), geometry.without_padding()
    input, geometry = unstrided(input, kernel_size, geometry)
    shape = grad_output.shape[1], input.shape[1] // geometry.groups, *kernel_size
    grad_output, input = laid_out(grad_output, channels_last), laid_out(input, channels_last)
    weight, options = empty(shape, input, channels_last), _options(geometry)
    if wide := _wider_dtype(input, weight, options, input.shape[2:], geometry):
        grad_output, input, weight = grad_output.to(wide), input.to(wide), weight.to(wide)
    needs = False, True, False
    return _convolution_backward(grad_output, input, weight, None, *options, needs)[1]


def _wider_dtype(
    first: Tensor, weight: Tensor, options: tuple[Any, ...], size: Shape, geometry: Geometry
) -> torch.dtype | None:
    """One in which ATen gets this call right, if it would not in the tensors' own.

    `size` is that of the ordinary convolution's input.
    """
    if not first.is_cpu or first.dtype == torch.float64:
        return None
    if upsets_onednn(size, weight.shape[2:], geometry):
        return torch.float64  # Which it has no kernels for.
    # Torch's own CPU kernels round their partial sums to 16 bits.
    is_narrow = first.itemsize == 2 and not runs_on_onednn(first, weight, None, *options)
    return torch.float32 if is_narrow else None


def _can_pad(geometry: Geometry) -> bool:
    dims, padding = len(geometry.stride), geometry.padding
    return padding[:dims] == padding[dims:] and (
        geometry.padding_mode == "zeros" or not any(padding)
    )


def _options(geometry: Geometry) -> tuple[Any, ...]:
    """ATen's stride, padding, dilation, transposed, output_padding and groups."""
    stride, padding, dilation, groups, _ = geometry
    return stride, padding[: len(stride)], dilation, False, (0,) * len(stride), groups


def _stand_in(shape: Shape, lender: Tensor, channels_last: bool) -> Tensor:
    """For ATen to read a shape and a layout from. It would fill a copy of an expanded tensor."""
    if lender.untyped_storage().nbytes() < math.prod(shape) * lender.itemsize:
        return empty(shape, lender, channels_last)
    return lender.as_strided(shape, _strides(shape, channels_last), 0)


def laid_out(tensor: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """With the format's exact strides, even where a size is 1: oneDNN can misread any others."""
    tensor = tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)
    strides = _strides(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    tensor = tensor.contiguous(memory_format=memory_format(channels_last, tensor.dim()))
    return tensor.as_strided(tensor.shape, strides)


@lru_cache(maxsize=4096)
def _strides(shape: Shape, channels_last: bool) -> tuple[int, ...]:
    layout = memory_format(channels_last, len(shape))
    return torch.empty(shape, device="meta", memory_format=layout).stride()

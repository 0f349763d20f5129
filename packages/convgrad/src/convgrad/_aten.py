"""The torch engine: ATen's convolutions, which are oneDNN's on the CPU and cuDNN's on CUDA.

`_native.py` has the same five functions. Their arguments have been checked, and none is empty.
"""

import math
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals import runs_on_onednn
from gradops_utils.arguments import is_channels_last, memory_format

from ._chunks import samples_per_chunk
from ._geometry import Geometry, Shape
from ._groups import sets_to_groups
from ._padding import grad_input_through_padding, pad
from ._tensors import empty

_convolution_backward = torch.ops.aten.convolution_backward.default


def _without_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Dtypes are settled by now, and a float32 tensor may be one that was widened on purpose."""

    @wraps(function)
    def wrapper(first: Tensor, *rest: Any) -> Tensor:
        device = first.device.type
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
            return function(first, *rest)
        with torch.autocast(device, enabled=False):
            return function(first, *rest)

    return wrapper


@_without_autocast
def output(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    dtype = input.dtype
    if not _can_pad(geometry):
        input, geometry = pad(input, geometry), geometry.without_padding()
    options = _options(geometry)
    if _sums_narrowly(input, weight, options):
        input, weight, bias = input.float(), weight.float(), None if bias is None else bias.float()
    result = torch.convolution(input, _laid_out(weight, channels_last), bias, *options)
    return _laid_out(result, channels_last, dtype)


@_without_autocast
def grad_input(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Shape,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    dtype, arguments = weight.dtype, (grad_output, weight, bias, size, geometry, channels_last)
    if not _can_pad(geometry):
        return grad_input_through_padding(grad_input, *arguments)
    options = _options(geometry)
    if bias is None:
        shape = len(grad_output), weight.shape[1] * geometry.groups, *size
        input = _stand_in(shape, grad_output, channels_last)
        if _sums_narrowly(input, weight, options):
            return grad_input(grad_output.float(), weight.float(), *arguments[2:]).to(dtype)
        operands = grad_output, input, _laid_out(weight, channels_last), None
        result, _, _ = _convolution_backward(*operands, *options, (True, False, False))
        return _laid_out(result, channels_last)

    # Only as a transposed convolution does ATen add a bias before it rounds.
    stride, padding, dilation, _, _, groups = options
    axes = zip(size, padding, weight.shape[2:], dilation, stride, strict=True)
    unread = [(n + 2 * p - (k - 1) * d - 1) % s for n, p, k, d, s in axes]
    options = stride, padding, dilation, True, unread, groups
    if _sums_narrowly(grad_output, weight, options):
        grad_output, weight, bias = grad_output.float(), weight.float(), bias.float()
    result = torch.convolution(grad_output, _laid_out(weight, channels_last), bias, *options)
    return _laid_out(result, channels_last, dtype)


@_without_autocast
def grad_weight(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Shape,
    sets: int,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    if sets == 1:
        result = _summed_grad_weight(grad_output, input, kernel_size, geometry)
        return _laid_out(result, channels_last, input.dtype)
    shape = sets * grad_output.shape[1], input.shape[1] // geometry.groups, *kernel_size
    result, done = empty(shape, input, channels_last), 0
    for part in _set_gradients(grad_output, input, kernel_size, sets, sets, geometry, input.dtype):
        result[done : done + len(part)] = part
        done += len(part)
    return result


@_without_autocast
def grad_weight_norm(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Tensor:
    batch, wide = len(input), torch.promote_types(input.dtype, torch.float32)
    # Squares leave float32's range long before the gradients do. Some devices have nothing wider.
    squares = torch.float64 if input.device.type in ("cpu", "cuda") else wide
    parts = _set_gradients(grad_output, input, kernel_size, batch, -(-batch // 4), geometry, wide)
    by_sample = (part.unflatten(0, (-1, grad_output.shape[1])).flatten(1) for part in parts)
    norms = [torch.linalg.vector_norm(part, dim=1, dtype=squares) for part in by_sample]
    return torch.cat(norms).to(wide)


@_without_autocast
def grad_bias(grad_output: Tensor, sets: int) -> Tensor:
    wide = torch.promote_types(grad_output.dtype, torch.float32)
    sums = grad_output.unflatten(0, (sets, -1)).sum(
        [1, *range(3, grad_output.dim() + 1)], dtype=wide
    )
    return sums.flatten().to(grad_output.dtype)


def _summed_grad_weight(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Tensor:
    if not _can_pad(geometry):
        input, geometry = pad(input, geometry), geometry.without_padding()
    shape = grad_output.shape[1], input.shape[1] // geometry.groups, *kernel_size
    weight, options = empty(shape, input, is_channels_last(input)), _options(geometry)
    if _sums_narrowly(input, weight, options):
        grad_output, input, weight = grad_output.float(), input.float(), weight.float()
    return _convolution_backward(grad_output, input, weight, None, *options, (False, True, False))[
        1
    ]


def _set_gradients(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Shape,
    sets: int,
    most: int,
    geometry: Geometry,
    dtype: torch.dtype,
) -> Iterator[Tensor]:
    """The gradients of at most `most` sets at a time, as those of one grouped convolution."""
    each = len(input) // sets
    weights = grad_output.shape[1] * input.shape[1] // geometry.groups * math.prod(kernel_size)
    elements = weights + (input.numel() + grad_output.numel()) // sets
    chunk = each * min(samples_per_chunk(elements * dtype.itemsize, input.device), most)
    for dy, x in zip(grad_output.split(chunk), input.split(chunk), strict=True):
        count = len(x) // each
        dy, x = sets_to_groups(dy.to(dtype), count), sets_to_groups(x.to(dtype), count)
        yield _summed_grad_weight(dy, x, kernel_size, geometry.with_groups(geometry.groups * count))


def _can_pad(geometry: Geometry) -> bool:
    dims, padding = len(geometry.stride), geometry.padding
    return padding[:dims] == padding[dims:] and (
        geometry.padding_mode == "zeros" or not any(padding)
    )


def _options(geometry: Geometry) -> tuple[Any, ...]:
    """ATen's stride, padding, dilation, transposed, output_padding and groups."""
    stride, padding, dilation, groups, _ = geometry
    return stride, padding[: len(stride)], dilation, False, (0,) * len(stride), groups


def _sums_narrowly(input: Tensor, weight: Tensor, options: tuple[Any, ...]) -> bool:
    """Whether torch would round its partial sums to 16 bits, as its own CPU kernels do."""
    return (
        input.is_cpu and input.itemsize == 2 and not runs_on_onednn(input, weight, None, *options)
    )


def _stand_in(shape: Shape, lender: Tensor, channels_last: bool) -> Tensor:
    """For ATen to read a shape and a layout from. It would fill a copy of an expanded tensor."""
    if lender.untyped_storage().nbytes() < math.prod(shape) * lender.itemsize:
        return empty(shape, lender, channels_last)
    if not channels_last:
        return lender.as_strided((math.prod(shape),), (1,), 0).view(shape)
    return _stand_in((shape[0], *shape[2:], shape[1]), lender, False).movedim(-1, 1)


def _laid_out(tensor: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)
    return tensor.contiguous(memory_format=memory_format(channels_last, tensor.dim()))

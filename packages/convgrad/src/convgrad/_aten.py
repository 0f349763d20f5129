"""The torch engine. `_native.py` has the same five functions."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradops_utils.arguments import accumulator_dtype, is_channels_last
from gradops_utils.conv import aten
from gradops_utils.conv.aten import as_kernel, laid_out
from gradops_utils.conv.chunks import samples_per_chunk
from gradops_utils.conv.geometry import Geometry, Shape
from gradops_utils.conv.tensors import empty

from ._groups import sets_to_groups

output, grad_input = aten.output, aten.grad_input


@as_kernel
def grad_weight(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Shape,
    sets: int,
    geometry: Geometry,
    channels_last: bool,
) -> Tensor:
    shape = sets * grad_output.shape[1], input.shape[1] // geometry.groups, *kernel_size
    if not (grad_output.numel() and input.numel()):
        return empty(shape, input, channels_last).zero_()
    if sets == 1:
        result = aten.grad_weight(
            grad_output, input, kernel_size, geometry, is_channels_last(input)
        )
        return laid_out(result, channels_last, input.dtype)
    result, done = empty(shape, input, channels_last), 0
    for part in _set_gradients(grad_output, input, kernel_size, sets, sets, geometry, input.dtype):
        result[done : done + len(part)] = part
        done += len(part)
    return result


@as_kernel
def grad_weight_norm(
    grad_output: Tensor, input: Tensor, kernel_size: Shape, geometry: Geometry
) -> Tensor:
    batch, wide = len(input), accumulator_dtype(input)
    if not (grad_output.numel() and input.numel()):
        return input.new_zeros(batch, dtype=wide)
    # Squares leave float32's range long before the gradients do. Some devices have nothing wider.
    squares = torch.float64 if input.device.type in ("cpu", "cuda") else wide
    parts = _set_gradients(grad_output, input, kernel_size, batch, -(-batch // 4), geometry, wide)
    by_sample = (part.unflatten(0, (-1, grad_output.shape[1])).flatten(1) for part in parts)
    norms = [torch.linalg.vector_norm(part, dim=1, dtype=squares) for part in by_sample]
    return torch.cat(norms).to(wide)


@as_kernel
def grad_bias(grad_output: Tensor, sets: int) -> Tensor:
    by_set = grad_output.unflatten(0, (sets, len(grad_output) // max(sets, 1)))
    sums = by_set.sum([1, *range(3, by_set.dim())], dtype=accumulator_dtype(grad_output))
    return sums.flatten().to(grad_output.dtype)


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
        yield aten.grad_weight(
            dy, x, kernel_size, geometry.with_groups(geometry.groups * count), is_channels_last(x)
        )

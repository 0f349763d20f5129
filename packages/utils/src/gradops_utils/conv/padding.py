"""Padding for the engines that cannot do it themselves, and its transpose."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import accumulator_dtype, is_channels_last, memory_format
from .chunks import samples_per_chunk
from .geometry import Geometry
from .problem import Problem
from .tensors import empty


def pad(input: Tensor, geometry: Geometry) -> Tensor:
    pads, mode = geometry.pads(), geometry.padding_mode
    flat = [max(n, 0) for pair in reversed(pads) for n in pair]
    if mode == "zeros":
        kept = *input.shape[:2], *geometry.padded_size(input.shape[2:])
        return F.pad(input, flat)[tuple(map(slice, kept))]
    axes = list(zip(pads, input.shape[2:], strict=True))
    # On CUDA, torch's deterministic gradient cannot be trusted with a pixel that both ends reflect.
    overlaps = input.is_cuda and mode == "reflect" and any(sum(pair) >= n - 1 for pair, n in axes)
    if mode != "circular" and not overlaps:
        return F.pad(input, flat, mode)
    # Torch's circular padding wraps only once, and forgets the memory format.
    layout = memory_format(is_channels_last(input), input.dim())
    if mode == "circular" and all(max(pair) <= n for pair, n in axes):
        return F.pad(input, flat, mode).contiguous(memory_format=layout)
    return pad_by_index(input, geometry).contiguous(memory_format=layout)


def pad_by_index(input: Tensor, geometry: Geometry) -> Tensor:
    """Like `F.pad`, but circular padding may wrap any number of times."""
    mode, pads = geometry.padding_mode, geometry.pads()
    if mode == "zeros":
        return F.pad(input, [pad for pair in reversed(pads) for pad in pair])
    for dim, (before, after) in enumerate(pads, 2):
        last = input.shape[dim] - 1
        index = torch.arange(-before, last + 1 + after, device=input.device)
        if mode == "reflect":
            index = last - (last - index.abs()).abs()
        elif mode == "circular":  # ONNX's exporter takes a symbolic divisor only as a tensor.
            index = index % torch.full_like(index, last + 1)
        else:
            index = index.clamp(0, last)
        input = input.index_select(dim, index)
    return input


def grad_input_through_padding(
    bind: Callable[[Problem], Callable[..., Tensor]],
    problem: Problem,
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Has an engine differentiate the padded input, a chunk at a time, and folds the result."""
    geometry, result = problem.geometry, empty(problem.input, weight, problem.channels_last)
    # Folding adds, so a 16-bit gradient must not be rounded before it.
    wide = accumulator_dtype(weight)
    weight, padded = weight.to(wide), problem.padded()._replace(dtype=wide)
    elements = max(math.prod(padded.input[1:]), math.prod(padded.output[1:]))
    chunk = samples_per_chunk(elements * wide.itemsize, weight.device)

    for dy, dx in zip(grad_output.split(chunk), result.split(chunk), strict=True):
        grad = bind(padded.with_batch(len(dy)))(dy.to(wide), weight, None)
        for dim, (before, after) in enumerate(geometry.pads(), 2):
            grad = _fold(grad.movedim(dim, 0), before, after, geometry.padding_mode).movedim(0, dim)
        dx.copy_(grad if bias is None else grad.add_(bias.view(-1, *[1] * (dx.dim() - 2))))
    return result


def _fold(padded: Tensor, before: int, after: int, mode: str) -> Tensor:
    """Adds dimension 0's padding onto the elements that it copied, in place if possible."""
    size = len(padded) - before - after
    if after < 0 or (mode == "circular" and max(before, after) > size):
        zeros = (0, -after) if after < 0 else (-before % size, -after % size)
        padded = F.pad(padded, (0, 0) * (padded.dim() - 1) + zeros)
        return padded[before:] if after < 0 else padded.unflatten(0, (-1, size)).sum(0)

    head, inside, tail = padded.split([before, size, after])
    if mode == "reflect":
        inside[1 : 1 + before].add_(head.flip(0))
        inside[size - 1 - after : size - 1].add_(tail.flip(0))
    elif mode == "replicate":
        inside[0].add_(head.sum(0))
        inside[-1].add_(tail.sum(0))
    elif mode == "circular":
        inside[size - before :].add_(head)
        inside[:after].add_(tail)
    return inside

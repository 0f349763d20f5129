"""Per-set gradients and per-sample norms, which ATen lacks, composed of its other ops."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradops_utils.arguments import accumulator_dtype, is_channels_last
from gradops_utils.conv import aten
from gradops_utils.conv.chunks import samples_per_chunk
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.tensors import channel_sums, empty

from ._groups import sets_to_groups


def grad_weight(
    problem: Problem, sets: int, channels_last: bool, grad_output: Tensor, input: Tensor
) -> Tensor:
    result, done = empty((sets * problem.weight[0], *problem.weight[1:]), input, channels_last), 0
    for part in _set_gradients(problem, grad_output, input, sets, sets, input.dtype):
        result[done : done + len(part)] = part
        done += len(part)
    return result


def grad_weight_norm(problem: Problem, grad_output: Tensor, input: Tensor) -> Tensor:
    batch, wide = len(input), accumulator_dtype(input)
    # Squares leave float32's range long before the gradients do. Some devices have nothing wider.
    squares = torch.float64 if input.device.type in ("cpu", "cuda") else wide
    parts = _set_gradients(problem, grad_output, input, batch, -(-batch // 4), wide)
    by_sample = (part.unflatten(0, (-1, grad_output.shape[1])).flatten(1) for part in parts)
    norms = [torch.linalg.vector_norm(part, dim=1, dtype=squares) for part in by_sample]
    return torch.cat(norms).to(wide)


def grad_bias(grad_output: Tensor, sets: int) -> Tensor:
    pixels, wide = tuple(range(2, grad_output.dim())), accumulator_dtype(grad_output)
    if sets == 1:
        return channel_sums(grad_output, pixels, wide).to(grad_output.dtype)
    by_sample = grad_output.sum(pixels, dtype=wide)
    sums = by_sample.unflatten(0, (sets, len(grad_output) // max(sets, 1))).sum(1)
    return sums.flatten().to(grad_output.dtype)


def _set_gradients(
    problem: Problem, grad_output: Tensor, input: Tensor, sets: int, most: int, dtype: torch.dtype
) -> Iterator[Tensor]:
    """The gradients of at most `most` sets at a time, as those of one grouped convolution."""
    each, geometry = len(input) // sets, problem.geometry
    elements = math.prod(problem.weight) + (input.numel() + grad_output.numel()) // sets
    chunk = each * min(samples_per_chunk(elements * dtype.itemsize, input.device), most)
    for dy, x in zip(grad_output.split(chunk), input.split(chunk), strict=True):
        count = len(x) // each
        dy, x = sets_to_groups(dy.to(dtype), count), sets_to_groups(x.to(dtype), count)
        weight = count * problem.weight[0], *problem.weight[1:]
        grouped = geometry._replace(groups=geometry.groups * count)
        yield aten.grad_weight(Problem.of(x.shape, weight, grouped, x, is_channels_last(x)))(dy, x)

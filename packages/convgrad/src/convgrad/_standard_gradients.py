"""The gradients in ops that ONNX and TorchScript have, for any batch and size.

They favour standard operators over memory: a weight's gradient gathers the whole patch matrix.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops_utils import Tensors
from gradops_utils._torch_internals.tracers import untraced
from gradops_utils.conv.aten import CONVOLUTIONS, TRANSPOSED
from gradops_utils.conv.geometry import Geometry, Shape
from gradops_utils.conv.padding import pad_by_index
from gradops_utils.errors import as_torchs

from ._plan import Gradient, Steps, check_gradient, check_gradient_tensors


def gradient(
    which: Gradient, tensors: Tensors, size: Shape | None, steps: Steps, transposed: bool
) -> Tensor:
    try:
        with untraced():
            _, weight_size, geometry = check_gradient(tensors, which, size, steps, transposed)
    except (ValueError, TypeError) as error:
        raise as_torchs(error) from None
    grad_output, input, weight = tensors
    if transposed:  # The output padding is read off the shapes anew in each run.
        geometry = geometry._replace(padding=[*geometry.padding[: len(geometry.stride)]] * 2)
    if which == "input":
        shape: Any = size if input is None else input.shape
        of_input = _grad_input_of_transposed if transposed else _grad_input
        return of_input(grad_output, weight, shape[2:], geometry)

    first, second = (input, grad_output) if transposed else (grad_output, input)
    rows, columns = _as_matrices(first, second, weight_size, geometry)
    if which == "weight":
        rows, columns = (t.permute(1, 2, 0, 3).flatten(2) for t in (rows, columns))
    grads = rows @ columns.transpose(-1, -2)
    if which == "norm":  # Squares leave float32's range long before the gradients do.
        wide = grads.flatten(1).double()
        return (wide * wide).sum(1).sqrt()
    return grads.reshape(*weight_size) if which == "weight" else grads.reshape(-1, *weight_size)


def grad_bias(grad_output: Tensor) -> Tensor:
    check_gradient_tensors(grad_output)
    return grad_output.sum([0, *range(2, grad_output.dim())])


def _as_matrices(
    grad_output: Tensor, input: Tensor, weight_size: Shape, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """`grad_output` and the input's patches, each as (N, groups, rows, pixels)."""
    groups, dims = geometry.groups, len(geometry.stride)
    patches = pad_by_index(input, geometry)
    for dim in range(dims):
        taps = torch.arange(weight_size[2 + dim], device=input.device) * geometry.dilation[dim]
        starts = torch.arange(grad_output.shape[2 + dim], device=input.device)
        index = taps[:, None] + starts * geometry.stride[dim]
        patches = patches[(slice(None),) * (2 + 2 * dim) + (index,)]
    order = *range(2, 2 + 2 * dims, 2), *range(3, 2 + 2 * dims, 2)
    patches, rows = patches.permute(0, 1, *order), grad_output.flatten(2)
    pixels = rows.shape[2]
    return (
        rows.reshape(-1, groups, weight_size[0] // groups, pixels),
        patches.reshape(-1, groups, math.prod(weight_size[1:]), pixels),
    )


def _grad_input_of_transposed(
    grad_output: Tensor, weight: Tensor, size: Shape, geometry: Geometry
) -> Tensor:
    stride, padding, dilation, groups, _ = geometry
    dims = len(stride)
    grad = CONVOLUTIONS[dims - 1](
        grad_output, weight, None, stride, padding[:dims], dilation, groups
    )
    return grad[(slice(None),) * 2 + tuple(map(slice, size))]


def _grad_input(grad_output: Tensor, weight: Tensor, size: Shape, geometry: Geometry) -> Tensor:
    stride, _, dilation, groups, mode = geometry
    grad = TRANSPOSED[len(stride) - 1](grad_output, weight, None, stride, 0, 0, groups, dilation)
    for dim, (n, (before, after)) in enumerate(zip(size, geometry.pads(), strict=True), 2):
        grad = grad.transpose(dim, -1)
        grad = F.pad(grad, [0, before + n + after - grad.shape[-1]])  # Pixels that no window read.
        grad = _fold(grad, before, n, after, mode).transpose(dim, -1)
    return grad


def _fold(padded: Tensor, before: int, size: int, after: int, mode: str) -> Tensor:
    """Adds the last dimension's padding onto the elements that it copied."""
    inside = padded[..., before : before + size]
    if mode == "zeros":
        return inside
    if mode == "circular":
        periods = F.pad(padded, [(size - 1) * before % size, (size - 1) * after % size])
        return periods.reshape(*inside.shape[:-1], -1, size).sum(-2)
    if before:
        head = padded[..., :before]
        if mode == "reflect":
            inside = inside + F.pad(head.flip(-1), [1, size - 1 - before])
        else:
            inside = inside + F.pad(head.sum(-1, keepdim=True), [0, size - 1])
    if after:
        tail = padded[..., -after:]
        if mode == "reflect":
            inside = inside + F.pad(tail.flip(-1), [size - 1 - after, 1])
        else:
            inside = inside + F.pad(tail.sum(-1, keepdim=True), [size - 1, 0])
    return inside

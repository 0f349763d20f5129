"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

from typing import Any

import torch
from torch import Tensor

from gradops_utils.conv.geometry import Shape
from gradops_utils.conv.reference import conv, conv_transpose

__all__ = [
    "conv",
    "conv_transpose",
    "grad_bias",
    "grad_input",
    "grad_weight",
    "per_sample_grad_norm",
    "per_sample_grad_weight",
]


def grad_input(input_size: Shape, weight: Tensor, grad_output: Tensor, **geometry: Any) -> Tensor:
    def loss(input: Tensor) -> Tensor:
        return _form(input, weight, grad_output, **geometry)

    return torch.func.grad(loss)(weight.new_zeros(input_size))


def grad_weight(input: Tensor, weight_size: Shape, grad_output: Tensor, **geometry: Any) -> Tensor:
    def loss(weight: Tensor) -> Tensor:
        return _form(input, weight, grad_output, **geometry)

    return torch.func.grad(loss)(input.new_zeros(weight_size))


def grad_bias(grad_output: Tensor) -> Tensor:
    return grad_output.sum([0, *range(2, grad_output.dim())])


def per_sample_grad_weight(
    input: Tensor, weight_size: Shape, grad_output: Tensor, **geometry: Any
) -> Tensor:
    if len(input) == 0:
        return (input.sum() * grad_output.sum()).expand(0, *weight_size)
    samples = zip(input[:, None], grad_output[:, None], strict=True)
    return torch.stack([grad_weight(x, weight_size, dy, **geometry) for x, dy in samples])


def per_sample_grad_norm(
    input: Tensor, weight_size: Shape, grad_output: Tensor, **geometry: Any
) -> Tensor:
    grads = per_sample_grad_weight(input, weight_size, grad_output, **geometry)
    return grads.square().flatten(1).sum(1).sqrt()


def _form(
    input: Tensor, weight: Tensor, grad_output: Tensor, transposed: bool = False, **geometry: Any
) -> Tensor:
    """The trilinear form whose derivatives are the output and the two gradients."""
    if not transposed:
        return (conv(input, weight, **geometry) * grad_output).sum()
    output = conv(grad_output, weight, **geometry)
    return (output[tuple(map(slice, input.shape))] * input).sum()

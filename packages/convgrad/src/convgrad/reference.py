"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

from typing import Any

import torch
from torch import Tensor

from gradops_utils.conv.geometry import Shape
from gradops_utils.conv.reference import conv, conv_transpose

__all__ = [
    "causal_conv1d",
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
        return grad_weight(input, weight_size, grad_output, **geometry).expand(0, *weight_size)
    samples = zip(input[:, None], grad_output[:, None], strict=True)
    return torch.stack([grad_weight(x, weight_size, dy, **geometry) for x, dy in samples])


def per_sample_grad_norm(
    input: Tensor, weight_size: Shape, grad_output: Tensor, **geometry: Any
) -> Tensor:
    grads = per_sample_grad_weight(input, weight_size, grad_output, **geometry)
    return grads.square().flatten(1).sum(1).sqrt()


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the final states."""
    batch, channels, length = x.shape
    span = (weight.shape[1] - 1) * dilation
    states = x.new_zeros(batch, channels, span) if initial_states is None else initial_states
    ids = x.new_zeros(batch, length, dtype=torch.int64) if seq_idx is None else seq_idx
    history = torch.cat([states, x], 2)

    # Each step's sequence, counted from that of the states. Padding is in none, so it matches none.
    ids = torch.cat([ids[:, :1].expand(-1, span) if length else ids.new_zeros(batch, span), ids], 1)
    starts = torch.cat([torch.zeros_like(ids[:, :1]), ids[:, 1:] != ids[:, :-1]], 1)
    sequence = starts.cumsum(1).double().where(ids >= 0, torch.nan).unsqueeze(1)

    steps = torch.arange(length, device=x.device)
    reads = steps[:, None] + dilation * torch.arange(weight.shape[1], device=x.device)
    is_read = sequence[:, :, reads] == sequence[:, :, span:, None]
    z = (history[:, :, reads].where(is_read, 0) * weight.unsqueeze(1)).sum(3)
    z = z if bias is None else z + bias.unsqueeze(1)
    output = (z if activation is None else z * z.sigmoid()).where(is_read[..., -1], 0)
    return output, history.where(sequence == sequence[:, :, -1:], 0)[:, :, length:]


def _form(
    input: Tensor, weight: Tensor, grad_output: Tensor, transposed: bool = False, **geometry: Any
) -> Tensor:
    """The trilinear form whose derivatives are the output and the two gradients."""
    if not transposed:
        return (conv(input, weight, **geometry) * grad_output).sum()
    output = conv(grad_output, weight, **geometry)
    return (output[tuple(map(slice, input.shape))] * input).sum()

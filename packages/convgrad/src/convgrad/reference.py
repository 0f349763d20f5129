"""The definitions, in plain torch: unchecked, and slow. Tests compare against them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._geometry import Geometry, Ints, Padding, Shape, make_geometry, per_axis

__all__ = [
    "conv",
    "conv_transpose",
    "grad_bias",
    "grad_input",
    "grad_weight",
    "per_sample_grad_norm",
    "per_sample_grad_weight",
]


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """Of a batch, in as many dimensions as the weight has."""
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups, padding_mode)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3]
    padded = _pad(input, geometry)
    return convolve(padded, weight, bias, geometry.stride, 0, geometry.dilation, groups)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The full transposed convolution, extended by `output_padding`, then cropped by `padding`."""
    dims = weight.dim() - 2
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[dims - 1]
    output = convolve(input, weight, None, geometry.stride, 0, 0, groups, geometry.dilation)
    for dim, extra in enumerate(per_axis(output_padding, "output_padding", dims, 0)):
        output = F.pad(output, [0, 0] * (dims - 1 - dim) + [0, extra])
        crop = geometry.padding[dim]
        output = output.narrow(2 + dim, crop, output.shape[2 + dim] - 2 * crop)
    return output if bias is None else output + bias.view(-1, *[1] * dims)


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


def _pad(input: Tensor, geometry: Geometry) -> Tensor:
    """Like `F.pad`, but circular padding may wrap any number of times."""
    mode, pads = geometry.padding_mode, geometry.pads()
    if mode == "zeros":
        return F.pad(input, [pad for pair in reversed(pads) for pad in pair])
    for dim, (before, after) in enumerate(pads, 2):
        last = input.shape[dim] - 1
        index = torch.arange(-before, last + 1 + after, device=input.device)
        if mode == "reflect":
            index = last - (last - index.abs()).abs()
        else:
            index = index % (last + 1) if mode == "circular" else index.clamp(0, last)
        input = input.index_select(dim, index)
    return input

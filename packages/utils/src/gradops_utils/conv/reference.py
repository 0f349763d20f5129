"""The definitions of both kinds of convolution, in plain torch: unchecked, and slow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import Ints, Padding, make_geometry, per_axis
from .onednn import unstrided
from .padding import pad_by_index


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
    """A convolution in as many dimensions as the weight has."""
    if input.dim() < weight.dim():
        steps = stride, padding, dilation, groups
        return conv(input[None], weight, bias, *steps, padding_mode=padding_mode)[0]
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups, padding_mode)
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[weight.dim() - 3]
    outputs, weight = weight.shape[0], _nonempty(weight, groups, 1)
    input = _nonempty(input, None, groups)
    padded, geometry = pad_by_index(input, geometry), geometry.without_padding()
    padded, geometry = unstrided(padded, weight.shape[2:], geometry)
    if outputs == 0:
        return convolve(padded, weight, None, geometry.stride, 0, geometry.dilation, groups)[:, :0]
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
    if input.dim() < weight.dim():
        steps = stride, padding, output_padding, groups, dilation
        return conv_transpose(input[None], weight, bias, *steps)[0]
    dims = weight.dim() - 2
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups)
    convolve = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[dims - 1]
    operands = _nonempty(input, None, groups), _nonempty(weight, groups, 1)
    output = convolve(*operands, None, geometry.stride, 0, 0, groups, geometry.dilation)
    output = output if weight.shape[1] else output[:, :0]
    for dim, extra in enumerate(per_axis(output_padding, "output_padding", dims, 0)):
        output = F.pad(output, [0, 0] * (dims - 1 - dim) + [0, extra])
        crop = geometry.padding[dim]
        output = output.narrow(2 + dim, crop, output.shape[2 + dim] - 2 * crop)
    if bias is not None and bias.dtype == torch.complex32:  # Torch cannot sum in complex32.
        return (output + bias.to(torch.complex64).view(-1, *[1] * dims)).to(bias.dtype)
    return output if bias is None else output + bias.view(-1, *[1] * dims)


def _nonempty(tensor: Tensor, first: int | None, second: int) -> Tensor:
    """Torch takes no layer without channels, so an empty first or second dimension gets zeros."""
    extra = [0, 0 if tensor.shape[1] else second, 0, 0 if tensor.shape[0] else first or 0]
    return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + extra) if any(extra) else tensor

"""A convolution's epilogue and its backward pass, in torch's ops. csrc/params.h describes them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.tensors import channel_sums


def epilogue(
    sums: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    channels: int,
    groups: int,
    relu: bool,
) -> Tensor:
    """As the kernels compute it: into a new tensor, and rounded once."""
    y = _converted(resize_groups(sums, channels, groups), accumulator_dtype(sums))
    return epilogue_in_place(y, bias, scale, residual, channels, groups, relu).to(sums.dtype)


def epilogue_in_place(
    sums: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    channels: int,
    groups: int,
    relu: bool,
) -> Tensor:
    """As a model in torch would compute it, on sums whose channels are not padded."""
    if scale is not None and bias is not None:
        torch.addcmul(bias, sums, scale, out=sums)
    elif scale is not None:
        sums *= scale
    elif bias is not None:
        sums += bias
    if residual is not None:
        sums += residual
    return sums.relu_() if relu else sums


def epilogue_backward(
    grad_output: Tensor,
    y: Tensor | None,
    scale: Tensor | None,
    padded: int,
    groups: int,
    needs_sums: bool,
    needs_bias: bool,
    needs_residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of sums, bias and residual. One that is not needed has no elements."""
    masked = grad_output if y is None else torch.ops.aten.threshold_backward(grad_output, y, 0)
    wide = accumulator_dtype(masked)
    grads = [masked.new_empty(0), masked.new_empty(0, dtype=wide), masked.new_empty(0)]
    if needs_sums and scale is not None:
        scaled = torch.mul(masked, scale, out=masked.new_empty(masked.shape))
        grads[0] = resize_groups(scaled, padded, groups)
    elif needs_sums:
        is_shared = masked is grad_output or needs_residual
        sums = resize_groups(masked, padded, groups)
        grads[0] = _converted(sums, sums.dtype) if is_shared else sums.contiguous()
    if needs_bias:
        grads[1] = channel_sums(masked, (1, 2), wide)
    if needs_residual:
        grads[2] = _converted(masked, masked.dtype) if y is None else masked.contiguous()
    return grads[0], grads[1], grads[2]


def resize_groups(tensor: Tensor, size: int, groups: int, dim: int = 3) -> Tensor:
    """Pads each group along `dim` with zeros, or cuts it, for a total of `size`."""
    if tensor.shape[dim] == size:
        return tensor
    padding = [0, 0] * (tensor.dim() - 1 - dim) + [0, (size - tensor.shape[dim]) // groups]
    return F.pad(tensor.unflatten(dim, (groups, -1)), padding).flatten(dim, dim + 1)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

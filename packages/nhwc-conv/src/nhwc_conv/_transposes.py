"""Copies between the two memory formats on the CPU, where torch moves one element at a time."""

from typing import Any

import torch
from torch import Tensor

from gradops_utils import _torch_internals as internals
from gradops_utils.arguments import KERNEL_DTYPES
from gradops_utils.ops import is_recorded

from ._native import define_for_cpu, extension
from ._shapes import as_nchw, as_nhwc

_contiguous = define_for_cpu("_native_contiguous(Tensor x) -> Tensor")

_FEWEST_ELEMENTS = 2**16  # Torch copies fewer in the time that it takes to call a Function.


def to_contiguous(tensor: Tensor) -> Tensor:
    """A copy with the contiguous format's exact strides, which later ops read even at size 1."""
    if _suits_kernel(tensor, torch.channels_last):
        return _function.apply(tensor) if is_recorded(tensor) else forward(None, tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def is_planar(weight: Tensor) -> bool:
    """Whether it has the contiguous format's strides, even if both formats would hold it alike."""
    return weight.is_contiguous() and weight.stride(1) >= weight.stride(2)


def as_weight_gradient(nhwc: Tensor, planar: bool) -> Tensor:
    """In the weight's shape and format. Autograd would copy another slowly, and DDP would warn."""
    grad = as_nchw(nhwc)
    if not planar:
        return grad
    return grad.view(-1).view(grad.shape) if grad.is_contiguous() else to_contiguous(grad)


def _suits_kernel(tensor: Tensor, layout: torch.memory_format) -> bool:
    return (
        internals.is_plain_eager((tensor,))
        and tensor.numel() >= _FEWEST_ELEMENTS
        and tensor.dim() == 4
        and tensor.dtype in KERNEL_DTYPES
        and tensor.is_contiguous(memory_format=layout)
        and extension.backend(tensor.device) == "cpu"
    )


def forward(ctx: Any, tensor: Tensor) -> Tensor:
    with internals.as_kernel():
        return _contiguous(tensor.flatten(2)).view(tensor.shape)


def backward(ctx: Any, grad: Tensor) -> Tensor:
    """The layer before would otherwise transpose the gradient in each of its kernels."""
    if torch.is_grad_enabled() or not _suits_kernel(grad, torch.contiguous_format):
        return grad
    with internals.as_kernel():
        pixels = as_nhwc(grad)
        return as_nchw(_contiguous(pixels.flatten(1, 2)).view(pixels.shape))


_function = internals.single_level_function("ToContiguous", forward, backward)

"""The public functions: each checks its arguments, follows autocast, and calls an op."""

import torch
from torch import Tensor

from gradops_utils.arguments import (
    KERNEL_DTYPES,
    check_dense,
    check_same_device,
    check_tensor,
    is_channels_last,
)

from . import _ops
from ._form import Dims, Form, cumulative, total

__all__ = ["cumprod", "leave_one_out", "prod", "prod_backward", "segment_cumprod", "segment_prod"]

_HALF_DTYPES = torch.bfloat16, torch.float16


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.prod`, over one dimension, a tuple of them, or all.

    With `dtype`, the input is first cast to it. Integer and complex products are torch's own.
    """
    check_dense(input, "input")
    form = total(input, dim, keepdim)
    if (dtype or input.dtype) not in KERNEL_DTYPES:
        for each in reversed(form.dims):
            input = torch.prod(input, each, keepdim, dtype=dtype)
        return input
    return _follow_format(_product(input, None, form, dtype), input)


def cumprod(
    input: Tensor,
    dim: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.cumprod`: output[i] is the product of input[:i + 1] along `dim`.

    Args:
        exclusive: leaves input[i] itself out, so the first output is 1.
        reverse: multiplies from the far end, so output[i] is the product of input[i:].
        dtype: what the input is first cast to. Integer and complex products are torch's own.
    """
    check_dense(input, "input")
    form = cumulative(input, dim, exclusive, reverse)
    if (dtype or input.dtype) not in KERNEL_DTYPES:
        output = _torch_cumprod(_at_least_1d(input), form, dtype)
    else:
        output = _product(input, None, form, dtype)
    return output if input.dim() else output.squeeze(0)


def leave_one_out(input: Tensor, dim: Dims) -> Tensor:
    """output[i] is the product of all the factors along `dim` but input[i]. Nothing is divided."""
    check_tensor(input, "input")
    return _product_backward(input, None, total(input, dim))


def prod_backward(
    grad_output: Tensor, input: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    """The gradient of `prod(input, dim, keepdim)`: `grad_output` times `leave_one_out`.

    `grad_output` has that product's shape, and the input's dtype or, beside a 16-bit input,
    float32. The result has the input's dtype.
    """
    check_tensor(grad_output, "grad_output")
    check_tensor(input, "input")
    check_same_device(grad_output, "grad_output", input, "input")
    form = total(input, dim, keepdim)
    expected = tuple(form.output_shape(input))
    if grad_output.shape != expected:
        raise ValueError(
            f"grad_output must have the product's shape {expected}, "
            f"but has shape {tuple(grad_output.shape)}"
        )
    if not _is_read_as(input, grad_output.dtype):
        raise TypeError(
            f"grad_output must be {input.dtype} like input, or float32 beside a 16-bit input, "
            f"but is {grad_output.dtype}"
        )
    return _product_backward(input, grad_output, form)


def segment_prod(input: Tensor, offsets: Tensor) -> Tensor:
    """output[s] is the product of input[offsets[s]:offsets[s + 1]], or 1 if that is empty.

    Args:
        input: (N, ...).
        offsets: (S + 1,), int32 or int64, from 0 to N and never decreasing.

    Returns:
        (S, ...).
    """
    _check_segments(input, offsets)
    return _follow_format(_product(input, offsets, Form([0], "total")), input)


def segment_cumprod(
    input: Tensor, offsets: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """`cumprod` along dimension 0, within each segment of `segment_prod`.

    A row before offsets[0] or from offsets[-1] on is in no segment: its output is 1.
    """
    _check_segments(input, offsets)
    return _product(input, offsets, cumulative(input, 0, exclusive, reverse))


def _product(
    input: Tensor, offsets: Tensor | None, form: Form, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or _autocast_dtype(input, form)
    if not _is_read_as(input, dtype):
        input = input.to(dtype)
    return _ops.product(_at_least_1d(input), None, offsets, *form, dtype)


def _product_backward(input: Tensor, grad_output: Tensor | None, form: Form) -> Tensor:
    output = _ops.product_backward(_at_least_1d(input), None, None, grad_output, None, *form)
    return output if input.dim() else output.squeeze(0)


def _follow_format(totals: Tensor, input: Tensor) -> Tensor:
    if totals.dim() == input.dim() == 4 and is_channels_last(input):
        return totals.contiguous(memory_format=torch.channels_last)
    return totals


def _torch_cumprod(input: Tensor, form: Form, dtype: torch.dtype | None) -> Tensor:
    (dim,) = form.dims
    input = input.flip(dim) if form.reverse else input
    if form.readout == "exclusive" and input.shape[dim] > 0:
        earlier = input.narrow(dim, 0, input.shape[dim] - 1)
        input = torch.cat([torch.ones_like(input.narrow(dim, 0, 1)), earlier], dim)
    output = torch.cumprod(input, dim, dtype=dtype)
    return output.flip(dim) if form.reverse else output


def _check_segments(input: Tensor, offsets: Tensor) -> None:
    """The values of the offsets are left to the op, which can check them without a sync."""
    check_tensor(input, "input")
    if input.dim() == 0:
        raise ValueError("input must have shape (N, ...), but has shape ()")
    check_dense(offsets, "offsets")
    check_same_device(offsets, "offsets", input, "input")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be int32 or int64, but is {offsets.dtype}")
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape (S + 1,), but has shape {tuple(offsets.shape)}")


def _autocast_dtype(input: Tensor, form: Form) -> torch.dtype:
    """As in torch, autocast takes products in float32, except cumulative ones on the CPU."""
    if input.dtype not in _HALF_DTYPES or input.is_meta:
        return input.dtype
    if input.is_cpu and form.readout != "total":
        return input.dtype
    return torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype


def _is_read_as(input: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels pair the input with an output of that dtype, with no copy."""
    return dtype == input.dtype or (dtype == torch.float32 and input.dtype in _HALF_DTYPES)


def _at_least_1d(input: Tensor) -> Tensor:
    return input if input.dim() else input.unsqueeze(0)

"""Checks each function's arguments, and plans its call of an op."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import check_dense, check_same_device, check_tensor
from gradops_utils.plans import cached

from . import _scan
from ._scan import HALF_DTYPES, Dims, Scan
from ._spellings import as_dtype, check_input
from ._tools import divertible


@cached
@divertible
def total(tensors: Tensors, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Plan:
    check_input(tensors[0])
    return _product(tensors[0], _scan.total(tensors[0], dim, keepdim), dtype)


@cached
@divertible
def cumulative(
    tensors: Tensors, dim: int, exclusive: bool, reverse: bool, dtype: torch.dtype | None
) -> Plan:
    check_input(tensors[0])
    return _product(tensors[0], _scan.cumulative(tensors[0], dim, exclusive, reverse), dtype)


@cached
@divertible
def segment_total(tensors: Tensors) -> Plan:
    input, offsets = tensors
    _check_segments(input, offsets)
    return _product(input, Scan((0,), "total"))


@cached
@divertible
def segment_cumulative(tensors: Tensors, exclusive: bool, reverse: bool) -> Plan:
    input, offsets = tensors
    _check_segments(input, offsets)
    return _product(input, _scan.cumulative(input, 0, exclusive, reverse))


@cached
@divertible
def leave_one_out(tensors: Tensors, dim: Dims) -> Plan:
    check_tensor(tensors[0], "input")
    return Plan(_scan.total(tensors[0], dim))


@cached
@divertible
def total_backward(tensors: Tensors, dim: Dims, keepdim: bool) -> Plan:
    input, grad_output = tensors
    check_tensor(grad_output, "grad_output")
    check_tensor(input, "input")
    check_same_device(grad_output, "grad_output", input, "input")
    scan = _scan.total(input, dim, keepdim)
    expected = tuple(scan.output_shape(input))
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
    return Plan(scan)


def _product(input: Tensor, scan: Scan, dtype: torch.dtype | None = None) -> Plan:
    dtype = as_dtype(dtype) or scan.autocast_dtype(input)
    return Plan(scan, dtype, casts=() if _is_read_as(input, dtype) else (dtype,))


def _check_segments(input: Tensor, offsets: Tensor) -> None:
    check_tensor(input, "input")
    if input.dim() == 0:
        raise ValueError("input must have shape (N, ...), but has shape ()")
    check_offsets(offsets, input, "input")


def check_offsets(offsets: Tensor, other: Tensor, name: str) -> None:
    """The ops check the offsets' values, which they can without a sync."""
    check_dense(offsets, "offsets")
    check_same_device(offsets, "offsets", other, name)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be int32 or int64, but is {offsets.dtype}")
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape (S + 1,), but has shape {tuple(offsets.shape)}")


def broadcast_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """None if the two do not broadcast."""
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if not all(a == b or a == 1 or b == 1 for a, b in pairs):
        return None
    return tuple([b if a == 1 else a for a, b in reversed(pairs)])


def _is_read_as(input: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels pair the input with an output of that dtype, with no copy."""
    return dtype == input.dtype or (dtype == torch.float32 and input.dtype in HALF_DTYPES)

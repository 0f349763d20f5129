"""The products. `prod` is a ReduceProd.

The default opsets have no cumulative product, so the rest are sums in float64: of the factors'
logarithms, and of how many are negative, zero or infinite. No partial product can then overflow.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _composed, _scan
from ..._scan import Dims
from .segments import segments_of

# Logarithms are split at a multiple of this. The coarse parts add up exactly, so a difference of
# two running sums is as good as a sum of the terms between them.
_GRID = 2.0**-16

_DOUBLINGS = 32  # An integer scan of unknown length covers 2**32 steps.


def prod(input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    scan = _scan.total(input, dim, keepdim)
    factors = _cast(input, scan, dtype)
    if input.dim() == 0:
        return factors.clone()
    return _composed.prod(_widen(factors), scan, None).to(factors.dtype)


def cumprod(
    input: Tensor, dim: int, exclusive: bool, reverse: bool, dtype: torch.dtype | None
) -> Tensor:
    scan = _scan.cumulative(input, dim, exclusive, reverse)
    (dim,), factors = scan.dims, _cast(input, scan, dtype)
    if input.dim() == 0:
        return torch.ones_like(factors) if exclusive else factors.clone()
    lines = factors.flip(dim) if reverse else factors
    if factors.is_floating_point():
        terms = _logarithms(lines)
        products = _exponentiate(terms.cumsum(dim) - terms if exclusive else terms.cumsum(dim))
    else:
        products = _scan_by_doubling(_widen(lines).transpose(0, dim), exclusive).transpose(0, dim)
    return (products.flip(dim) if reverse else products).to(factors.dtype)


def leave_one_out(input: Tensor, dim: Dims) -> Tensor:
    return _exponentiate(_logarithms_of_others(input, dim)).to(input.dtype)


def prod_backward(grad_output: Tensor, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    grad = grad_output.double()
    if input.dim() > 0 and not keepdim:
        for each in _scan.total(input, dim).dims:
            grad = grad.unsqueeze(each)
    products = _exponentiate(_logarithms_of_others(input, dim) + _logarithms(grad))
    return products.masked_fill(grad == 0, 0).to(input.dtype)


def segment_prod(input: Tensor, offsets: Tensor) -> Tensor:
    offsets = offsets.long()
    return _products_between(input, offsets[:-1], offsets[1:], "total")


def segment_cumprod(input: Tensor, offsets: Tensor, exclusive: bool, reverse: bool) -> Tensor:
    rows, _, starts, ends, is_covered = segments_of(input, offsets)
    if reverse:
        starts = rows + 1 if exclusive else rows
    else:
        ends = rows if exclusive else rows + 1
    return _products_between(input, starts, torch.where(is_covered, ends, starts), "inclusive")


def _products_between(input: Tensor, starts: Tensor, ends: Tensor, readout: str) -> Tensor:
    """output[i] is the product of input[starts[i]:ends[i]]."""
    sums = _logarithms(_after_a_one(input)).cumsum(0)
    products = _exponentiate(sums.index_select(0, ends) - sums.index_select(0, starts))
    return products.to(_scan.Scan((0,), readout).autocast_dtype(input))


def _logarithms_of_others(input: Tensor, dim: Dims) -> Tensor:
    terms = _logarithms(input)
    if input.dim() == 0:
        return torch.zeros_like(terms)
    return terms.sum(_scan.total(input, dim).dims, keepdim=True) - terms


def _logarithms(factors: Tensor) -> Tensor:
    """Five terms for each factor, on a new last dimension, which add where factors multiply."""
    x = factors.double()
    size = x.abs()
    # A NaN fails both comparisons, and so counts as zero times infinity.
    is_zero, is_infinite = ~(size > 0), ~(size < torch.inf)
    is_negative = (x < 0) | (torch.ones_like(x) / x < 0)  # The quotient tells -0 from 0.
    logarithm = size.masked_fill(is_zero | is_infinite, 1).log()
    coarse = (logarithm / _GRID).round() * _GRID
    counts = [each.double() for each in (is_negative, is_zero, is_infinite)]
    return torch.stack([coarse, logarithm - coarse, *counts], x.dim())


def _exponentiate(sums: Tensor) -> Tensor:
    """The inverse of `_logarithms`."""
    coarse, fine, negatives, zeros, infinities = (sums.select(sums.dim() - 1, k) for k in range(5))
    has_zero, has_infinity = zeros > 0, infinities > 0
    size = (coarse + fine).exp().masked_fill(has_zero, 0).masked_fill(has_infinity, torch.inf)
    sign = 1 - 2 * (negatives.long() % 2)
    return size.masked_fill(has_zero & has_infinity, torch.nan) * sign.double()


def _scan_by_doubling(factors: Tensor, exclusive: bool) -> Tensor:
    """Scans dimension 0 by multiplying alone, since logarithms would round large integers."""
    products, length = _after_a_one(factors), factors.shape[0]
    rows = torch.arange(products.shape[0], device=factors.device)
    for round in range(length.bit_length() if type(length) is int else _DOUBLINGS):
        is_far = (rows > 2**round).long()
        products = products * products.index_select(0, (rows - 2**round) * is_far)
    return products[:-1] if exclusive else products[1:]


def _after_a_one(rows: Tensor) -> Tensor:
    return torch.cat([rows.new_ones((1, *rows.shape[1:])), rows])


def _cast(input: Tensor, scan: _scan.Scan, dtype: Any) -> Tensor:
    is_integral = not (input.is_floating_point() or input.is_complex())
    return input.to(dtype or (torch.int64 if is_integral else scan.autocast_dtype(input)))


def _widen(factors: Tensor) -> Tensor:
    if factors.is_complex():
        return factors
    return factors.double() if factors.is_floating_point() else factors.long()

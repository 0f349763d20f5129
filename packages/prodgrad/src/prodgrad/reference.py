"""The specification, in plain torch: slow, and unchecked.

It never divides, so autograd's derivatives of it are right at zeros, to any order. Unlike the
ops, it is no protection against a partial product that overflows or underflows.
"""

import torch
from torch import Tensor

from ._scan import Dims, from_lines, segment_of_each_row, to_lines, total

__all__ = [
    "composite",
    "composite_densities",
    "cumprod",
    "leave_one_out",
    "linear_scan",
    "offsets_from_indices",
    "prod",
    "prod_backward",
    "segment_cumprod",
    "segment_linear_scan",
    "segment_prod",
]


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    scan = total(input, dim, keepdim)
    lines = to_lines(torch.atleast_1d(input), scan.dims).to(dtype)
    return cumprod(_after_a_one(lines), 0)[-1].reshape(scan.output_shape(input))


def cumprod(
    input: Tensor,
    dim: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    lines = torch.atleast_1d(input).movedim(dim, 0).to(dtype)
    one_segment = torch.zeros(len(lines), device=input.device)
    return _scan(lines, one_segment, exclusive, reverse).movedim(0, dim).reshape(input.shape)


def leave_one_out(input: Tensor, dim: Dims) -> Tensor:
    dims, factors = total(input, dim).dims, torch.atleast_1d(_widen(input))
    lines = to_lines(factors, dims)
    others = cumprod(lines, 0, exclusive=True) * cumprod(lines, 0, exclusive=True, reverse=True)
    return from_lines(others, dims, factors.shape).reshape(input.shape).to(input.dtype)


def prod_backward(
    grad_output: Tensor, input: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    spread = grad_output.reshape(total(input, dim, keepdim=True).output_shape(input))
    return (spread * leave_one_out(_widen(input), dim)).to(input.dtype)


def segment_prod(input: Tensor, offsets: Tensor) -> Tensor:
    starts, ends = offsets[:-1], offsets[1:]
    return _after_a_one(segment_cumprod(input, offsets))[ends.where(starts < ends, 0)]


def segment_cumprod(
    input: Tensor, offsets: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    segments = segment_of_each_row(offsets, len(input))
    is_covered = (segments >= 0) & (segments < len(offsets) - 1)
    return _scan(_rows_where(is_covered, input), segments, exclusive, reverse)


def linear_scan(
    gates: Tensor | complex,
    inputs: Tensor,
    dim: int,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    scales, shifts = (each.movedim(dim, 0) for each in _broadcast(gates, inputs))
    offsets = torch.arange(2, device=inputs.device) * len(shifts)
    starts = None if initial is None else initial.expand(shifts.shape[1:])[None]
    states = segment_linear_scan(scales, shifts, offsets, initial=starts, reverse=reverse)
    return states.movedim(0, dim).to(_result_dtype(gates, inputs, initial))


def segment_linear_scan(
    gates: Tensor | complex,
    inputs: Tensor,
    offsets: Tensor,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """Each round doubles the steps that a row has composed. A zero must not meet an infinity."""
    scales, shifts = _broadcast(gates, inputs)
    count, rows = len(offsets) - 1, torch.arange(len(shifts), device=inputs.device)
    segments = segment_of_each_row(offsets, len(shifts))
    is_covered = (segments >= 0) & (segments < count)
    scales, shifts = _rows_where(is_covered, scales, 0), _rows_where(is_covered, shifts, 0)
    for round in range(max(len(shifts) - 1, 0).bit_length()):
        by = -(2**round) if reverse else 2**round
        is_joined = (rows.roll(by) == rows - by) & (segments.roll(by) == segments)
        shifts = shifts + _rows_where(is_joined, scales, 0) * _rows_where(
            is_joined, shifts.roll(by, 0), 0
        )
        scales = scales * _rows_where(is_joined, scales.roll(by, 0))
    if initial is not None:
        starts = _after_a_one(initial.expand(count, *shifts.shape[1:]))
        shifts = shifts + scales * starts[(segments + 1).where(is_covered, 0)]
    return shifts.to(_result_dtype(gates, inputs, initial))


def composite(values: Tensor, alphas: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(values.dtype, alphas.dtype)
    return _composite(values, _widen(alphas), 1 - _widen(alphas), offsets, dtype)


def composite_densities(
    values: Tensor, densities: Tensor, deltas: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(values.dtype, torch.promote_types(densities.dtype, deltas.dtype))
    exponents = -_widen(densities) * _widen(deltas)
    return _composite(values, -exponents.expm1(), exponents.exp(), offsets, dtype)


def offsets_from_indices(indices: Tensor, count: int) -> Tensor:
    return torch.bincount(indices + 1, minlength=count + 1).cumsum(0)


def _composite(
    values: Tensor, alphas: Tensor, kept: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    if offsets is None:
        weights = alphas * cumprod(kept, -1, exclusive=True)
        sums = (weights[..., None] * values).sum(-2), weights.sum(-1)
        return tuple(each.to(dtype) for each in (*sums, weights))
    rays, count = segment_of_each_row(offsets, len(alphas)), len(offsets) - 1
    is_covered = (rays >= 0) & (rays < count)
    weights = alphas.where(is_covered, 0) * segment_cumprod(kept, offsets, exclusive=True)
    terms = weights[:, None] * _rows_where(is_covered, values, 0), weights
    # Row 0 collects the samples before the first ray, and the last row those after the last.
    sums = (t.new_zeros(count + 2, *t.shape[1:]).index_add(0, rays + 1, t)[1:-1] for t in terms)  # type: ignore[assignment]
    return tuple(each.to(dtype) for each in (*sums, weights))


def _broadcast(gates: Tensor | complex, inputs: Tensor) -> tuple[Tensor, ...]:
    if not isinstance(gates, Tensor):
        gates = torch.full_like(inputs, gates, dtype=torch.result_type(_widen(inputs), gates))
    return torch.broadcast_tensors(_widen(gates), _widen(inputs))


def _result_dtype(gates: Tensor | complex, inputs: Tensor, initial: Tensor | None) -> torch.dtype:
    products = gates * inputs
    return products.dtype if initial is None else torch.result_type(products, initial)


def _scan(factors: Tensor, segments: Tensor, exclusive: bool, reverse: bool) -> Tensor:
    """Scans dimension 0. Each round doubles the number of factors that a row has gathered."""
    if reverse:
        return _scan(factors.flip(0), segments.flip(0), exclusive, False).flip(0)
    rows = torch.arange(len(factors), device=factors.device)

    def earlier(products: Tensor, by: int) -> Tensor:
        return _rows_where((rows >= by) & (segments.roll(by) == segments), products.roll(by, 0))

    products = earlier(_widen(factors), 1) if exclusive else _widen(factors)
    for round in range(max(len(factors) - 1, 0).bit_length()):
        products = products * earlier(products, 2**round)
    return products.to(factors.dtype)


def _rows_where(condition: Tensor, rows: Tensor, fill: int = 1) -> Tensor:
    """Keeps the rows where `condition` holds, and fills the others."""
    return rows.where(condition.view(len(rows), *[1] * (rows.dim() - 1)), fill)


def _after_a_one(rows: Tensor) -> Tensor:
    return torch.cat([rows.new_ones(1, *rows.shape[1:]), rows])


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

"""The public functions: each has its arguments planned, and runs an op."""

from typing import Any, cast

import torch
from torch import Tensor

from gradops_utils import Plan
from gradops_utils.arguments import KERNEL_DTYPES, is_channels_last

from . import _composed, _offsets, _ops, _plan
from ._recurrence import plan as _scans
from ._render import plan as _rays
from ._scan import Dims
from ._spellings import REQUIRED, into, with_aliases
from ._tools import Detour, has_own_kernels, route_with_out, script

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

_UNKNOWN_OP = NotImplementedError, TypeError
"""What a subclass raises for an op that it has no rule for. Its rule for torch's op then runs."""


def prod(
    input: Tensor = REQUIRED,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """`torch.prod`, over one dimension, a tuple of them, or all.

    With `dtype` or `out`, the input is first cast to that dtype. Integer and complex products are
    torch's own. `aliases` are NumPy's keywords, such as `axis`, which torch takes too.
    """
    if aliases or out is not None:
        options: dict[str, Any] = {"dim": dim, "keepdim": keepdim, "dtype": dtype, "out": out}
        if aliases:
            return with_aliases(prod, aliases, input=input, **options)
        route = route_with_out("total", input, out, dim, keepdim) or into
        return route(prod, input, **options)

    plan = _plan.total((input,), dim, keepdim, dtype)
    if isinstance(plan, Detour):
        return plan.take(prod, input, dim=dim, keepdim=keepdim, dtype=dtype)
    scan, output_dtype = plan.options
    if output_dtype in KERNEL_DTYPES:
        try:
            return _ops.product.run(plan, input if input.dim() else input[None], None, None)
        except _UNKNOWN_OP:
            if not has_own_kernels(input):
                raise
    return _composed.prod(input, scan, dtype)


def cumprod(
    input: Tensor = REQUIRED,
    dim: int = REQUIRED,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """`torch.cumprod`: output[i] is the product of input[:i + 1] along `dim`.

    Args:
        exclusive: leaves input[i] itself out, so the first output is 1.
        reverse: multiplies from the far end, so output[i] is the product of input[i:].
        dtype: what the input is first cast to. Integer and complex products are torch's own.
        out: receives the result, and gives the dtype.
        aliases: NumPy's keywords, such as `axis`, which torch takes too.
    """
    if aliases or out is not None:
        options: dict[str, Any] = {"dim": dim, "dtype": dtype, "out": out}
        options.update(exclusive=exclusive, reverse=reverse)
        if aliases:
            return with_aliases(cumprod, aliases, input=input, **options)
        route = route_with_out("cumulative", input, out, dim, exclusive, reverse) or into
        return route(cumprod, input, **options)

    plan = _plan.cumulative((input,), dim, exclusive, reverse, dtype)
    if isinstance(plan, Detour):
        return plan.take(cumprod, input, dim=dim, exclusive=exclusive, reverse=reverse, dtype=dtype)
    scan, output_dtype = plan.options
    line, output = input if input.dim() else input[None], None
    if output_dtype in KERNEL_DTYPES:
        try:
            output = _ops.product.run(plan, line, None, None).contiguous()
        except _UNKNOWN_OP:
            if not has_own_kernels(input):
                raise
    if output is None:
        output = _composed.cumprod(line, scan, dtype)
    return output if line is input else output.squeeze(0)


def leave_one_out(input: Tensor, dim: Dims) -> Tensor:
    """output[i] is the product of all the factors along `dim` but input[i]. Nothing is divided."""
    plan = _plan.leave_one_out((input,), dim)
    if isinstance(plan, Detour):
        return plan.take(leave_one_out, input, dim=dim)
    return _backward(plan, input, None)


def prod_backward(
    grad_output: Tensor, input: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    """The gradient of `prod(input, dim, keepdim)`: `grad_output` times `leave_one_out`.

    `grad_output` has that product's shape, and the input's dtype or, beside a 16-bit input,
    float32. The result has the input's dtype.
    """
    plan = _plan.total_backward((input, grad_output), dim, keepdim)
    if isinstance(plan, Detour):
        return plan.take(prod_backward, grad_output, input, dim=dim, keepdim=keepdim)
    return _backward(plan, input, grad_output)


def segment_prod(input: Tensor, offsets: Tensor) -> Tensor:
    """output[s] is the product of input[offsets[s]:offsets[s + 1]], or 1 if that is empty.

    Args:
        input: (N, ...).
        offsets: (S + 1,), int32 or int64, from 0 to N and never decreasing.

    Returns:
        (S, ...).
    """
    plan = _plan.segment_total((input, offsets))
    if isinstance(plan, Detour):
        return plan.take(segment_prod, input, offsets)
    return _in_format_of(input, _ops.product.run(plan, input, None, offsets))


def segment_cumprod(
    input: Tensor, offsets: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """`cumprod` along dimension 0, within each segment of `segment_prod`.

    A row before offsets[0] or from offsets[-1] on is in no segment: its output is 1.
    """
    plan = _plan.segment_cumulative((input, offsets), exclusive, reverse)
    if isinstance(plan, Detour):
        return plan.take(segment_cumprod, input, offsets, exclusive=exclusive, reverse=reverse)
    return _ops.product.run(plan, input, None, offsets)


def linear_scan(
    gates: Tensor | complex,
    inputs: Tensor,
    dim: int,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """h[t] = gates[t] * h[t - 1] + inputs[t], along `dim`.

    Args:
        gates: a number, or a tensor that broadcasts against `inputs`.
        initial: the state before the first step, which is otherwise 0. It has no `dim`.
        reverse: runs from the far end, so h[t] = gates[t] * h[t + 1] + inputs[t].
    """
    tensor, gate = _scans.split_gates(gates, inputs)
    plan: Any = _scans.dense((inputs, tensor, initial), gate, dim, reverse)
    if isinstance(plan, Detour):
        return plan.take(linear_scan, gates, inputs, dim=dim, initial=initial, reverse=reverse)
    return plan.run(inputs, tensor, initial, None)


def segment_linear_scan(
    gates: Tensor | complex,
    inputs: Tensor,
    offsets: Tensor,
    *,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """`linear_scan` along dimension 0, within each segment of `segment_prod`.

    `initial` is (S, ...), with a state for each segment. A row in no segment gives 0.
    """
    tensor, gate = _scans.split_gates(gates, inputs)
    plan: Any = _scans.segmented((inputs, tensor, initial, offsets), gate, reverse)
    if isinstance(plan, Detour):
        return plan.take(
            segment_linear_scan, gates, inputs, offsets, initial=initial, reverse=reverse
        )
    return plan.run(inputs, tensor, initial, offsets)


def composite(
    values: Tensor, alphas: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Composites the samples of each ray, front to back.

    Args:
        values: (..., S, C), or with `offsets` (N, C).
        alphas: (..., S), or (N,).
        offsets: (R + 1,), which cut the N samples into R rays.

    Returns:
        Each ray's sum of weighted values, its opacity, and each sample's weight: its alpha times
        the transmittance before it.
    """
    plan: Any = _rays.composite((values, alphas, None, offsets), False)
    if isinstance(plan, Detour):
        return cast(Any, plan.take(composite, values, alphas, offsets=offsets))
    return _rays.run(plan, values, alphas, None, offsets)


def composite_densities(
    values: Tensor, densities: Tensor, deltas: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`composite` with alphas of 1 - exp(-densities * deltas). `deltas` may be broadcast."""
    plan: Any = _rays.composite((values, densities, deltas, offsets), True)
    if isinstance(plan, Detour):
        return cast(Any, plan.take(composite_densities, values, densities, deltas, offsets=offsets))
    return _rays.run(plan, values, densities, deltas, offsets)


def offsets_from_indices(indices: Tensor, count: int) -> Tensor:
    """The (count + 1,) offsets of the segments that each row's sorted index puts it in."""
    plan = _offsets.plan((indices,))
    if isinstance(plan, Detour):
        return plan.take(offsets_from_indices, indices, count=count)
    return _offsets.from_indices(indices, count)


def _backward(plan: Plan, input: Tensor, grad_output: Tensor | None) -> Tensor:
    line = input if input.dim() else input[None]
    output = _ops.product_backward.run(plan, line, None, None, grad_output, None)
    return output if line is input else output.squeeze(0)


def _in_format_of(input: Tensor, totals: Tensor) -> Tensor:
    if totals.dim() == input.dim() == 4 and is_channels_last(input):
        return totals.contiguous(memory_format=torch.channels_last)
    return totals


script.register(*(globals()[name] for name in __all__))

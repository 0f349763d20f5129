"""The functions for TorchScript, which can neither compile a planner nor trace its decisions.

Each public function is also an op of the same name, whose body is that function. So a scripted or
traced model plans when it runs, for any shape and dtype, and stays exact.
"""

# TorchScript takes an int or a tuple of them only under this spelling, which is no Python type.
# mypy: disable-error-code="valid-type"
# ruff: noqa: UP045

from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList1

from .._spellings import as_constant

_PROD = "Tensor input, int[1]? dim, bool keepdim, *, ScalarType? dtype"
_CUMPROD = "Tensor input, int dim, *, bool exclusive, bool reverse, ScalarType? dtype"
_DENSE = "Tensor inputs, int dim, *, Tensor? initial, bool reverse"
_SEGMENTED = "Tensor inputs, Tensor offsets, *, Tensor? initial, bool reverse"
_RAYS = "Tensor? offsets) -> (Tensor, Tensor, Tensor)"
_SCHEMAS = {
    "prod": f"({_PROD}) -> Tensor",
    "prod.out": f"({_PROD}, Tensor(a!) out) -> Tensor(a!)",
    "cumprod": f"({_CUMPROD}) -> Tensor",
    "cumprod.out": f"({_CUMPROD}, Tensor(a!) out) -> Tensor(a!)",
    "leave_one_out": "(Tensor input, int[1]? dim) -> Tensor",
    "prod_backward": "(Tensor grad_output, Tensor input, int[1]? dim, bool keepdim) -> Tensor",
    "segment_prod": "(Tensor input, Tensor offsets) -> Tensor",
    "segment_cumprod": "(Tensor input, Tensor offsets, *, bool exclusive, bool reverse) -> Tensor",
    "linear_scan": f"(Tensor gates, {_DENSE}) -> Tensor",
    "linear_scan.number": f"(Scalar gates, {_DENSE}) -> Tensor",
    "segment_linear_scan": f"(Tensor gates, {_SEGMENTED}) -> Tensor",
    "segment_linear_scan.number": f"(Scalar gates, {_SEGMENTED}) -> Tensor",
    "composite": f"(Tensor values, Tensor alphas, {_RAYS}",
    "composite_densities": f"(Tensor values, Tensor densities, Tensor deltas, {_RAYS}",
    # A traced size is a tensor, which an int argument would turn into a constant.
    "offsets_from_indices": "(Tensor indices, Tensor count) -> Tensor",
    "offsets_from_indices.number": "(Tensor indices, int count) -> Tensor",
}

Results = tuple[Tensor, Tensor, Tensor]

_library = torch.library.Library("prodgrad", "FRAGMENT")


def register(*functions: Any) -> None:
    """Defines each function's ops, and has `torch.jit.script` compile its twin below instead."""
    for function in functions:
        twin = globals()[function.__name__]
        function.__prepare_scriptable__ = lambda twin=twin: twin
        for name, schema in _SCHEMAS.items():
            if name.partition(".")[0] == function.__name__:
                _library.define(name + schema)
                _library.impl(name, function, "CompositeImplicitAutograd")


def run(function: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> Tensor:
    """Calls the function's op, which `torch.jit.trace` records without looking inside."""
    options = {name: as_constant(option) for name, option in options.items()}
    if isinstance(options.get("dim"), Tensor) and "int[1]" in _SCHEMAS[function.__name__]:
        options["dim"] = [options["dim"]]  # A traced int is a tensor, which `int[1]` does not take.
    output: Tensor = getattr(torch.ops.prodgrad, function.__name__)(*tensors, **options)
    return output


def prod(
    input: Tensor,
    dim: Optional[BroadcastingList1[int]] = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        return torch.ops.prodgrad.prod(input, dim, keepdim, dtype=dtype)
    return torch.ops.prodgrad.prod(input, dim, keepdim, dtype=dtype, out=out)


def cumprod(
    input: Tensor,
    dim: int,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        return torch.ops.prodgrad.cumprod(
            input, dim, exclusive=exclusive, reverse=reverse, dtype=dtype
        )
    return torch.ops.prodgrad.cumprod(
        input, dim, exclusive=exclusive, reverse=reverse, dtype=dtype, out=out
    )


def leave_one_out(input: Tensor, dim: Optional[BroadcastingList1[int]]) -> Tensor:
    return torch.ops.prodgrad.leave_one_out(input, dim)


def prod_backward(
    grad_output: Tensor,
    input: Tensor,
    dim: Optional[BroadcastingList1[int]] = None,
    keepdim: bool = False,
) -> Tensor:
    return torch.ops.prodgrad.prod_backward(grad_output, input, dim, keepdim)


def segment_prod(input: Tensor, offsets: Tensor) -> Tensor:
    return torch.ops.prodgrad.segment_prod(input, offsets)


def segment_cumprod(
    input: Tensor, offsets: Tensor, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    return torch.ops.prodgrad.segment_cumprod(input, offsets, exclusive=exclusive, reverse=reverse)


def linear_scan(
    gates: Tensor | int | float,
    inputs: Tensor,
    dim: int,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    if isinstance(gates, Tensor):  # Each branch has its own overload.
        return torch.ops.prodgrad.linear_scan(gates, inputs, dim, initial=initial, reverse=reverse)
    return torch.ops.prodgrad.linear_scan(gates, inputs, dim, initial=initial, reverse=reverse)


def segment_linear_scan(
    gates: Tensor | int | float,
    inputs: Tensor,
    offsets: Tensor,
    initial: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    if isinstance(gates, Tensor):
        return torch.ops.prodgrad.segment_linear_scan(
            gates, inputs, offsets, initial=initial, reverse=reverse
        )
    return torch.ops.prodgrad.segment_linear_scan(
        gates, inputs, offsets, initial=initial, reverse=reverse
    )


def composite(values: Tensor, alphas: Tensor, offsets: Tensor | None = None) -> Results:
    return torch.ops.prodgrad.composite(values, alphas, offsets)


def composite_densities(
    values: Tensor, densities: Tensor, deltas: Tensor, offsets: Tensor | None = None
) -> Results:
    return torch.ops.prodgrad.composite_densities(values, densities, deltas, offsets)


def offsets_from_indices(indices: Tensor, count: int) -> Tensor:
    return torch.ops.prodgrad.offsets_from_indices(indices, count)

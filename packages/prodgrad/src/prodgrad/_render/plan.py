"""Checks the arguments of both compositing functions, and plans their call of the op."""

from functools import reduce

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import check_same_device, check_tensor
from gradops_utils.plans import cached, casts

from .._plan import broadcast_shape, check_offsets
from .._tools import divertible
from .ops import render

Results = tuple[Tensor, Tensor, Tensor]


@cached
@divertible
def composite(tensors: Tensors, has_deltas: bool) -> Plan:
    """`tensors` are the values, the alphas or densities, the deltas and the offsets."""
    values, alphas, deltas, offsets = tensors
    name = "densities" if has_deltas else "alphas"
    check_tensor(values, "values", None if offsets is None else ("N", "C"))
    if values.dim() < 2:
        raise ValueError(f"values must have shape (..., S, C), but has shape {tuple(values.shape)}")
    shape = tuple(values.shape[:-1])
    check_tensor(alphas, name)
    check_same_device(alphas, name, values, "values")
    if alphas.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, like values without its channels, "
            f"but has shape {tuple(alphas.shape)}"
        )
    if has_deltas:
        check_tensor(deltas, "deltas")
        check_same_device(deltas, "deltas", values, "values")
        if broadcast_shape(deltas.shape, shape) != shape:
            raise ValueError(
                f"deltas must have shape {shape}, or broadcast to it, "
                f"but has shape {tuple(deltas.shape)}"
            )
    if offsets is not None:
        check_offsets(offsets, values, "values")
    dtype = reduce(torch.promote_types, [t.dtype for t in tensors[:3] if t is not None])
    return Plan(casts=casts(tensors[:3], dtype, dtype, dtype))


def run(
    plan: Plan, values: Tensor, alphas: Tensor, deltas: Tensor | None, offsets: Tensor | None
) -> Results:
    shape, channels = alphas.shape, values.shape[-1]
    rays = shape[:-1] if offsets is None else (offsets.shape[0] - 1,)
    if deltas is not None:
        deltas = _as_rows(deltas if deltas.shape == shape else deltas.expand(shape), len(shape))
    results = render.run(
        plan, _as_rows(values, len(shape)), _as_rows(alphas, len(shape)), deltas, offsets
    )
    return results[0].view(*rays, channels), results[1].view(rays), results[2].view(shape)


def _as_rows(tensor: Tensor, rank: int) -> Tensor:
    """Joins the dimensions before the samples. `rank` counts those, and the samples' own."""
    return tensor[None] if rank == 1 else tensor.flatten(0, rank - 2)

"""Runs a function on the local shards of DTensors.

The factors of a line are first gathered on each rank: partial products could overflow, and would
lose the exact gradients. Other dimensions stay sharded.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals.tracers import has_stand_in
from gradops_utils.errors import ArgumentTypeError

from .. import _scan


def is_distributed(tensors: Sequence[object]) -> bool:
    # The module is slow to import, and no DTensor exists without it.
    if not has_stand_in(tensors) or "torch.distributed.tensor" not in sys.modules:
        return False
    return any(isinstance(each, torch.distributed.tensor.DTensor) for each in tensors)


def run(function: Callable[..., Tensor], *tensors: Any, **options: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    name = function.__name__
    if name.startswith("segment"):
        input, offsets = tensors
        offsets = offsets.full_tensor() if isinstance(offsets, DTensor) else offsets
        if not isinstance(input, DTensor):
            return function(input, offsets, **options)
        scan = _scan.Scan((0,), "total")
    elif all(isinstance(each, DTensor) for each in tensors):
        input, offsets = tensors[-1], None
        scan = _scan.total(input, options["dim"], options.get("keepdim", False))
    else:
        raise ArgumentTypeError("grad_output and input must both be DTensors, but only one is")

    def placements(drops_dims: bool) -> list[Any]:
        return [
            Shard(each.dim - drops_dims * sum(dim < each.dim for dim in scan.dims))
            if type(each) is Shard and each.dim not in scan.dims
            else Replicate()
            for each in input.placements
        ]

    mesh = input.device_mesh
    of_lines, of_totals = placements(False), placements(offsets is None and not scan.keepdim)
    local = [input.redistribute(mesh, of_lines).to_local()]
    if offsets is not None:
        local.append(offsets)
    elif name == "prod_backward":
        local.insert(0, tensors[0].redistribute(mesh, of_totals).to_local())

    is_total = name in ("prod", "segment_prod")
    shape = scan.output_shape(input, offsets) if is_total else list(input.shape)
    # Shards may be uneven, so the whole shape cannot be inferred from them.
    return DTensor.from_local(
        function(*local, **options).contiguous(),
        mesh,
        of_totals if is_total else of_lines,
        shape=torch.Size(shape),
        stride=_contiguous_strides(shape),
    )


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))

"""What the `vmap` rules of all the ops do about offsets, which a kernel takes only one set of."""

from typing import Any

import torch
from torch import Tensor

from gradops_utils import Op, Options, Tensors


def needs_loop(offsets: Tensor | None, size: int) -> bool:
    """Whether the members of the batch have offsets of their own."""
    return offsets is not None and offsets.dim() > 1 and size > 0


def loop(op: Op, size: int, tensors: Tensors, options: Options) -> Any:
    """Runs the op on each member in turn."""
    members = [op(*(t if t is None else t[k] for t in tensors), *options) for k in range(size)]
    if isinstance(members[0], Tensor):
        return torch.stack(members)
    return tuple(map(torch.stack, zip(*members, strict=True)))


def shared_offsets(offsets: Tensor | None) -> Tensor | None:
    """The offsets of a batch that needs no loop. For an empty batch, only their number matters."""
    return offsets if offsets is None or offsets.dim() == 1 else offsets.new_zeros(offsets.shape[1])

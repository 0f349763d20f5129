"""Offsets from sorted indices, in torch's ops."""

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import assert_on_device
from gradops_utils.arguments import check_dense, ints
from gradops_utils.plans import cached

from ._tools import divertible


@cached
@divertible
def plan(tensors: Tensors) -> Plan:
    (indices,) = tensors
    check_dense(indices, "indices")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, but is {indices.dtype}")
    if indices.dim() != 1:
        raise ValueError(f"indices must have shape (N,), but has shape {tuple(indices.shape)}")
    return Plan()


def from_indices(indices: Tensor, count: int) -> Tensor:
    (count,) = ints((count,), "count", 1, 0, None, "another kind of integer")
    is_sorted = (indices[:-1] <= indices[1:]).all()
    is_in_range = (indices[:1] >= 0).all() & (indices[-1:] < count).all()
    assert_on_device(
        is_sorted & is_in_range, "indices must not decrease, and must be from 0 to count - 1"
    )
    return torch.searchsorted(indices.contiguous(), torch.arange(count + 1, device=indices.device))

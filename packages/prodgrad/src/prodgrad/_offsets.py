"""Offsets from sorted indices, in torch's ops."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Op, Operator, Options, Plan, Tensors
from gradops_utils._torch_internals import assert_on_device
from gradops_utils.arguments import check_dense, ints
from gradops_utils.plans import cached

from ._ops import extension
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


def from_indices(indices: Tensor, count: Any) -> Tensor:
    if isinstance(count, bool) or not isinstance(count, (Integral, torch.SymInt, Tensor)):
        raise TypeError(f"count must be an int, but is {count!r}")
    return _offsets(indices, *ints(count, "count", 1, 0, None, "an integer scalar"))


class Offsets(Operator):
    """It is an op because `vmap` has no rule for an assertion. The last dimension has the rows."""

    schema = "index_offsets(Tensor indices, SymInt count) -> Tensor"
    has_kernels = False

    @staticmethod
    def fake(indices: Tensor, count: int) -> Tensor:
        return indices.new_empty(*indices.shape[:-1], count + 1, dtype=torch.int64)

    @staticmethod
    def fallback(indices: Tensor, count: int) -> Tensor:
        if indices.dtype not in (torch.int32, torch.int64) or indices.dim() == 0 or count < 0:
            raise RuntimeError("indices must be int32 or int64 rows, and count at least 0")
        is_sorted = (indices[..., :-1] <= indices[..., 1:]).all()
        is_in_range = (indices[..., :1] >= 0).all() & (indices[..., -1:].long() < count).all()
        assert_on_device(
            is_sorted & is_in_range, "indices must not decrease, and must be from 0 to count - 1"
        )
        segments = torch.arange(count + 1, device=indices.device).expand(*indices.shape[:-1], -1)
        return torch.searchsorted(indices.contiguous(), segments.contiguous())

    @staticmethod
    def save(*_: object) -> None:
        """Integers have no gradients."""

    @staticmethod
    def vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Any:
        return op(*tensors, *options)


_offsets = extension.define(Offsets)

"""Finds each row's segment. ONNX has no binary search, so it counts the offsets before the row."""

from typing import NamedTuple

import torch
from torch import Tensor


class Segments(NamedTuple):
    """Each field has an entry for each row."""

    rows: Tensor
    number: Tensor
    """From 1. It is 0 before the first segment, and S + 1 after the last."""

    starts: Tensor
    ends: Tensor
    is_covered: Tensor


def segments_of(input: Tensor, offsets: Tensor) -> Segments:
    offsets, length = offsets.long(), input.shape[0]
    number = running_counts(offsets, length + 1)[:-1]
    bounds = torch.cat([offsets[:1], offsets, offsets[-1:]])
    starts, ends = bounds.index_select(0, number), bounds.index_select(0, number + 1)
    return Segments(torch.arange(length, device=input.device), number, starts, ends, starts < ends)


def running_counts(indices: Tensor, length: int) -> Tensor:
    """output[i] is how many of the indices are at most i."""
    return indices.new_zeros(length).scatter_add(0, indices, torch.ones_like(indices)).cumsum(0)

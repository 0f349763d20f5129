"""Moves tensors by one step of a scan, within its segments, in torch's ops."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._scan import segment_of_each_row


class Setup(NamedTuple):
    """The options of both ops."""

    gate: float
    """Every step's, if there is no tensor of gates."""

    dim: int
    reverse: bool


class Steps:
    """The steps of tensors shaped like `like`. A tensor of states has one for each segment."""

    def __init__(self, like: Tensor, offsets: Tensor | None, dim: int, reverse: bool) -> None:
        self.dim, self._offsets, self._forward = dim, offsets, -1 if reverse else 1
        self.length, self._later_dims = like.shape[dim], like.dim() - dim - 1
        self.reverse, self.is_segmented = reverse, offsets is not None
        self._others = *like.shape[:dim], *like.shape[dim + 1 :]
        index = torch.arange(self.length, device=like.device)
        if offsets is None:
            self._segments, count = torch.zeros_like(index), 1
        else:
            self._segments, count = segment_of_each_row(offsets, self.length), offsets.shape[0] - 1
        starts = (self._segments != self._segments.roll(1)) | (index == 0)
        ends = starts.roll(-1)
        self.is_first, self.is_last = map(
            self._along, (ends, starts) if reverse else (starts, ends)
        )
        is_covered = (self._segments >= 0) & (self._segments < count)
        self.is_covered = self._along(is_covered)
        self._segments = self._segments.where(is_covered, count)

    def before(self, tensor: Tensor, initial: Tensor | None = None) -> Tensor:
        """Each step gets the value of the one before it. A first step gets `initial`, or 0."""
        start = 0 if initial is None else self.spread(initial)
        return torch.where(self.is_first, start, tensor.roll(self._forward, self.dim))

    def after(self, tensor: Tensor) -> Tensor:
        """Each step gets the value of the one after it. A last step gets 0."""
        return torch.where(self.is_last, 0, tensor.roll(-self._forward, self.dim))

    def spread(self, states: Tensor) -> Tensor:
        """Each step gets the state of its segment, or 0 if it is in none."""
        if self._offsets is None:
            return states
        return self._with_a_zero(states).index_select(self.dim, self._segments)

    def first(self, tensor: Tensor) -> Tensor:
        """Each segment gets the value of its first step, or 0 if it has none."""
        if self._offsets is None:
            bounds = torch.arange(2, device=tensor.device) * self.length
        else:
            bounds = self._offsets.long()
        starts, ends = bounds[:-1], bounds[1:]
        index = (starts if self._forward > 0 else ends - 1).where(starts < ends, self.length)
        return self._with_a_zero(tensor).index_select(self.dim, index)

    def to_lines(self, tensor: Tensor) -> Tensor:
        """A matrix with a column for each line, and the steps in the order that they are taken."""
        lines = tensor.movedim(self.dim, 0).reshape(self.length, math.prod(self._others))
        return lines.flip(0) if self.reverse else lines

    def from_lines(self, lines: Tensor) -> Tensor:
        lines = lines.flip(0) if self.reverse else lines
        return lines.reshape(self.length, *self._others).movedim(0, self.dim)

    def restarts(self) -> Tensor:
        """For each row of `to_lines`, whether it is a first step."""
        return self.is_first.flatten().flip(0) if self.reverse else self.is_first.flatten()

    def _along(self, flags: Tensor) -> Tensor:
        return flags.reshape(self.length, *[1] * self._later_dims)

    def _with_a_zero(self, tensor: Tensor) -> Tensor:
        shape = [*tensor.shape[: self.dim], 1, *tensor.shape[self.dim + 1 :]]
        return torch.cat([tensor, tensor.new_zeros(shape)], self.dim)


def times(weight: Tensor, other: Tensor) -> Tensor:
    """Their product, which is zero if either is, even where the other is infinite or NaN."""

    def beside(own: Tensor, factor: Tensor) -> Tensor:
        return own.where(own.isfinite() | (factor != 0), 0)

    return beside(weight, other) * beside(other, weight)

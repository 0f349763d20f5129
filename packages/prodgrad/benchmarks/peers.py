"""The same products in stock torch."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


def prod(x: Tensor, dim: int | tuple[int, ...] | None) -> Tensor:
    if isinstance(dim, tuple):
        return x.movedim(dim, tuple(range(-len(dim), 0))).flatten(-len(dim)).prod(-1)
    return x.prod() if dim is None else x.prod(dim)


def cumprod(x: Tensor, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if reverse:
        return cumprod(x.flip(dim), dim, exclusive).flip(dim)
    if exclusive:
        x = torch.cat(
            [torch.ones_like(x.narrow(dim, 0, 1)), x.narrow(dim, 0, x.shape[dim] - 1)], dim
        )
    return x.cumprod(dim)


def leave_one_out_by_scans(x: Tensor, dim: int) -> Tensor:
    return cumprod(x, dim, exclusive=True) * cumprod(x, dim, exclusive=True, reverse=True)


def leave_one_out_by_division(x: Tensor, dim: int) -> Tensor:
    """NaN at a zero."""
    return x.prod(dim, keepdim=True) / x


class Padded:
    """Segments as the rows of a matrix. Its index is made once, outside the timing."""

    def __init__(self, offsets: Tensor) -> None:
        lengths = offsets.diff()
        self.shape = len(lengths), int(lengths.max())
        is_real = torch.arange(self.shape[1]) < lengths.unsqueeze(1)
        self._index_on = cache(is_real.flatten().nonzero().flatten().to)

    def prod(self, x: Tensor) -> Tensor:
        return self._pad(x).prod(1)

    def exclusive_cumprod(self, x: Tensor) -> Tensor:
        running = F.pad(self._pad(x)[:, :-1], (1, 0), value=1).cumprod(1)
        return running.flatten().index_select(0, self._index_on(x.device))

    def _pad(self, x: Tensor) -> Tensor:
        ones = x.new_ones(self.shape[0] * self.shape[1])
        return ones.index_copy_(0, self._index_on(x.device), x).view(self.shape)

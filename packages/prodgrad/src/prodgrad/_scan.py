"""Which products an op takes of its input."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Dims = int | Sequence[int] | None

HALF_DTYPES = torch.bfloat16, torch.float16


class Scan(NamedTuple):
    """The arguments that follow the tensors of every op. The input has at least one dimension."""

    dims: tuple[int, ...]
    """The dimensions to multiply over, ascending. A cumulative readout has one."""

    readout: str
    """`total`, or at each step the product so far, `inclusive` or `exclusive` of that step."""

    reverse: bool = False
    keepdim: bool = False

    def output_shape(self, input: Tensor, offsets: Tensor | None = None) -> list[int]:
        if self.readout != "total":
            return list(input.shape)
        if offsets is not None:
            return [offsets.shape[0] - 1, *input.shape[1:]]
        if self.keepdim:
            return [1 if dim in self.dims else size for dim, size in enumerate(input.shape)]
        return [size for dim, size in enumerate(input.shape) if dim not in self.dims]

    def autocast_dtype(self, input: Tensor) -> torch.dtype:
        """As in torch, autocast takes products in float32, except cumulative ones on the CPU."""
        if input.dtype not in HALF_DTYPES or input.is_meta:
            return input.dtype
        if input.is_cpu and self.readout != "total":
            return input.dtype
        return torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype


def total(input: Tensor, dim: Dims, keepdim: bool = False) -> Scan:
    """The scan of a total product. A 0-d input counts as 1-D, and keeps no dimension."""
    rank = input.dim()
    keepdim = flag(keepdim, "keepdim") and rank > 0
    if dim is None:
        return Scan(tuple(range(max(rank, 1))), "total", False, keepdim)
    if not isinstance(dim, (tuple, list)):
        return Scan((dimension(dim, rank),), "total", False, keepdim)
    dims = sorted(dimension(entry, rank) for entry in dim)
    if len(set(dims)) < len(dims):
        raise ValueError(f"dim must not name a dimension twice, but is {dim!r}")
    if not dims and rank > 0:
        # torch.sum takes it for every dimension, and numpy.prod for none.
        raise ValueError(f"dim must name a dimension, or be None for all of them, but is {dim!r}")
    return Scan(tuple(dims or [0]), "total", False, keepdim)


def cumulative(input: Tensor, dim: int, exclusive: bool, reverse: bool) -> Scan:
    readout = "exclusive" if flag(exclusive, "exclusive") else "inclusive"
    return Scan((dimension(dim, input.dim()),), readout, flag(reverse, "reverse"))


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which the kernels compute."""
    return torch.float64 if tensor.is_cpu else torch.promote_types(tensor.dtype, torch.float32)


def to_lines(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Flattens `dims` into the first dimension."""
    return tensor.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def from_lines(lines: Tensor, dims: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The inverse of `to_lines`."""
    whole = lines.unflatten(0, [shape[dim] for dim in dims])
    return whole.movedim(tuple(range(len(dims))), tuple(dims))


def segment_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """Each row's segment: -1 before the first segment, and S after the last."""
    index = torch.arange(rows, device=offsets.device)
    return torch.searchsorted(offsets.long().contiguous(), index, right=True) - 1


def dimension(dim: Any, rank: int) -> int:
    if isinstance(dim, bool) or (
        isinstance(dim, Tensor) and (dim.dim() or dim.dtype == torch.bool)
    ):
        raise TypeError(f"dim must be an int, but is {dim!r}")
    try:
        index, count = operator.index(dim), max(rank, 1)
    except TypeError:
        raise TypeError(f"dim must be an int, but is {dim!r}") from None
    if not -count <= index < count:
        error = IndexError if -(2**63) <= index < 2**63 else ValueError  # As in torch.
        raise error(f"dim must be from {-count} to {count - 1}, but is {index}")
    return index % count


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, but is {value!r}")
    return value

"""The ops in plain torch, as exact as the kernels, with any number of directions. O(n), but slow.

Prefixes and adjoints are both linear recurrences. At a segment's end the coefficient is an empty
sum, which lets nothing through, not even infinity or NaN.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._extended import Dual, Number, factor, fieldwise, weight
from ._scan import Scan, from_lines, segment_of_each_row, to_lines, wide_dtype

# Each factor takes hundreds of bytes on the way, so lines are done a few at a time.
_FACTORS_AT_ONCE = 2**18


def product(x: Tensor, directions: list[Tensor], offsets: Tensor | None, scan: Scan) -> Tensor:
    order = len(directions)
    lines = _Lines(x, offsets, scan, order)

    def forward(x: Tensor, *directions: Tensor) -> Tensor:
        factors = factor(x, directions)
        prefixes = _recur(factors, lines.is_first, weight(lines.is_first.to(x.dtype), order))
        return (prefixes if scan.readout == "exclusive" else prefixes * factors).read()

    y, empty = lines.map(forward, *map(lines.arrange, [x, *directions])), float(order == 0)
    if scan.readout != "total":
        return lines.restore(y.where(lines.is_covered, empty))
    # The first row stands in for empty segments.
    y = torch.cat([y.new_full((1, y.shape[1]), empty), y])
    starts, ends = lines.offsets[:-1], lines.offsets[1:]
    return y[ends.where(starts < ends, 0)].reshape(scan.output_shape(x, offsets))


def product_backward(
    x: Tensor,
    directions: list[Tensor],
    offsets: Tensor | None,
    g: Tensor | None,
    grad_direction: Tensor | None,
    scan: Scan,
) -> Tensor:
    order = len(directions)
    if grad_direction is not None and order != 1:
        raise RuntimeError(f"grad_direction needs one direction, but there are {order}")
    lines = _Lines(x, offsets, scan, order)

    def backward(x: Tensor, upstream: Tensor, slopes: Tensor, *directions: Tensor) -> Tensor:
        factors = factor(x, directions)
        prefixes = _recur(factors, lines.is_first, weight(lines.is_first.to(x.dtype), order))
        shift = (
            Dual(weight(upstream, 0), weight(slopes, 0)) if order == 1 else weight(upstream, order)
        )
        adjoints = _recur(_flip(factors), _flip(lines.is_last), _flip(shift))
        return (prefixes * _flip(adjoints)).read()

    matrices = (
        lines.arrange(x),
        lines.upstream(g, absent=1),
        lines.upstream(grad_direction, absent=0),
    )
    dx = lines.map(backward, *matrices, *map(lines.arrange, directions))
    return lines.restore(dx.where(lines.is_covered, 0))


class _Lines:
    """Lays tensors out as matrices: a column for each line, with steps in multiplying order."""

    def __init__(self, x: Tensor, offsets: Tensor | None, scan: Scan, order: int) -> None:
        self._scan, self._shape = scan, x.shape
        steps = torch.Size(x.shape[dim] for dim in scan.dims).numel()
        self._others = torch.Size(n for dim, n in enumerate(x.shape) if dim not in scan.dims)
        self._dtype = wide_dtype(x)

        if offsets is None:
            offsets = torch.arange(2, device=x.device) * steps
        elif x.is_cpu or order < 2:
            # A higher order follows a lower one, which has checked, so a GPU is spared the sync.
            check_offset_values(offsets, steps)
        self.offsets = steps - offsets.long().flip(0) if scan.reverse else offsets.long()
        self.segments = segment_of_each_row(self.offsets, steps)
        ids = self.segments.unsqueeze(1)
        self.is_covered = (ids >= 0) & (ids < len(offsets) - 1)
        self.is_first, self.is_last = ids != ids.roll(1, 0), ids != ids.roll(-1, 0)
        self.is_first[:1] = self.is_last[-1:] = True

    def arrange(self, tensor: Tensor) -> Tensor:
        lines = to_lines(tensor, self._scan.dims).to(self._dtype)
        lines = lines.reshape(len(lines), self._others.numel())
        return lines.flip(0) if self._scan.reverse else lines

    def upstream(self, g: Tensor | None, absent: float) -> Tensor:
        """The upstream gradient of the product up to and including each step."""
        if g is None:
            return (self.is_last.to(self._dtype) * absent).expand(-1, self._others.numel())
        if self._scan.readout == "inclusive":
            return self.arrange(g)
        if self._scan.readout == "exclusive":
            return self.arrange(g).roll(-1, 0).where(~self.is_last, 0)
        totals = g.reshape(len(self.offsets) - 1, self._others.numel()).to(self._dtype)
        totals = torch.cat([totals, totals.new_zeros(1, totals.shape[1])])
        return totals[self.segments].where(self.is_last, 0)

    def restore(self, lines: Tensor) -> Tensor:
        lines = lines.flip(0) if self._scan.reverse else lines
        return from_lines(
            lines.unflatten(1, [1, *self._others])[:, 0], self._scan.dims, self._shape
        )

    @staticmethod
    def map(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
        width = max(_FACTORS_AT_ONCE // max(len(matrices[0]), 1), 1)
        pieces = zip(*(matrix.split(width, 1) for matrix in matrices), strict=True)
        return torch.cat([function(*piece) for piece in pieces], 1)


def _recur(factors: Number, restarts: Tensor, shift: Number) -> Number:
    """state[i] = factors[i - 1] * state[i - 1] + shift[i], or only shift[i] where it restarts."""
    scale = fieldwise(lambda field: field.roll(1, 0).where(~restarts, 0), factors)
    shift = fieldwise(Tensor.expand_as, shift, scale)
    return solve(scale, shift, len(restarts))


def solve(scale: Number, shift: Number, count: int) -> Number:
    """Solves state[i] = scale[i] * state[i - 1] + shift[i], by recursing on pairs of steps."""
    if count < 2:
        return shift
    first, second, later = slice(0, count - 1, 2), slice(1, None, 2), slice(2, None, 2)
    pair_scale = _take(scale, second) * _take(scale, first)
    pair_shift = _take(scale, second) * _take(shift, first) + _take(shift, second)
    odd = solve(pair_scale, pair_shift, count // 2)
    even = _take(scale, later) * _take(odd, slice((count - 1) // 2)) + _take(shift, later)

    def interleave(start: Tensor, odd: Tensor, even: Tensor) -> Tensor:
        state = start.clone(memory_format=torch.contiguous_format)
        state[second], state[later] = odd, even
        return state

    return fieldwise(interleave, shift, odd, even)


def _take(number: Number, steps: slice) -> Number:
    return fieldwise(lambda field: field[steps], number)


def _flip(number: Number) -> Number:
    return fieldwise(lambda field: field.flip(0), number)


def check_offset_values(offsets: Tensor, rows: int) -> None:
    bounds: Sequence[int] = offsets.tolist()
    for k, (before, offset) in enumerate(zip([0, *bounds], bounds, strict=False)):
        if not before <= offset <= rows:
            previous = f"offsets[{k - 1}] is {before} and " if k else ""
            raise RuntimeError(
                f"offsets must not decrease, and must lie from 0 to the input's {rows} rows, "
                f"but {previous}offsets[{k}] is {offset}"
            )

"""What is benchmarked, and what comes of it."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Draw = Callable[[Sequence[int]], Tensor]

Prepare = Callable[[Sequence[Tensor], Any], Callable[[], Iterable[Tensor]]]
"""(inputs, grad_output): a whole step on its own copies of them, giving output and gradients."""


@dataclass(frozen=True)
class Case:
    """One row: a function's forward and backward pass, with a gradient for each input."""

    name: str
    shapes: Sequence[Sequence[int]]
    ours: Function
    peers: Mapping[str, Function]
    """Stock formulations. Each is timed both eager and compiled."""

    flops: int
    """Of both passes."""

    handed_on: int = 0
    """If ours is two calls, the elements that the first returns. They count as an output."""

    backward_reads_inputs: bool = False
    is_whole_step: bool = False
    """The functions return gradients themselves, as a sequence, and are timed as they are."""

    dtype: torch.dtype = torch.float32
    channels_last: Sequence[int] = ()
    """The inputs to lay out that way."""

    planar_peers: Sequence[str] = ()
    """The peers that get each (N, H, W, C) tensor as a view of a contiguous (N, C, H, W) one."""

    eager_peers: Sequence[str] = ()
    """The peers that are never compiled, such as a loop that would unroll to thousands of ops."""

    prepared_peers: Mapping[str, Prepare] = field(default_factory=dict)
    """Peers that need their own data, such as another framework's. Preparing it is not timed."""

    peers_agree: bool = True
    """If not, the peers compute something else, and are only a yardstick."""

    frozen: Sequence[int] = ()
    """The inputs that get no gradient."""

    draw: Draw = torch.randn
    """Gives an input of that shape."""

    draws: Mapping[int, Draw] = field(default_factory=dict)
    """The inputs that are drawn otherwise."""

    draw_grad_output: Callable[[Tensor], Tensor] = torch.randn_like
    """Gives the gradient of that output."""

    tolerance: float = 16
    """How far a peer may be from our results, normwise, in units of the dtype's epsilon."""


@dataclass(frozen=True)
class Group:
    name: str
    cases: Sequence[Case]
    target: float | None = None
    """The least geometric mean of the speed-ups."""

    needs: str | None = None
    """A module of its peers, without which it is left out."""


@dataclass(frozen=True)
class Row:
    name: str
    ms: float
    peer_ms: dict[str, float]
    best_peer: str
    speedup: float
    control: float
    """The best peer's time over its own in a second slot. Far from 1, the machine was not quiet."""

    floor_ms: float
    copy_gb_per_s: float
    peak_bytes: int
    peer_peak_bytes: int
    essential_bytes: int
    """The inputs, the output, and the gradients of both."""

    queued_ms: tuple[float, float] | None = None
    """On a GPU, our time and the least of the peers' when the host's is hidden."""


@dataclass(frozen=True)
class Table:
    name: str
    target: float | None
    rows: list[Row]
    is_whole: bool = False
    """Whether it has all of a group's cases, against all their peers, so that it can be shown."""

    @property
    def speedup(self) -> float:
        return statistics.geometric_mean(row.speedup for row in self.rows)

    @property
    def meets_target(self) -> bool:
        least = 0.9 * min(self.target or 1, 1)
        return self.speedup >= (self.target or 0) and all(row.speedup >= least for row in self.rows)

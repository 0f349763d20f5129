"""Linear scans, against torch, against JAX, and beside our own `cumprod`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import peers
import torch
from harness import Case, Group
from products import near_one, ragged_offsets
from torch import Tensor

import prodgrad

_LONGEST_LOOP = 8192  # Beyond so many steps, a loop in Python takes seconds.


def draw_gates(shape: Sequence[int]) -> Tensor:
    return 0.9 + 0.1 * torch.rand(shape)


def scan_case(
    shape: tuple[int, ...], dim: int, reverse: bool = False, gate: float | None = None
) -> Case:
    def bound(scan: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return partial(scan, *([] if gate is None else [gate]), dim=dim, reverse=reverse)

    stock = {"pairs": peers.scan_by_pairs, "doubling": peers.scan_by_doubling}
    if shape[dim] <= _LONGEST_LOOP:
        stock["loop"] = peers.scan_by_steps
    return Case(
        name=f"linear_scan {shape}, {dim}" + ", reverse" * reverse + f", gate {gate}" * bool(gate),
        shapes=[shape] * (2 if gate is None else 1),
        ours=bound(prodgrad.linear_scan),
        peers={name: bound(scan) for name, scan in stock.items()},
        eager_peers=["loop"],
        flops=5 * math.prod(shape),
        backward_reads_inputs=gate is None,
        draws={0: draw_gates} if gate is None else {},
    )


def segment_scan_case(shape: tuple[int, ...], longest: int) -> Case:
    offsets = ragged_offsets(shape[0], longest)
    passes = torch.ones(shape[0] + 1).index_fill(0, offsets, 0)[:-1]
    on, padded = peers.on_any_device(offsets), peers.Padded(offsets)
    passes_on = peers.on_any_device(passes.view(-1, *[1] * (len(shape) - 1)))

    def with_resets(gates: Tensor, inputs: Tensor) -> Tensor:
        return peers.scan_by_pairs(gates * passes_on(gates.device).to(gates.dtype), inputs, 0)

    def with_padding(gates: Tensor, inputs: Tensor) -> Tensor:
        return padded.unpad(peers.scan_by_steps(padded.pad(gates, 0), padded.pad(inputs, 0), 1))

    return replace(
        scan_case(shape, 0),
        name=f"segment_linear_scan {shape}, segments of 0 to {longest}",
        ours=lambda gates, inputs: prodgrad.segment_linear_scan(gates, inputs, on(inputs.device)),
        peers={"pairs": with_resets, "loop": with_padding},
    )


def against_jax(
    shape: tuple[int, ...], dim: int, reverse: bool = False, gate: float | None = None
) -> Case:
    def prepare(inputs: Sequence[Tensor], grad: Tensor, **formulation: Any) -> Any:
        import jax_peers  # JAX is optional, and starts threads.

        return jax_peers.prepare_scan(inputs, grad, dim, reverse, gate, **formulation)

    formulations = {
        "lax.scan": partial(prepare, axis=0, unroll=1),
        "lax.scan, unrolled": partial(prepare, axis=0, unroll=8),
        "associative_scan, steps outermost": partial(prepare, axis=0),
        "associative_scan, steps innermost": partial(prepare, axis=len(shape) - 1),
    }
    return replace(scan_case(shape, dim, reverse, gate), peers={}, prepared_peers=formulations)


def beside_cumprod(
    shape: tuple[int, ...], dim: int, reverse: bool = False, gate: float | None = None
) -> Case:
    def prepare(_: object, grad: Tensor) -> Callable[[], Sequence[Tensor]]:
        x = near_one(shape, shape[dim]).to(grad).requires_grad_()
        return lambda: torch.autograd.grad(prodgrad.cumprod(x, dim, reverse=reverse), x, grad)

    case = scan_case(shape, dim, reverse, gate)
    return replace(case, peers={}, prepared_peers={"cumprod": prepare}, peers_agree=False)


MAIN: list[Any] = [
    ((8, 1024, 128), 1),
    ((8, 256, 2048), 2),
    ((1, 8192, 16), 1),
    ((256, 512), 0, True, 0.99),
]
LONG_LINE = (2**21,), 0

GROUPS = [
    Group("scans against torch", [scan_case(*row) for row in MAIN], target=6),
    Group("scans against JAX", [against_jax(*row) for row in MAIN], target=2, needs="jax"),
    Group("scans beside cumprod", [beside_cumprod(*row) for row in [*MAIN, LONG_LINE]], target=0.5),
    Group(
        "long and ragged scans",
        [
            scan_case(*LONG_LINE),
            segment_scan_case((2**18,), 200),
            segment_scan_case((2**14, 64), 200),
        ],
    ),
]

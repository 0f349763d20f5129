"""What `ci/gpu-check` times, most valuable first. A size of -1 is fitted to the card."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import peers
import torch
from compositing import dense_case, ragged_case
from harness import Batch, Case, unchanged
from harness.gpu import Card, Trial, Workload, main
from products import (
    cumprod_case,
    in_dtype,
    leave_one_out_case,
    prod_case,
    segment_cases,
    with_a_zero,
)
from scans import scan_case, segment_scan_case
from torch import Tensor, bfloat16, float16, float32, float64, nn

import prodgrad

Row = tuple[str, Callable[..., Case], tuple[int, ...], int | None]

COMMON: list[Row] = [
    ("cumprod", cumprod_case, (-1, 192), 1),
    ("prod", prod_case, (-1, 1024), 1),
    ("few factors", prod_case, (-1, 3), 1),
    ("leave_one_out", leave_one_out_case, (-1, 19, 128), 1),
    ("prod", prod_case, (1024, -1), 0),
    ("cumprod", cumprod_case, (512, -1), 0),
    ("few factors", prod_case, (-1, 8), 1),
]
# In 16 bits, factors near enough to 1 for these would all be 1.
LONG: list[Row] = [
    ("long lines", prod_case, (-1,), None),
    ("long lines", cumprod_case, (-1,), 0),
    ("long lines", prod_case, (-1, 3), 0),
]
SCANS = [((-1, 1024, 128), 1), ((-1, 256, 2048), 2), ((1, -1, 16), 1)]


def trials(card: Card) -> Iterator[Trial]:
    def trial(row: Row, dtype: torch.dtype, has_zero: bool = False) -> Trial:
        group, kind, shape, dim = row
        case = in_dtype(kind(card.fit(shape, dtype), dim), dtype)
        if has_zero:
            case = replace(with_a_zero(case), name=f"{case.name}, one zero")
        return Trial.of(group, case, dim=dim, has_zero=has_zero)

    yield from (trial(row, float32) for row in COMMON + LONG)
    yield from (trial(row, bfloat16) for row in COMMON)
    for dtype in float32, bfloat16:
        for shape, dim in SCANS:
            case = in_dtype(scan_case(card.fit(shape, dtype), dim), dtype)
            yield Trial.of("linear scan", case, dim=dim)
    count, samples, _ = card.fit((-1, 192, 3), float32)
    for has_densities in False, True:
        yield Trial.of("compositing", dense_case(count, samples, has_densities))
    yield Trial.of("compositing", ragged_case(2 * count, samples, False), longest=samples)
    yield from (trial(row, float32, has_zero=True) for row in COMMON[:3])
    for kind in prod_case, cumprod_case:
        yield replace(Trial.of("call overhead", kind((32, 100), 1), dim=1), profiled=False)
    (rows,) = card.fit((-1,), float32)
    for case in segment_cases(max(rows, 500), 200):
        yield Trial.of("segments", case, longest=200)
    yield Trial.of("segments", segment_scan_case((max(rows // 16, 500), 16), 200), longest=200)
    yield from (trial(row, dtype) for dtype in (float16, float64) for row in COMMON[:3])


class Renderer(nn.Module):
    """A small radiance field, whose samples are composited along each ray."""

    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 4))
        self.composite: Callable[..., tuple[Tensor, ...]] = prodgrad.composite

    def forward(self, points: Tensor) -> Tensor:
        colour, density = self.field(points).float().split([3, 1], -1)
        return self.composite(colour, density[..., 0].sigmoid() / 16)[0]


def composite_in_torch(values: Tensor, alphas: Tensor) -> tuple[Tensor, ...]:
    return peers.accumulate_by_sum(peers.weights_by_cumprod(alphas), values)


def in_stock_torch(model: Any) -> nn.Module:
    model.composite = composite_in_torch
    return model


def rays(count: int, samples: int) -> Batch:
    return torch.randn(count, samples, 3), torch.randint(3, (count,))


def workloads(card: Card) -> Iterator[Workload]:
    for count in card.batch(2**17), card.size(4096, tiny=2):
        yield Workload(
            f"radiance field, {count} rays",
            Renderer,
            partial(rays, count, card.size(192)),
            engines={"native": unchanged},
            stock={"stock": in_stock_torch},
            stock_graphs=False,  # Torch's backward pass asks the host whether there is a zero.
        )


if __name__ == "__main__":
    main("prodgrad", prodgrad.build_info(), trials, workloads)

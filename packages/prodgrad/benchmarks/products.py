"""Products along inner, outer, short and long dimensions, without a zero and with one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import peers
import torch
from harness import Case, Group
from torch import Tensor

import prodgrad

Function = Callable[..., Tensor]


def near_one(shape: Sequence[int], factors: int) -> Tensor:
    """Near enough for every partial product to be a normal float32."""
    return (torch.randn(shape) / math.sqrt(max(factors, 100))).exp()


def case(name: str, shape: Sequence[int], factors: int, ours: Function, **stock: Function) -> Case:
    return Case(
        name=name,
        shapes=[shape],
        ours=ours,
        peers=stock,
        flops=4 * math.prod(shape),
        backward_reads_inputs=True,
        draw=partial(near_one, factors=factors),
        tolerance=16 + 4 * math.sqrt(factors),
    )


def prod_case(shape: tuple[int, ...], dim: int | tuple[int, ...] | None) -> Case:
    factors = math.prod(shape) // prodgrad.prod(torch.empty(shape, device="meta"), dim).numel()
    ours, stock = partial(prodgrad.prod, dim=dim), partial(peers.prod, dim=dim)
    return case(f"prod {shape}, {'all' if dim is None else dim}", shape, factors, ours, torch=stock)


def cumprod_case(shape: tuple[int, ...], dim: int, *flags: str) -> Case:
    options: dict[str, Any] = {"dim": dim, **dict.fromkeys(flags, True)}
    ours, stock = partial(prodgrad.cumprod, **options), partial(peers.cumprod, **options)
    name = ", ".join([f"cumprod {shape}, {dim}", *flags])
    return case(name, shape, shape[dim], ours, torch=stock)


def leave_one_out_case(shape: tuple[int, ...], dim: int) -> Case:
    return case(
        f"leave_one_out {shape}, {dim}",
        shape,
        shape[dim],
        partial(prodgrad.leave_one_out, dim=dim),
        scans=partial(peers.leave_one_out_by_scans, dim=dim),
        division=partial(peers.leave_one_out_by_division, dim=dim),
    )


def ragged_offsets(rows: int, longest: int) -> Tensor:
    """Cuts the rows into segments of random lengths."""
    lengths = torch.randint(longest + 1, (rows,), generator=torch.Generator().manual_seed(0))
    ends = lengths.cumsum(0)
    return torch.cat([ends.new_zeros(1), ends[ends < rows], ends.new_tensor([rows])])


def segment_cases(rows: int, longest: int) -> list[Case]:
    offsets = ragged_offsets(rows, longest)
    on, padded = peers.on_any_device(offsets), peers.Padded(offsets)
    name = f"({rows},), segments of 0 to {longest}"
    return [
        case(
            f"segment_prod {name}",
            (rows,),
            longest,
            lambda x: prodgrad.segment_prod(x, on(x.device)),
            padded=padded.prod,
            segment_reduce=lambda x: torch.segment_reduce(x, "prod", offsets=on(x.device)),
        ),
        case(
            f"segment_cumprod {name}, exclusive",
            (rows,),
            longest,
            lambda x: prodgrad.segment_cumprod(x, on(x.device), exclusive=True),
            padded=padded.exclusive_cumprod,
        ),
    ]


def with_a_zero(case: Case) -> Case:
    def draw(shape: Sequence[int]) -> Tensor:
        x = case.draw(shape)
        x.view(-1)[x.numel() // 3] = 0
        return x

    return replace(case, draw=draw)


def in_dtype(case: Case, dtype: torch.dtype) -> Case:
    return replace(case, name=f"{case.name}, {str(dtype).removeprefix('torch.')}", dtype=dtype)


def underflowing(case: Case) -> Case:
    """Every line leaves float64's range. Only float64 lines then need the extended-range path."""
    return replace(case, draw=lambda shape: 1 - torch.rand(shape), tolerance=256)


def drifting(case: Case) -> Case:
    """Factors on both sides of 1, whose product slowly leaves float64's range."""
    return replace(
        case, name=f"{case.name}, 0.9 to 1.1", draw=lambda shape: 0.9 + 0.2 * torch.rand(shape)
    )


def forward_alone(case: Case, draw: Callable[..., Tensor]) -> Case:
    """Without gradients, torch is at its fastest, and ours must still survive underflow."""
    return replace(
        case,
        name=f"{case.name}, {draw.__name__}",
        ours=lambda x: [case.ours(x)],
        peers={"torch": lambda x: [case.peers["torch"](x)]},
        flops=case.flops // 4,
        is_whole_step=True,
        draw=draw,
    )


MAIN = [
    prod_case((4096, 1024), 1),
    prod_case((1024, 4096), 0),
    prod_case((524288, 8), 1),
    prod_case((4194304,), None),
    cumprod_case((16384, 192), 1),
    cumprod_case((512, 8192), 0),
]

SHORT_ROWS = [
    prod_case((400000, 11), 1),
    cumprod_case((400000, 11), 1),
    prod_case((800000, 5), 1),
    cumprod_case((150000, 27), 1),
]

GROUPS = [
    Group("products", MAIN, target=3),
    Group("products with a zero", list(map(with_a_zero, MAIN)), target=8),
    Group("short rows", SHORT_ROWS, target=3),
    Group("short rows with a zero", list(map(with_a_zero, SHORT_ROWS)), target=8),
    Group(
        "underflow, forward alone",
        [
            forward_alone(prod_case((192, 4096), 0), torch.rand),
            forward_alone(prod_case((192, 4096), 1), torch.rand),
            forward_alone(cumprod_case((3, 100000), 1), torch.randn),
        ],
        target=1,
    ),
    Group(
        "products that torch lacks",
        [
            cumprod_case((1024, 192), 1, "exclusive"),
            *segment_cases(2**18, 200),
            leave_one_out_case((3000, 19, 128), 1),
        ],
    ),
    Group(
        "other shapes",
        [
            prod_case((1000000, 3), 1),
            prod_case((50000, 45), 1),
            prod_case((1000000, 3), 0),
            prod_case((32, 64, 28, 28), (0, 2, 3)),
            cumprod_case((3000000,), 0),
            cumprod_case((64, 500, 80), 1, "reverse"),
            cumprod_case((200000, 12), 1),
            cumprod_case((10000, 64, 3), 1),
            prod_case((200000, 3, 3), (0, 2)),
            *segment_cases(2**20, 8),
            in_dtype(prod_case((2048, 1000), 1), torch.float64),
            in_dtype(cumprod_case((16384, 192), 1), torch.bfloat16),
        ],
    ),
    Group(
        "underflow",
        [
            in_dtype(underflowing(cumprod_case((2048, 2048), dim)), dtype)
            for dtype in (torch.float32, torch.float64)
            for dim in (1, 0)
        ]
        + [drifting(prod_case((4194304,), None)), drifting(cumprod_case((4194304,), 0))],
    ),
    Group("tenfold", [cumprod_case((16384, steps), 1) for steps in (192, 1920)]),
    Group("call overhead", [prod_case((32, 100), 1), cumprod_case((32, 100), 1)]),
]

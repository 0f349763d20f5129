"""The stages of SAN10, its relatives, and shapes that show the kernels are not tuned to those."""

from dataclasses import replace
from functools import partial

import neighborhood
import peers
import relatives
import torch
from harness import Case, Group, main

import aggregation

Shape = tuple[int, int, int, int]


def aggregation_case(shape: Shape, groups: int, k: int, stride: int = 1) -> Case:
    batch, channels, height, width = shape
    pixels = ((height - 1) // stride + 1) * ((width - 1) // stride + 1)
    return Case(
        name=f"{shape}, Cw {groups}, k {k}" + (f", stride {stride}" if stride > 1 else ""),
        shapes=[shape, (batch, groups, k * k, pixels)],
        ours=partial(aggregation.aggregation, kernel_size=k, stride=stride, padding=k // 2),
        peers={
            "unfold": partial(peers.aggregation_unfold, k=k, stride=stride),
            "shift": partial(peers.aggregation_shift, k=k, stride=stride),
        },
        flops=3 * 2 * batch * channels * k * k * pixels,
        backward_reads_inputs=True,
    )


def subtraction2_case(shape: Shape, k: int) -> Case:
    return Case(
        name=f"{shape}, k {k}",
        shapes=[shape, shape],
        ours=partial(aggregation.subtraction2, kernel_size=k, padding=k // 2),
        peers={
            "unfold": partial(peers.subtraction2_unfold, k=k, stride=1),
            "shift": partial(peers.subtraction2_shift, k=k, stride=1),
        },
        flops=3 * k * k * torch.Size(shape).numel(),
        backward_reads_inputs=False,
    )


def in_bfloat16(case: Case) -> Case:
    return replace(case, name=f"{case.name}, bfloat16", dtype=torch.bfloat16)


def channels_last(case: Case, *inputs: int) -> Case:
    return replace(case, name=f"{case.name}, channels_last", channels_last=inputs)


# NAT's first and third stages, with each window.
NAT = [(shape, k) for shape in ((2, 56, 56, 2, 32), (4, 14, 14, 8, 32)) for k in (7, 13)]

GROUPS = [
    Group(
        "aggregation, SAN10's stages",
        [
            aggregation_case((8, 16, 112, 112), 2, 3),
            aggregation_case((8, 64, 56, 56), 8, 7),
            aggregation_case((8, 128, 28, 28), 16, 7),
            aggregation_case((8, 256, 14, 14), 32, 7),
            aggregation_case((8, 512, 7, 7), 64, 7),
        ],
        target=12,
    ),
    Group(
        "subtraction2",
        [subtraction2_case((8, 16, 56, 56), 7), subtraction2_case((8, 64, 14, 14), 7)],
        target=4,
    ),
    Group(
        "involution",
        [
            relatives.involution((8, 64, 56, 56), 4, 7),
            relatives.involution((8, 256, 14, 14), 16, 7),
        ],
        target=12,
    ),
    Group("carafe", [relatives.carafe((2, 256, 100, 168), 5, 1, 2)], target=5),
    Group("convex_upsample", [relatives.convex_upsample((6, 2, 46, 96), 8)], target=3),
    Group(
        "local attention",
        [relatives.attention((8, 128, 28, 28), 4, 7, mode) for mode in ("zeros", "shift")],
        target=8,
    ),
    Group("na2d against planes", [neighborhood.against_planes(*each) for each in NAT], target=1.3),
    Group("na2d's bias", [neighborhood.against_no_bias(*each) for each in NAT], target=0.87),
    Group(
        "na2d against masked attention",
        [neighborhood.against_masked(*each, has_bias=b) for each in NAT for b in (False, True)],
    ),
    Group(
        "neighborhood attention, other shapes",
        [
            neighborhood.against_masked((2, 2048, 4, 64), 128, is_causal=True),
            neighborhood.against_planes((1, 8, 16, 16, 4, 32), 5),
            neighborhood.against_planes((2, 56, 56, 2, 32), 7, dilation=8),
            neighborhood.against_masked((2, 32, 32, 4, 32), 8, stride=4),
            neighborhood.against_masked((2, 28, 28, 8, 32), 7, key_heads=2),
            neighborhood.against_planes((2, 32, 32, 4, 64), 7),
            neighborhood.against_planes((3, 33, 45, 3, 24), 5),
            in_bfloat16(neighborhood.against_planes((4, 28, 28, 4, 32), 7)),
            neighborhood.from_qkv((4, 28, 28, 4, 32), 7),
            neighborhood.unfused((4, 28, 28, 4, 32), 7),
        ],
    ),
    Group(
        "channels_last relatives",
        [
            channels_last(relatives.involution((8, 64, 56, 56), 4, 7), 0),
            channels_last(relatives.involution((8, 256, 14, 14), 16, 7), 0),
            channels_last(relatives.carafe((2, 256, 100, 168), 5, 1, 2), 0),
            channels_last(relatives.carafe((4, 64, 25, 42), 3, 2, 4), 0),
        ],
    ),
    Group(
        "relatives, other shapes",
        [
            relatives.involution((4, 96, 33, 45), 6, 5),
            relatives.carafe((4, 64, 25, 42), 3, 2, 4),
            relatives.convex_upsample((2, 1, 80, 180), 4),
        ],
    ),
    Group(
        "aggregation, other shapes",
        [
            aggregation_case((1, 3, 427, 640), 1, 5),
            aggregation_case((4, 96, 33, 45), 6, 5),
            aggregation_case((16, 32, 19, 19), 32, 3),
            aggregation_case((8, 64, 64, 64), 8, 3, stride=2),
            in_bfloat16(aggregation_case((8, 128, 28, 28), 16, 5)),
            channels_last(aggregation_case((8, 128, 28, 28), 16, 5), 0),
        ],
    ),
    Group(
        "subtraction2, other shapes",
        [
            subtraction2_case((8, 128, 7, 7), 5),
            subtraction2_case((2, 4, 150, 201), 3),
            in_bfloat16(subtraction2_case((8, 32, 28, 28), 5)),
            channels_last(subtraction2_case((8, 32, 28, 28), 5), 0, 1),
        ],
    ),
    Group("tenfold", [aggregation_case((8, 64, side, side), 8, 7) for side in (56, 177)]),
    Group("call overhead", [aggregation_case((2, 8, 8, 8), 2, 3)]),
]

if __name__ == "__main__":
    main("aggregation", aggregation.build_info(), GROUPS)

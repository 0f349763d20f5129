"""Layers from well-known networks, and others to show that nothing is tuned to those alone."""

from dataclasses import replace

import causal
import torch
from cases import Layer, forward, gradients, penalty, per_sample, step
from harness import Group, main

import convgrad


def depthwise(input: tuple[int, ...], kernel: int, stride: int = 1, dilation: int = 1) -> Layer:
    return Layer(input, input[1], kernel, input[1], stride, dilation)


def in_both_formats(*layers: Layer) -> list[Layer]:
    formats = {1: [False], 2: [False, True], 3: [False, True]}
    return [replace(layer, channels_last=last) for layer in layers for last in formats[layer.dims]]


GROUPED = in_both_formats(
    depthwise((16, 144, 56, 56), 3),
    depthwise((16, 96, 56, 56), 7),
    depthwise((4, 128, 56, 56), 31),
    depthwise((8, 256, 32, 32), 3, dilation=6),
    Layer((16, 128, 56, 56), 128, 3, groups=32),
    depthwise((16, 256, 500), 31),
    depthwise((4, 54, 16, 28, 28), 3),
)
STEM = in_both_formats(Layer((16, 3, 224, 224), 64, 7, stride=2))
FLOAT64 = in_both_formats(Layer((8, 64, 56, 56), 64, 3, dtype=torch.float64))
DENSE = in_both_formats(
    Layer((16, 64, 56, 56), 64, 3),
    Layer((16, 64, 56, 56), 64, 3, dtype=torch.bfloat16),
    Layer((16, 256, 56, 56), 64, 1),
    Layer((16, 128, 56, 56), 128, 3, stride=2),
    Layer((1, 32, 32, 32, 32), 32, 3),
)
PER_SAMPLE = [Layer((128, 32, 32, 32), 64, 3), Layer((64, 256, 8, 8), 256, 3)]
OTHER = [
    *in_both_formats(
        depthwise((16, 96, 112, 112), 3, stride=2),
        depthwise((32, 120, 28, 28), 5),
        depthwise((32, 960, 7, 7), 3),
        replace(depthwise((16, 192, 28, 28), 7), dtype=torch.bfloat16),
        Layer((16, 256, 28, 28), 256, 3, groups=32),
        Layer((16, 3, 224, 224), 32, 3, stride=2),
    ),
    depthwise((8, 512, 14, 14), 27),
    depthwise((8, 3, 256, 256), 11),
    depthwise((8, 1024, 2048), 3),
    Layer((2, 48, 33, 45), 40, 5, dtype=torch.float64),
    Layer((2, 32, 28, 28), 64, 3, dtype=torch.float16),
]
SHORT_LINES = [
    depthwise((4, 768, 512), 3),
    depthwise((1, 4096, 2048), 5),
    depthwise((32, 256, 199), 7),
    depthwise((8, 512, 1000), 3, dilation=8),
]

GROUPS = [
    Group("depthwise and small groups", [*map(gradients, GROUPED)], target=4),
    Group("stem", [*map(gradients, STEM)], target=2),
    Group("float64", [*map(gradients, FLOAT64)], target=2),
    Group("dense", [*map(gradients, DENSE)], target=0.95),
    Group("depthwise penalty", [penalty(depthwise((128, 32, 32, 32), 3))], target=4),
    Group("dense penalty", [penalty(Layer((128, 32, 32, 32), 32, 3))]),
    Group(
        "per-sample gradients",
        [per_sample(each, norms=False) for each in PER_SAMPLE],
        target=2,
        needs="opacus",
    ),
    Group(
        "per-sample norms",
        [per_sample(each, norms=True) for each in PER_SAMPLE],
        target=2,
        needs="opacus",
    ),
    Group("depthwise, forward alone", [*map(forward, GROUPED[:6])]),
    Group("other layers", [*map(gradients, OTHER)]),
    Group("short 1-D depthwise", [step(each, "auto") for each in SHORT_LINES]),
    Group("tenfold", [gradients(depthwise((16, 96, side, side), 7)) for side in (56, 177)]),
    Group("call overhead", [kind(Layer((2, 16, 8, 8), 16, 3)) for kind in (forward, gradients)]),
]

if __name__ == "__main__":
    main("convgrad", convgrad.build_info(), GROUPS + causal.GROUPS)

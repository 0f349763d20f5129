"""Layers of ResNet and Mask R-CNN, and others to show that nothing is tuned to those alone."""

import torch
from cases import Layer, head, norm, with_relu, with_residual
from harness import Group, main

import nhwc_conv

FUSED = [
    Layer((16, 56, 56, 64), 64, 3),
    Layer((16, 14, 14, 256), 256, 3),
    Layer((16, 56, 56, 256), 64, 1),
    Layer((16, 56, 56, 128), 128, 3, stride=2),
    Layer((2, 50, 84, 256), 256, 3),
]
HEADS = [
    Layer((2, 100, 168, 256), 3, 1),
    Layer((2, 100, 168, 256), 12, 1),
    Layer((64, 28, 28, 256), 81, 1),
]
OTHER = [
    with_relu(Layer((8, 224, 224, 3), 64, 7, stride=2)),
    with_residual(Layer((16, 28, 28, 128), 512, 1), trains_scale=True),
    with_residual(Layer((16, 14, 14, 256), 1024, 1)),
    with_relu(Layer((16, 7, 7, 512), 512, 3)),
    with_relu(Layer((16, 28, 28, 512), 1024, 1, stride=2)),
    with_relu(Layer((4, 37, 61, 72), 100, 3)),
    with_relu(Layer((16, 28, 28, 256), 256, 3, groups=32)),
    with_relu(Layer((16, 56, 56, 144), 144, 3, groups=144)),
    with_residual(Layer((16, 56, 56, 64), 64, 3, dtype=torch.bfloat16)),
    head(Layer((4, 64, 64, 100), 7, 1)),
    head(Layer((2, 100, 168, 256), 36, 3)),
    head(Layer((2, 100, 168, 256), 12, 1, dtype=torch.bfloat16)),
]

NORMS = [
    norm((16, 112, 112, 96), "relu6"),
    norm((16, 14, 14, 672), "silu"),
    norm((16, 56, 56, 256), "relu", has_residual=True),
    norm((2, 64, 64, 320), "silu", groups=32),
]
OTHER_NORMS = [
    norm((32, 56, 56, 24), "relu"),
    norm((64, 7, 7, 2048), "relu", has_residual=True),
    norm((3, 75, 125, 100), "silu"),
    norm((32, 8, 8, 1280), "silu", groups=32),
]

GROUPS = [
    Group(
        "fused layers",
        [kind(each) for each in FUSED for kind in (with_relu, with_residual)],
        target=1.15,
    ),
    Group("heads", [*map(head, HEADS)], target=1.5),
    Group("other layers", OTHER),
    Group("norms", NORMS),
    Group("other norms", OTHER_NORMS),
    Group("tenfold", [with_residual(Layer((16, side, side, 64), 64, 3)) for side in (56, 177)]),
    Group("call overhead", [with_relu(Layer((2, 8, 8, 16), 16, 3))]),
]

if __name__ == "__main__":
    main("nhwc-conv", nhwc_conv.build_info(), GROUPS)

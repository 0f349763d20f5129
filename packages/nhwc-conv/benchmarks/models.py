"""Networks through `fuse`: from scratch, and pretrained with frozen norms. It downloads those."""

from collections.abc import Callable
from functools import partial

import timm
from harness import Training, photographs, time_models, with_sgd
from networks import unet_blocks
from torch import nn

import nhwc_conv


def with_frozen_norms(depth: int) -> nn.Module:
    model = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    return model


def from_scratch(
    name: str, build: Callable[[], nn.Module], batch: int, side: int, eager: float, compiled: float
) -> Training:
    batches = partial(photographs, batch, side)
    return Training(
        f"{name}, from scratch",
        build,
        batches,
        nhwc_conv.fuse,
        eager,
        compiled_target=compiled,
        weighs_activations=True,
    )


TRAININGS = [
    from_scratch("MobileNetV2", partial(timm.create_model, "mobilenetv2_100"), 16, 224, 1.4, 1.25),
    from_scratch(
        "EfficientNet-B0", partial(timm.create_model, "efficientnet_b0"), 16, 224, 1.4, 1.25
    ),
    from_scratch("ResNet-50", partial(timm.create_model, "resnet50"), 8, 224, 1.3, 1.2),
    from_scratch("DenseNet-121", partial(timm.create_model, "densenet121"), 8, 224, 1.3, 1.2),
    from_scratch("Two UNet blocks", unet_blocks, 2, 64, 1.4, 1.3),
] + [
    Training(
        f"ResNet-{depth}, frozen norms",
        build=partial(with_frozen_norms, depth),
        batches=partial(photographs, batch),
        ours=nhwc_conv.fuse,
        target=1.2,
        prepare=partial(with_sgd, lr=1e-5),  # With frozen norms, a larger rate is unstable.
    )
    for depth, batch in ((18, 16), (50, 8))
]

if __name__ == "__main__":
    time_models("nhwc-conv", nhwc_conv.build_info(), TRAININGS)

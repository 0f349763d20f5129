"""What `ci/gpu-check` times, most valuable first. A size of -1 is fitted to the card."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from cases import Layer, head, norm, with_relu, with_residual
from harness import Case
from harness.gpu import Card, Trial, Workload, images, main
from networks import resnet50
from torch import Tensor, bfloat16, float16, float32, nn

import nhwc_conv
from gradops_utils.routes import Decision, Route
from gradops_utils.tuning.recording import TemporaryPolicy
from nhwc_conv._cudnn import DeclinedWarning

ENGINES: dict[str, dict[str, Any]] = {
    "auto": {"engine": "auto"},
    "native": {"engine": "native"},
    "torch": {"engine": "torch"},
    "unpadded": {"engine": "native", "pad_channels": False},  # Recent cuDNN may pad by itself.
    "cudnn": {"engine": "auto"},  # Only a route can name it.
}

Kind = Callable[[Layer], Case]

COMMON: list[tuple[str, Kind, Layer]] = [
    ("ReLU", with_relu, Layer((-1, 56, 56, 64), 64, 3)),
    ("residual", with_residual, Layer((-1, 56, 56, 64), 256, 1)),
    ("head", head, Layer((-1, 100, 168, 256), 3, 1)),
    ("ReLU", with_relu, Layer((-1, 56, 56, 256), 64, 1)),
    ("residual", with_residual, Layer((-1, 14, 14, 256), 256, 3)),
    ("head", head, Layer((-1, 28, 28, 256), 81, 1)),
    ("ReLU", with_relu, Layer((-1, 224, 224, 3), 64, 7, stride=2)),
]
RARER: list[tuple[str, Kind, Layer]] = [
    ("residual", partial(with_residual, trains_scale=True), Layer((-1, 28, 28, 128), 512, 1)),
    ("ReLU", with_relu, Layer((-1, 56, 56, 144), 144, 3, groups=144)),
    ("ReLU", with_relu, Layer((-1, 28, 28, 256), 256, 3, groups=32)),
    ("ReLU", with_relu, Layer((-1, 37, 61, 72), 100, 3)),
    ("head", head, Layer((-1, 100, 168, 256), 12, 1)),
]
# Here the host's time decides.
SMALL = [Layer((2, 8, 8, 16), 16, 3), Layer((2, 50, 84, 256), 256, 3)]

# x, the activation, the groups of a group norm, and whether there is a residual.
NORMS = [
    ((-1, 56, 56, 256), "relu", 0, True),
    ((-1, 112, 112, 96), "relu6", 0, False),
    ((-1, 14, 14, 672), "silu", 0, False),
    ((-1, 64, 64, 320), "silu", 32, False),
]


class OnCudnn(TemporaryPolicy):
    def route(self, decision: Decision) -> Route:
        if decision.result != "output":
            return decision.default
        if "cudnn" not in decision.engines:
            raise ValueError("engine='cudnn' cannot run this layer")
        return Route("cudnn", "it is being timed")


def on_cudnn(case: Case) -> Case:
    """If cuDNN fails its probe, the engine declines, so that no other is timed under its name."""
    policy, is_probed = OnCudnn(), False

    def ours(*tensors: Tensor) -> Any:
        nonlocal is_probed
        with policy.in_force():
            if is_probed:
                return case.ours(*tensors)
            with warnings.catch_warnings():
                warnings.simplefilter("error", DeclinedWarning)
                try:
                    result, is_probed = case.ours(*tensors), True
                except DeclinedWarning as warning:
                    raise ValueError(f"engine='cudnn' cannot run this layer: {warning}") from None
            return result

    return replace(case, ours=ours)


def norm_trial(
    card: Card, dtype: torch.dtype, x: Any, activation: str, groups: int, has_residual: bool
) -> Trial:
    x, groups = card.fit(x, dtype), card.size(groups)
    case = norm(x, activation, groups, has_residual)
    name = f"{case.name}, {str(dtype).removeprefix('torch.')}"
    peers = {"torch": case.peers["channels_last"]}
    case = replace(case, name=name, dtype=dtype, peers=peers, planar_peers=())
    return Trial.of("norm", case, activation=activation, groups=groups)


def fitted(layer: Layer, card: Card) -> Layer:
    growth = max(layer.outputs / layer.x[3] / layer.stride**2, 1)
    x: Any = card.fit(layer.x, layer.dtype, growth)
    return replace(layer, x=x, outputs=card.size(layer.outputs), groups=card.size(layer.groups))


def trials(card: Card) -> Iterator[Trial]:
    def trial(group: str, kind: Kind, layer: Layer, **changes: Any) -> Trial:
        layer = fitted(replace(layer, **changes), card)
        is_ragged = layer.x[3] % 8 or layer.outputs % 8 or 1 < layer.groups < layer.x[3]
        skipped = {"unpadded": not is_ragged, "cudnn": kind is head}

        def case(engine: str) -> Case:
            own = kind(replace(layer, **ENGINES[engine]))
            return on_cudnn(own) if engine == "cudnn" else own

        return Trial(
            group,
            str(layer),
            {key: value for key, value in asdict(layer).items() if key not in ENGINES["unpadded"]},
            case,
            [engine for engine in ENGINES if not skipped.get(engine)],
            tensor_cores=True,
            profiled=group != "call overhead",
        )

    yield from (trial(*row, dtype=bfloat16) for row in COMMON)
    yield from (norm_trial(card, dtype, *row) for dtype in (bfloat16, float32) for row in NORMS)
    yield from (trial("call overhead", with_relu, layer) for layer in SMALL)
    yield from (trial(*row, dtype=dtype) for dtype in (float32, float16) for row in COMMON)
    yield from (trial(*row, dtype=dtype) for dtype in (bfloat16, float32) for row in RARER)


def frozen(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    return model


def regnet() -> nn.Module:
    import timm

    return frozen(timm.create_model("regnety_016", zero_init_last=False))


def workloads(card: Card) -> Iterator[Workload]:
    def fused(title: str, build: Any, batch: int, **rest: Any) -> Workload:
        return Workload(
            f"{title}, batch {batch}",
            build,
            partial(images, batch, card.size(224, tiny=16)),
            {"auto": nhwc_conv.fuse, "native": partial(nhwc_conv.fuse, engine="native")},
            channels_last=True,
            **rest,
        )

    def resnet() -> nn.Module:
        return resnet50(card.size(64, tiny=4), most_blocks=card.size(6, tiny=1))

    def frozen_resnet() -> nn.Module:
        return frozen(resnet())

    yield fused("ResNet-50, frozen norms", frozen_resnet, card.batch(128))
    yield fused("ResNet-50, training norms", resnet, card.batch(128))
    yield fused("ResNet-50, frozen norms", frozen_resnet, card.size(16, tiny=2), dtype=float32)
    yield fused("RegNetY-1.6GF, frozen norms", regnet, card.batch(128), needs=["timm"])


if __name__ == "__main__":
    main("nhwc-conv", nhwc_conv.build_info(), trials, workloads)

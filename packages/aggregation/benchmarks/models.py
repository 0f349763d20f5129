"""SAN10, from the blocks of examples/san.py. nhwc-conv fuses its norms."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peers
from harness import Training, photographs, time_models
from torch import Tensor, nn

import aggregation

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import san

STAGES = (64, 2, 3), (256, 1, 7), (512, 2, 7), (1024, 4, 7), (2048, 1, 7)  # Channels, blocks, k.
KINDS = {"pairwise": san.PairwiseWeights, "patchwise": san.PatchwiseWeights}


def san10(kind: Any, stages: Sequence[tuple[int, int, int]] = STAGES) -> nn.Module:
    layers, before = [nn.Conv2d(3, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(True)], 64
    for channels, blocks, k in stages:
        layers += [nn.MaxPool2d(2), nn.Conv2d(before, channels, 1, bias=False)]
        layers += [san.Block(kind, channels, k) for _ in range(blocks)]
        layers += [nn.BatchNorm2d(channels), nn.ReLU(True)]
        before = channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


class Stock(nn.Module):
    def __init__(self, function: Callable[..., Tensor], k: int, repeats: int = 1) -> None:
        super().__init__()
        self.function, self.k, self.repeats = function, k, repeats

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs * self.repeats, self.k, 1)


def in_stock_torch(way: str, model: nn.Module) -> nn.Module:
    aggregate, subtract, windows = (
        getattr(peers, f"{name}_{way}") for name in ("aggregation", "subtraction2", "windows")
    )
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, san.Block)]
    for block in blocks:
        k = block.aggregate.kernel_size
        if isinstance(block.weights, san.PatchwiseWeights):
            block.aggregate = Stock(aggregate, k)
            block.weights.add_module("windows", Stock(windows, k))
        else:
            block.aggregate = Stock(lambda x, w, *rest: aggregate(x, w.softmax(2), *rest), k)
            block.weights.relate_features = Stock(subtract, k)
            block.weights.relate_positions = Stock(subtract, k, repeats=2)
    return model


def fused(model: nn.Module) -> nn.Module:
    import nhwc_conv  # The GPU's benchmark imports this file without it.

    return nhwc_conv.fuse(model)


TRAININGS = [
    Training(
        f"SAN10, {name}",
        build=partial(san10, kind),
        batches=partial(photographs, 8),
        ours=fused,
        peers={way: partial(in_stock_torch, way) for way in ("unfold", "shift")},
        target=2,
        weighs_activations=True,
    )
    for name, kind in KINDS.items()
]

if __name__ == "__main__":
    time_models("aggregation", aggregation.build_info(), TRAININGS)

"""The `engine` argument, and the facts about the CPU engine that routing tables weigh."""

import math
from typing import Literal

import torch

from .geometry import Geometry, Shape

Engine = Literal["auto", "native", "torch"]
ENGINES = ("auto", "native", "torch")


def check_engine(engine: str, device: torch.device | None = None) -> None:
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, but is {engine!r}")
    if engine == "native" and device is not None and device.type not in ("cpu", "cuda"):
        raise ValueError(f"engine='native' needs a CPU or CUDA tensor, but the device is {device}")


def runs_by_winograd(weight: Shape, output: Shape, geometry: Geometry) -> bool:
    """As `suits_winograd` of gradops/conv/plan.cpp decides."""
    return (
        tuple(weight[2:]) == (3, 3)
        and max(*geometry.stride, *geometry.dilation) == 1
        and min(weight[1], weight[0] // geometry.groups) >= 16
        and min(output[2:]) >= 6
        and output[0] * math.prod(output[2:]) >= 256
    )

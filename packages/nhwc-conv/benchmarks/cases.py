"""The kinds of row in the benchmark. Each layer has a bias, and pads to keep the size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Case
from torch import Tensor

import nhwc_conv
from nhwc_conv import to_nchw, to_nhwc


@dataclass(frozen=True)
class Layer:
    x: tuple[int, int, int, int]
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1
    dtype: torch.dtype = torch.float32
    pad_channels: bool = True
    engine: Any = "auto"

    def __str__(self) -> str:
        notes = {
            f"stride {self.stride}": self.stride > 1,
            f"{self.groups} groups": self.groups > 1,
            str(self.dtype).removeprefix("torch."): self.dtype != torch.float32,
            "unpadded": not self.pad_channels,
        }
        kind = f"{self.kernel}x{self.kernel} to {self.outputs}"
        return ", ".join([str(self.x), kind, *filter(notes.__getitem__, notes)])

    @property
    def y(self) -> tuple[int, ...]:
        return self.x[0], *[(n - 1) // self.stride + 1 for n in self.x[1:3]], self.outputs

    @property
    def geometry(self) -> tuple[int, int, int, int]:
        return self.stride, self.kernel // 2, 1, self.groups

    def ours(self, x: Tensor, weight: Tensor, bias: Tensor, **fused: Any) -> Tensor:
        return nhwc_conv.conv2d(
            x,
            weight,
            bias,
            *self.geometry,
            engine=self.engine,
            pad_channels=self.pad_channels,
            **fused,
        )

    def torchs(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """On channels_last views, which cost nothing. Its result is one of torch's own."""
        return F.conv2d(to_nchw(x), to_nchw(weight), bias, *self.geometry)

    def case(self, suffix: str, ours: Any, peers: Any, *more: Sequence[int]) -> Case:
        weight = self.outputs, self.kernel, self.kernel, self.x[3] // self.groups
        return Case(
            name=f"{self}{suffix}",
            shapes=[self.x, weight, (self.outputs,), *more],
            ours=ours,
            peers=peers,
            flops=3 * 2 * math.prod(self.y) * math.prod(weight[1:]),
            backward_reads_inputs=True,
            dtype=self.dtype,
            draw=quarters,
            # Torch adds a weight's gradient in long runs. On cuDNN's FFT and Winograd kernels, its
            # two float32 formulations are hundreds apart.
            tolerance=1024 if torch.cuda.is_available() and self.dtype.itemsize == 4 else 64,
        )


def quarters(shape: Sequence[int]) -> Tensor:
    """Their sums are exact in float32, so that ours and the peer's ReLU have the same zeros."""
    return torch.randn(shape).mul_(4).round_().div_(4)


def head(layer: Layer) -> Case:
    return layer.case("", layer.ours, {"torch": lambda *tensors: to_nhwc(layer.torchs(*tensors))})


def with_relu(layer: Layer) -> Case:
    def torchs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return to_nhwc(layer.torchs(x, weight, bias).relu_())

    return layer.case("", partial(layer.ours, activation="relu"), {"torch": torchs})


def with_residual(layer: Layer, trains_scale: bool = False) -> Case:
    """Unless it trains, the scale is a frozen norm's, which is the easier case for the peers."""

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        return layer.ours(x, weight, bias, scale=scale, residual=residual, activation="relu")

    def scaled(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        y = torch.addcmul(bias.view(-1, 1, 1), layer.torchs(x, weight, None), scale.view(-1, 1, 1))
        return to_nhwc(y.add_(to_nchw(residual)).relu_())

    def folded(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        y = layer.torchs(x, weight * scale.view(-1, 1, 1, 1), bias)
        return to_nhwc(y.add_(to_nchw(residual)).relu_())

    suffix = ", trained scale, residual" if trains_scale else ", scale, residual"
    case = layer.case(suffix, ours, {"torch": scaled, "folded": folded}, layer.y, (layer.outputs,))
    return case if trains_scale else replace(case, frozen=[4])


def norm(
    x: tuple[int, int, int, int], activation: Any, groups: int = 0, has_residual: bool = False
) -> Case:
    """A batch norm in training, or with `groups` a group norm."""
    activate = {"relu": F.relu, "relu6": F.relu6, "silu": F.silu}[activation]

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        if groups:
            return nhwc_conv.group_norm(x, groups, weight, bias, activation=activation)
        state = *running(x), weight, bias
        return nhwc_conv.batch_norm(x, *state, True, residual=residual, activation=activation)

    def torchs(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        if groups:
            y = F.group_norm(to_nchw(x), groups, weight, bias)
        else:
            y = F.batch_norm(to_nchw(x), *running(x), weight, bias, True)
        y = y if residual is None else y.add_(to_nchw(residual))
        # In place, SiLU and ReLU6 would first copy their input for the backward pass.
        return activate(y, inplace=activation == "relu").permute(0, 2, 3, 1)

    def running(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.new_zeros(x.shape[3]), x.new_ones(x.shape[3])

    kind = f"group norm of {groups}" if groups else "batch norm"
    return Case(
        name=", ".join([str(x), kind, *["residual"] * has_residual, activation]),
        shapes=[x, x[3:], x[3:], *[x] * has_residual],
        ours=ours,
        peers={"channels_last": torchs, "contiguous": torchs},
        planar_peers=["contiguous"],
        flops=0,
        backward_reads_inputs=True,
        # A ReLU's input within rounding of zero may fall on either side, for one in ten million.
        tolerance=64 if activation == "silu" else 8192,
    )

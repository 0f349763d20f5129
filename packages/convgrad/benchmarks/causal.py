"""Causal convolutions with a bias, against torch and against JAX."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from harness import Case, Group
from torch import Tensor

import convgrad

Shape = tuple[int, int, int]


def by_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As transformers does it."""
    channels, width = weight.shape
    padded = F.conv1d(x, weight.unsqueeze(1), bias, padding=width - 1, groups=channels)
    return padded[:, :, : x.shape[2]]


def by_shifts(x: Tensor, weight: Tensor, bias: Tensor, seq_idx: Tensor | None = None) -> Tensor:
    """Keeps the layout of x, which padding its last dimension would not."""
    width, length = weight.shape[1], x.shape[2]

    def shifts(steps: Tensor) -> list[Tensor]:
        if steps.stride(2) == 1:
            padded = F.pad(steps, (width - 1, 0))
        else:
            padded = F.pad(steps.mT, (0, 0, width - 1, 0)).mT
        return [padded[:, :, tap : tap + length] for tap in range(width)]

    taps = shifts(x)
    if seq_idx is not None:
        ids = shifts(seq_idx[:, None])
        taps = [tap.where(own == ids[-1], 0) for tap, own in zip(taps, ids, strict=True)]
    return reduce(torch.add, map(torch.mul, taps, weight[:, :, None].unbind(1))) + bias[:, None]


def draw_channels_innermost(shape: Sequence[int]) -> Tensor:
    return torch.randn(shape[0], shape[2], shape[1]).mT


def causal_case(
    shape: Shape,
    channels_innermost: bool,
    width: int = 4,
    activation: Any = "silu",
    dtype: torch.dtype = torch.float32,
) -> Case:
    def activated(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return (lambda *tensors: F.silu(convolve(*tensors))) if activation else convolve

    notes = [str(shape), f"width {width}", activation or "no activation"]
    notes += [str(dtype).removeprefix("torch.")] * (dtype != torch.float32)
    return Case(
        name=", ".join([*notes, f"{'channels' if channels_innermost else 'time'} innermost"]),
        shapes=[shape, (shape[1], width), (shape[1],)],
        ours=partial(convgrad.causal_conv1d_fn, activation=activation),
        peers={"conv1d": activated(by_conv1d), "shifted sum": activated(by_shifts)},
        flops=6 * width * math.prod(shape),
        backward_reads_inputs=True,
        dtype=dtype,
        draws={0: draw_channels_innermost} if channels_innermost else {},
        # Torch adds up a weight gradient in one run, and in 16 bits it may round as it goes.
        tolerance=256 if dtype.itemsize > 2 else 16,
    )


def against_jax(shape: Shape, channels_innermost: bool) -> Case:
    def prepare(inputs: Sequence[Tensor], grad: Tensor, **formulation: Any) -> Any:
        import jax_peers  # JAX is optional, and starts threads.

        return jax_peers.prepare_causal(inputs, grad, **formulation)

    formulations = {
        f"{name}, {innermost} innermost": partial(prepare, axis=axis, by_shifts=is_shifted)
        for name, is_shifted in (("lax.conv", False), ("shifted sum", True))
        for innermost, axis in (("channels", 1), ("time", 2))
    }
    return replace(causal_case(shape, channels_innermost), peers={}, prepared_peers=formulations)


def packed_case(shape: Shape, channels_innermost: bool, mean_length: int) -> Case:
    draws = torch.rand(shape[0], shape[2], generator=torch.Generator().manual_seed(0))
    seq_idx = (draws * mean_length < 1).cumsum(1, dtype=torch.int32)
    ids = {"cpu": seq_idx, "cuda": seq_idx.cuda() if torch.cuda.is_available() else None}
    case = causal_case(shape, channels_innermost)
    return replace(
        case,
        name=f"{case.name}, sequences of about {mean_length}",
        ours=lambda x, *rest: case.ours(x, *rest, ids[x.device.type]),
        peers={"shifted sum": lambda x, w, b: F.silu(by_shifts(x, w, b, ids[x.device.type]))},
    )


def mixed_case(shape: Shape, channels_innermost: bool) -> Case:
    def draw(output: Tensor) -> Tensor:
        return (torch.randn if channels_innermost else draw_channels_innermost)(shape).to(output)

    case = causal_case(shape, channels_innermost)
    return replace(case, name=f"{case.name}, gradient in the other layout", draw_grad_output=draw)


def update_case(batch: int, channels: int, width: int = 4) -> Case:
    """One step of decoding. Its state holds W - 1 copies of x, so that every call is alike."""

    def by_conv1d(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        window = torch.cat([state, x], 2)
        state.copy_(window[:, :, 1:])
        return F.silu(F.conv1d(window, weight.unsqueeze(1), bias, groups=channels))

    def by_sum(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        window = torch.cat([state, x], 2)
        state.copy_(window[:, :, 1:])
        return F.silu((window * weight).sum(2) + bias).unsqueeze(2)

    def step(update: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
        return lambda *tensors: [update(*tensors)]

    def draw_steps(shape: Sequence[int]) -> Tensor:
        newest = torch.arange(batch * channels).sin().view(batch, channels, 1)
        return newest.expand(shape).contiguous()

    return Case(
        name=f"update ({batch}, {channels}), width {width}, silu",
        shapes=[(batch, channels, 1), (batch, channels, width - 1), (channels, width), (channels,)],
        ours=step(partial(convgrad.causal_conv1d_update, activation="silu")),
        peers={"conv1d": step(by_conv1d), "sum": step(by_sum)},
        flops=2 * width * batch * channels,
        is_whole_step=True,
        draws={0: draw_steps, 1: draw_steps},
    )


LAYOUTS = False, True
MAIN = [(shape, layout) for shape in [(4, 768, 512), (1, 4096, 2048)] for layout in LAYOUTS]

GROUPS = [
    Group("causal against torch", [causal_case(*row) for row in MAIN], target=5),
    Group("causal against JAX", [against_jax(*row) for row in MAIN], target=1.5, needs="jax"),
    Group(
        "causal, other shapes",
        [
            *[causal_case((3, 1000, 333), layout) for layout in LAYOUTS],
            *[causal_case((32, 512, 37), layout) for layout in LAYOUTS],
            *[causal_case((2, 1536, 1024), layout, dtype=torch.bfloat16) for layout in LAYOUTS],
            *[causal_case((2, 1024, 1024), layout, 3, None) for layout in LAYOUTS],
            *[packed_case((1, 1536, 2048), layout, 200) for layout in LAYOUTS],
            *[mixed_case((4, 768, 512), layout) for layout in LAYOUTS],
            update_case(1, 1536),
            update_case(32, 4096),
        ],
    ),
]

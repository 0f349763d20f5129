"""The cost of a call: tiny tensors on one thread, against stock torch. It needs every package."""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from harness import command, time_in_turns
from harness.frames import frames_of
from manual import tables
from torch import Tensor

import aggregation
import convgrad
import cudnn_rnn
import nhwc_conv
import prodgrad
from gradops_utils.conv.engines import Engine

OUT = Path("build/benchmarks/calls.json")


class Side(NamedTuple):
    call: Callable[[], Tensor]
    leaves: Sequence[Tensor]


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def sides(ours: Callable[..., Tensor], stock: Callable[..., Tensor], *leaves: Tensor) -> list[Side]:
    return [Side(lambda: ours(*leaves), leaves), Side(lambda: stock(*leaves), leaves)]


def by_unfold(x: Tensor, weight: Tensor) -> Tensor:
    taps = F.unfold(x, 3, padding=1).view(1, 2, 2, 9, 16)
    return (taps * weight.unsqueeze(1)).sum(3).view(x.shape)


def convolution(inputs: int, groups: int, engine: Engine) -> list[Side]:
    return sides(
        lambda x, w, b: convgrad.conv2d(x, w, b, 1, 1, 1, groups, engine=engine),
        lambda x, w, b: F.conv2d(x, w, b, 1, 1, 1, groups),
        *(leaf(1, 8, 6, 6), leaf(8, inputs, 3, 3), leaf(8)),
    )


def fused_layer() -> list[Side]:
    x, w, b = leaf(1, 6, 6, 8), leaf(8, 3, 3, 8), leaf(8)
    stock_x, stock_w = (nhwc_conv.to_nchw(t).detach().requires_grad_() for t in (x, w))
    return [
        Side(lambda: nhwc_conv.conv2d(x, w, b, 1, 1, activation="relu"), (x, w, b)),
        Side(lambda: F.conv2d(stock_x, stock_w, b, 1, 1).relu(), (stock_x, stock_w, b)),
    ]


def lstm() -> list[Side]:
    x, stock = leaf(4, 2, 8), torch.nn.LSTM(8, 8)
    ours = cudnn_rnn.convert(copy.deepcopy(stock))
    return [
        Side(lambda: ours(x)[0], (x, *ours.parameters())),
        Side(lambda: stock(x)[0], (x, *stock.parameters())),
    ]


ROWS = {
    "prod": sides(lambda x: prodgrad.prod(x, 1), lambda x: torch.prod(x, 1), leaf(4, 8)),
    "cumprod": sides(lambda x: prodgrad.cumprod(x, 1), lambda x: torch.cumprod(x, 1), leaf(4, 8)),
    "aggregation, against unfold": sides(
        lambda x, w: aggregation.aggregation(x, w, 3, 1, 1, 1, "zeros"),
        by_unfold,
        *(leaf(1, 4, 4, 4), leaf(1, 2, 9, 16)),
    ),
    "convgrad, depthwise": convolution(1, 8, "auto"),
    "convgrad on ATen": convolution(8, 1, "torch"),
    "nhwc-conv with ReLU": fused_layer(),
    "LSTM": lstm(),
}


def steps_of(side: Side) -> dict[str, Callable[[], object]]:
    grad = torch.randn_like(side.call())
    return {
        "backward": lambda: side.call().backward(grad),
        "grad": lambda: torch.autograd.grad(side.call(), side.leaves, grad),
        "no_grad": side.call,
    }


def frames(side: Side) -> tuple[int, int]:
    forward, output = frames_of(side.call)
    grad = torch.randn_like(output)
    return len(forward), len(frames_of(lambda: output.backward(grad))[0])


def measure(ours: Side, stock: Side) -> dict[str, Any]:
    mine, theirs = ours.call(), stock.call()
    torch.testing.assert_close(
        mine if mine.shape == theirs.shape else nhwc_conv.to_nchw(mine), theirs
    )
    times, steps = {}, (steps_of(ours), steps_of(stock))
    for kind in steps[0]:
        with torch.set_grad_enabled(kind != "no_grad"):
            turns = {"ours": steps[0][kind], "stock": steps[1][kind]}
            times[kind] = time_in_turns(turns, torch.device("cpu"), rounds=10)
    steps[0]["backward"]()
    (forward, backward), (_, of_engine) = frames(ours), frames(stock)
    return {"frames": [forward, backward - of_engine], "ms": times}


def main() -> None:
    command.be_quiet()
    setup = command.setup(torch.device("cpu"), convgrad.build_info())
    torch.set_num_threads(1)
    entries = [{"name": name, **measure(*pair)} for name, pair in ROWS.items()]
    print(tables.calls(entries))
    OUT.parent.mkdir(parents=True, exist_ok=True)
    OUT.write_text(json.dumps({"setup": setup, "entries": entries}, indent=2) + "\n")


if __name__ == "__main__":
    main()

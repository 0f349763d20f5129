"""`python -m ci.gpu.infinities DEVICE FILE` finds who loses a non-finite value in a convolution.

Loss scaling depends on an infinity reaching every result that it is a term of. One is planted in
each operand of stock `F.conv2d`, unpadded and with channels padded for tensor cores, and the same
goes through nhwc-conv. Where only nhwc-conv loses it, the fault is ours.
"""

import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Layer(NamedTuple):
    input: tuple[int, int, int, int]
    weight: tuple[int, int, int, int]
    stride: int = 1
    padding: int = 0
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @property
    def geometry(self) -> tuple[int, int, tuple[int, int], int]:
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def output(self) -> Sequence[int]:
        x, weight = (torch.empty(shape, device="meta") for shape in (self.input, self.weight))
        return F.conv2d(x, weight, None, *self.geometry).shape


class Cell(NamedTuple):
    """One result of one setting."""

    layer: str
    value: str
    dtype: str
    deterministic: bool
    format: str
    operand: str
    result: str


Step = Callable[[Layer, Tensor, Tensor, Tensor], Sequence[Tensor]]
"""Gives the `RESULTS` from the `OPERANDS`, all with their channels second."""

Losses = Mapping[str, Sequence[Cell]]
"""For each contender, the results that have a finite element where it depends on the value."""

OPERANDS = "input", "weight", "grad_output"
RESULTS = "output", "grad_input", "grad_weight"
PADDED, UNPADDED = "stock, padded", "stock, unpadded"
FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}

# The samples of nhwc-conv's contract tests.
LAYERS = {
    "typical": Layer((2, 5, 7, 9), (19, 5, 3, 2), padding=1),
    "head": Layer((2, 32, 9, 11), (3, 32, 1, 1)),
    "masks": Layer((3, 21, 8, 8), (81, 21, 1, 1)),
    "depthwise": Layer((2, 16, 9, 13), (16, 1, 3, 3), padding=1, groups=16),
    "groups": Layer((2, 68, 6, 9), (51, 4, 3, 3), padding=1, groups=17),
    "stem": Layer((2, 3, 12, 21), (16, 3, 7, 7), stride=2, padding=3),
    "dilated": Layer((2, 5, 9, 11), (7, 5, 3, 2), stride=2, dilation=(1, 2)),
}


def probe(layers: Mapping[str, Layer], ours: Mapping[str, Step], device: str) -> Losses:
    """The first of `ours` shows the padded shapes."""
    losses: dict[str, list[Cell]] = {name: [] for name in (PADDED, UNPADDED, *ours)}
    dtypes = torch.float16, torch.bfloat16, torch.float32
    for (name, layer), dtype in itertools.product(layers.items(), dtypes):
        torch.manual_seed(0)
        shapes = layer.input, layer.weight, layer.output
        clean = [torch.randn(shape).to(device, dtype) for shape in shapes]
        # nhwc-conv pads no float16 until this probe has shown that to be safe.
        shown = [each.bfloat16() if dtype == torch.float16 else each for each in clean]
        weight = padded_weight(next(iter(ours.values())), layer, shown)
        print(f"{name}, {dtype}: the weight {layer.weight} is padded to {weight}")
        steps: dict[str, Step] = {PADDED: partial(stock_padded, weight), UNPADDED: stock, **ours}
        for setting, tensors, depends in _settings(layer, clean):
            for contender, step in steps.items():
                for result, got, mask in zip(RESULTS, step(layer, *tensors), depends, strict=True):
                    if (got.isfinite() & mask).any():
                        losses[contender].append(Cell(name, *setting, result))
    return losses


def verdict(losses: Losses) -> tuple[bool, str]:
    """Whether nhwc-conv keeps every value, and if not, whose fault that is."""
    ours = {cell for name in losses.keys() - {PADDED, UNPADDED} for cell in losses[name]}
    stocks = [*losses[PADDED], *losses[UNPADDED]]
    if not ours:
        aside = f"Stock loses some: {_conditions(stocks)}." if stocks else "Nor does stock."
        return True, f"nhwc-conv loses no non-finite value. {aside}"

    # Whatever the format of its own tensors, nhwc-conv gives cuDNN channels_last ones.
    shared = [cell for cell in ours if cell._replace(format="channels_last") in stocks]
    own, findings = ours - set(shared), []
    if own:
        findings.append(f"OUR FAULT: stock keeps what nhwc-conv loses at {_conditions([*own])}.")
    if shared:
        needs_padding = not any(cell in losses[UNPADDED] for cell in shared)
        remedy = "Unpadded it keeps them." if needs_padding else "Unpadded it loses some too."
        findings.append(f"STOCK'S FAULT: it also loses them at {_conditions(shared)}. {remedy}")
    return False, " ".join(findings)


def padded_weight(step: Step, layer: Layer, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The shape of the weight that the step hands to ATen."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        step(layer, *tensors)
    first = next(each for each in profile.function_events if each.name == "aten::convolution")
    return tuple(first.input_shapes[1])


def stock(layer: Layer, x: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
    def conv(x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight, None, *layer.geometry)

    return _with_gradients(conv, x, weight, grad)


def stock_padded(
    shape: Sequence[int], layer: Layer, x: Tensor, weight: Tensor, grad: Tensor
) -> Sequence[Tensor]:
    """With zeros after each group's channels, up to a weight of that shape."""
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last

    def resized(tensor: Tensor, channels: int, dim: int = 1, groups: int = layer.groups) -> Tensor:
        grouped = tensor.movedim(dim, -1).unflatten(-1, (groups, -1))
        padded = F.pad(grouped, (0, channels // groups - grouped.shape[-1]))
        return padded.flatten(-2).movedim(-1, dim).clone(memory_format=layout)

    def to_shape(shape: Sequence[int], x: Tensor, weight: Tensor, y: Tensor) -> Sequence[Tensor]:
        weight = resized(resized(weight, shape[1], groups=1), shape[0], dim=0)
        return resized(x, shape[1] * layer.groups), weight, resized(y, shape[0])

    y, grad_x, grad_weight = stock(layer, *to_shape(shape, x, weight, grad))
    grad_x, grad_weight, y = to_shape(layer.weight, grad_x, grad_weight, y)
    return y, grad_x, grad_weight


def through_nhwc_conv() -> dict[str, Step]:
    import nhwc_conv

    def plain(layer: Layer, x: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
        def conv(x: Tensor, weight: Tensor) -> Tensor:
            return nhwc_conv.conv2d(x, weight, None, *layer.geometry, engine="native")

        return _with_gradients(conv, x, weight, grad)

    def fused(layer: Layer, x: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
        bias, scale = (weight.new_full([len(weight)], value) for value in (1.0, 0.5))
        epilogue: Any = {"scale": scale.requires_grad_(), "residual": torch.ones_like(grad)}

        def conv(x: Tensor, weight: Tensor) -> Tensor:
            return nhwc_conv.conv2d(x, weight, bias, *layer.geometry, engine="native", **epilogue)

        return _with_gradients(conv, x, weight, grad, scale)

    def transposed(layer: Layer, x: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
        """It is the input's gradient, and its own gradients are the other two results."""
        stride, padding, dilation, groups = layer.geometry
        axes = zip(layer.input[2:], layer.weight[2:], dilation, strict=True)
        unread = [(n + 2 * padding - (k - 1) * d - 1) % stride for n, k, d in axes]

        def conv(y: Tensor, weight: Tensor) -> Tensor:
            options = stride, padding, unread, groups, dilation
            return nhwc_conv.conv_transpose2d(y, weight, None, *options, engine="native")

        grad_x, y, grad_weight = _with_gradients(conv, grad, weight, x)
        return y, grad_x, grad_weight

    def in_nhwc(step: Step) -> Step:
        def run(layer: Layer, *tensors: Tensor) -> Sequence[Tensor]:
            results = step(layer, *(tensor.movedim(1, 3) for tensor in tensors))
            return [result.movedim(3, 1) for result in results]

        return run

    return {f"nhwc-conv, {step.__name__}": in_nhwc(step) for step in (plain, fused, transposed)}


def _with_gradients(
    conv: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor, *others: Tensor
) -> Sequence[Tensor]:
    """The gradients of `others` are computed and dropped."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = conv(*leaves)
    return y.detach(), *torch.autograd.grad(y, [*leaves, *others], grad)[:2]


def _settings(
    layer: Layer, clean: Sequence[Tensor]
) -> Iterator[tuple[tuple[str, str, bool, str, str], Sequence[Tensor], Sequence[Tensor]]]:
    """Each setting, its operands, and the masks of the results that depend on the planted value."""
    ones = [torch.ones(tensor.shape, dtype=torch.float64) for tensor in clean]
    dtype = str(clean[0].dtype).removeprefix("torch.")
    for index, operand in enumerate(OPERANDS):
        size = clean[index][0].numel()
        spots = [size - 1, *torch.randint(size, (2,)).tolist()]
        marked = _planted(ones, index, spots, 2)
        pairs = zip(stock(layer, *ones), stock(layer, *marked), strict=True)
        depends = [(before != after).to(clean[0].device) for before, after in pairs]
        for value, deterministic, format in itertools.product(
            (math.inf, math.nan), (True, False), FORMATS
        ):
            torch.use_deterministic_algorithms(deterministic, warn_only=True)
            planted = _planted(clean, index, spots, value)
            tensors = [tensor.clone(memory_format=FORMATS[format]) for tensor in planted]
            yield (str(value), dtype, deterministic, format, operand), tensors, depends


def _planted(tensors: Sequence[Tensor], index: int, spots: list[int], value: float) -> list[Tensor]:
    planted = [tensor.clone() for tensor in tensors]
    planted[index].view(-1)[spots] = value
    return planted


def _conditions(cells: Sequence[Cell]) -> str:
    """The values that each field takes among these."""
    values = [sorted(set(map(str, column))) for column in zip(*cells, strict=True)]
    pairs = zip(Cell._fields, values, strict=True)
    return ", ".join(f"{field} {'/'.join(each)}" for field, each in pairs)


def main() -> int:
    device, path = sys.argv[1:]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.
    losses = probe(LAYERS, through_nhwc_conv(), device)
    for contender, cells in losses.items():
        print(f"{contender} loses {len(cells)}" + (f": {_conditions(cells)}" if cells else ""))
    is_kept, text = verdict(losses)
    lost = {name: [cell._asdict() for cell in cells] for name, cells in losses.items()}
    Path(path).write_text(json.dumps({"verdict": text, "lost": lost}, indent=1) + "\n")
    print(text)
    return 0 if is_kept else 1


if __name__ == "__main__":
    sys.exit(main())

"""Compositing colours along dense and ragged rays. The colours and the opacity get gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import peers
import torch
import torch.nn.functional as F
from harness import Case, Group
from torch import Tensor

import prodgrad

Render = Callable[..., Sequence[Tensor]]
"""(values, alphas) or (values, densities, deltas): the colours and the opacity."""

WEIGHTS: dict[bool, dict[str, Callable[..., Tensor]]] = {
    False: {"nerfacc": peers.weights_by_cumprod, "logarithms": peers.weights_by_logarithms},
    True: {"nerfacc": peers.weights_by_cumsum, "cumprod": peers.weights_through_alphas},
}
"""Without densities, and with them."""


def case(
    name: str,
    shape: tuple[int, ...],
    has_densities: bool,
    offsets: Tensor | None,
    stock: Mapping[str, Render],
) -> Case:
    function: Render = prodgrad.composite_densities if has_densities else prodgrad.composite
    on = (lambda _: None) if offsets is None else peers.on_any_device(offsets)

    def pixels(render: Render, *tensors: Tensor) -> Tensor:
        colours, opacity, *_ = render(*tensors)
        return torch.cat([colours, opacity[..., None]], -1)

    return Case(
        name=f"{function.__name__} {name}",
        shapes=[(*shape, 3), shape] + [shape] * has_densities,
        ours=partial(pixels, lambda *tensors: function(*tensors, on(tensors[0].device))),
        peers={name: partial(pixels, render) for name, render in stock.items()},
        flops=25 * math.prod(shape),
        backward_reads_inputs=True,
        frozen=[2],
        draw=torch.rand,
        # About a fiftieth of the light passes through 192 samples.
        draws={1: lambda shape: (0.08 if has_densities else 0.04) * torch.rand(shape)},
        tolerance=64,
    )


def dense_case(rays: int, samples: int, has_densities: bool) -> Case:
    def render(weigh: Callable[..., Tensor], accumulate: Render) -> Render:
        return lambda values, *rest: accumulate(weigh(*rest), values)

    stock = {}
    for name, weigh in WEIGHTS[has_densities].items():
        stock[name] = render(weigh, peers.accumulate_by_sum)
        stock[f"{name} and matmul"] = render(weigh, peers.accumulate_by_matmul)
    return case(f"({rays}, {samples}, 3)", (rays, samples), has_densities, None, stock)


def ragged_case(rays: int, longest: int, has_densities: bool) -> Case:
    lengths = torch.randint(1, longest + 1, (rays,), generator=torch.Generator().manual_seed(0))
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    padded, weigh = peers.Padded(offsets), WEIGHTS[has_densities]["nerfacc"]
    ray_of_each = torch.repeat_interleave(lengths)
    ray_on, start_on = map(peers.on_any_device, (ray_of_each, offsets[ray_of_each]))

    def scatter(weights: Tensor, values: Tensor) -> Sequence[Tensor]:
        ray = ray_on(values.device)
        colours = values.new_zeros(rays, 3).index_add(0, ray, weights[:, None] * values)
        return colours, weights.new_zeros(rays).index_add(0, ray, weights)

    def all_padded(values: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        weights = weigh(*[padded.pad(each, 0) for each in rest])
        return peers.accumulate_by_sum(weights, padded.pad(values, 0))

    def weights_padded(values: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        return scatter(padded.unpad(weigh(*[padded.pad(each, 0) for each in rest])), values)

    def one_cumsum(values: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        """Over all the rays at once, whose differences cancel too much for float32."""
        logs = -rest[0] * rest[1] if has_densities else torch.log1p(-rest[0])
        alphas = -logs.expm1() if has_densities else rest[0]
        sums = F.pad(logs[:-1], (1, 0)).cumsum(0, dtype=torch.float64)
        own = sums - sums.index_select(0, start_on(sums.device))
        return scatter(alphas * own.to(alphas.dtype).exp(), values)

    stock = {"padded": all_padded, "index_add": weights_padded, "one cumsum": one_cumsum}
    name = f"{rays} rays of 1 to {longest} samples"
    return case(name, (len(ray_of_each),), has_densities, offsets, stock)


GROUPS = [
    Group(
        "compositing",
        [kind(4096, 192, each) for kind in (dense_case, ragged_case) for each in (False, True)],
        target=4,
    )
]

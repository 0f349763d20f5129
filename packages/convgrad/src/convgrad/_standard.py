"""The drop-ins as calls of their namesakes, for tools that know only torch's functions.

These are the calls that torch's layers make, so a tool sees what it would in a stock model. Any
tensor may be an fx Proxy. `torch.nn.functional` is avoided, since a drop-in may be patched into it.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradops_utils._torch_internals.tracers import is_jit_tracing, untraced
from gradops_utils.conv.aten import CONVOLUTIONS, TRANSPOSED
from gradops_utils.conv.geometry import Geometry, Ints, Shape, Sides, make_geometry, per_axis
from gradops_utils.conv.padding import pad_by_index

from ._plan import Steps


def conv(dims: int, input: Tensor, weight: Tensor, bias: Tensor | None, steps: Steps) -> Tensor:
    stride, padding, dilation, groups, mode = steps
    if mode != "zeros" or isinstance(padding, Sides):
        input, padding = _pad(input, _geometry(dims, weight, steps)), (0,) * dims
    return CONVOLUTIONS[dims - 1](input, weight, bias, stride, padding, dilation, groups)


def conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: Steps,
    output_padding: Ints,
) -> Tensor:
    stride, padding, dilation, groups, _ = steps
    options: Any = stride, padding, output_padding, groups, dilation
    return TRANSPOSED[dims - 1](input, weight, bias, *options)


def _pad(input: Tensor, geometry: Geometry) -> Tensor:
    pads, mode = geometry.pads(), geometry.padding_mode
    if mode == "circular" and isinstance(input, Tensor):
        size = known_shape(input)[-len(pads) :]
        if any(max(pair) > n for pair, n in zip(pads, size, strict=True)):  # Torch wraps only once.
            is_batched = input.dim() == len(pads) + 2
            return pad_by_index(input, geometry) if is_batched else _pad(input[None], geometry)[0]
    flat = [n for pair in reversed(pads) for n in pair]
    return F.pad(input, flat, mode="constant" if mode == "zeros" else mode)


def known_shape(tensor: Tensor) -> Shape:
    """The shape as numbers, which a branch may test, even under `torch.jit.trace`."""
    if not is_jit_tracing():
        return tensor.shape
    with untraced():
        return tensor.shape


def _geometry(dims: int, weight: Tensor, steps: Steps) -> Geometry:
    if isinstance(weight, Tensor):
        return make_geometry(known_shape(weight), *steps)
    # A Proxy's kernel has no size yet, so "same" padding is worked out in the graph.
    geometry = make_geometry((1,) * (dims + 2), *steps)
    if steps[1] != "same":
        return geometry
    dilation = per_axis(steps[2], "dilation", dims, 1)
    totals = [(weight.shape[2 + dim] - 1) * dilation[dim] for dim in range(dims)]
    return geometry._replace(padding=[n // 2 for n in totals] + [n - n // 2 for n in totals])

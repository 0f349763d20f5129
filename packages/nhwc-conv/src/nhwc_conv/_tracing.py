"""The functions in torch's own ops, for fx, jit.trace, ONNX and tensor subclasses.

Nothing here branches on a size, which such a tool may have made symbolic.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import tracers
from gradops_utils.conv.geometry import Geometry

from ._shapes import as_nhwc, for_torch

ON_TORCH = Plan()
"""What a planner returns for a call that must come here."""


def needs_torchs_ops(*tensors: object) -> bool:
    return (
        tracers.has_stand_in(tensors) or tracers.is_jit_tracing() or tracers.is_exporting_to_onnx()
    )


def conv2d(tensors: Tensors, steps: Sequence[Any], activation: str | None) -> Tensor:
    x, weight, bias, scale, residual = tensors
    own = bias.to(x.dtype) if bias is not None and scale is None else None
    y = sums = as_nhwc(F.conv2d(*for_torch(x, weight), own, *steps))
    if scale is not None:
        y = y * scale if bias is None else y * scale + bias
    y = y if residual is None else y + residual
    return (y.relu() if activation else y).to(sums.dtype).contiguous()


def conv_transpose2d(x: Tensor, weight: Tensor, bias: Tensor | None, *steps: Any) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    return as_nhwc(F.conv_transpose2d(*for_torch(x, weight), bias, *steps)).contiguous()


def pad(input: Tensor, geometry: Geometry) -> Tensor:
    return F.pad(
        input, [n for pair in reversed(geometry.pads()) for n in pair], geometry.padding_mode
    )

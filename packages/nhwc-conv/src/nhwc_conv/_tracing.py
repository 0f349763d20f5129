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

from ._activations import Epilogue, activate
from ._shapes import as_nchw, as_nhwc, for_torch

ON_TORCH = Plan()
"""What a planner returns for a call that must come here."""


def needs_torchs_ops(*tensors: object) -> bool:
    return (
        tracers.has_stand_in(tensors) or tracers.is_jit_tracing() or tracers.is_exporting_to_onnx()
    )


def conv2d(tensors: Tensors, steps: Sequence[Any], epilogue: Epilogue) -> Tensor:
    x, weight, bias, scale, residual = tensors
    own = bias.to(x.dtype) if bias is not None and scale is None else None
    y = sums = as_nhwc(F.conv2d(*for_torch(x, weight), own, *steps))
    if scale is not None:
        y = y * scale if bias is None else y * scale + bias
    return _finished(y, residual, epilogue).to(sums.dtype)


def conv_transpose2d(x: Tensor, weight: Tensor, bias: Tensor | None, *steps: Any) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    return as_nhwc(F.conv_transpose2d(*for_torch(x, weight), bias, *steps)).contiguous()


def batch_norm(
    tensors: Tensors, training: bool, momentum: Any, eps: float, epilogue: Epilogue
) -> Tensor:
    x, weight, bias, residual, mean, variance = tensors
    y = F.batch_norm(as_nchw(x).contiguous(), mean, variance, weight, bias, training, momentum, eps)
    return _finished(as_nhwc(y), residual, epilogue).to(x.dtype)


def group_norm(tensors: Tensors, groups: int, eps: float, epilogue: Epilogue) -> Tensor:
    x, weight, bias, residual, *_ = tensors
    y = F.group_norm(as_nchw(x).contiguous(), groups, weight, bias, eps)
    return _finished(as_nhwc(y), residual, epilogue).to(x.dtype)


def _finished(y: Tensor, residual: Tensor | None, epilogue: Epilogue) -> Tensor:
    return activate(y if residual is None else y + residual, *epilogue).contiguous()


def pad(input: Tensor, geometry: Geometry) -> Tensor:
    return F.pad(
        input, [n for pair in reversed(geometry.pads()) for n in pair], geometry.padding_mode
    )

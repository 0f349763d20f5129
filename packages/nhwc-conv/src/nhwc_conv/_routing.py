"""Which engine runs a layer. On the CPU these lines are measured; on CUDA they are reasoned."""

import math
from typing import Any

import torch

from gradops_utils._torch_internals import onednn_takes_bfloat16
from gradops_utils.arguments import cudnn_allows_tf32
from gradops_utils.conv.engines import check_engine
from gradops_utils.conv.onednn import upsets_onednn

from . import _native
from ._layer import Layer
from ._staged import TORCH


def choose(
    engine: str,
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    backend: str | None,
    has_onednn: bool,
) -> Any:
    """`_native` or a `Staged`, which have the same functions. `backend` serves the device."""
    check_engine(engine, device)
    if engine == "torch" or (engine == "auto" and backend is None):
        return TORCH
    if backend == "cuda" or (engine == "auto" and has_onednn and _suits_onednn(layer, dtype)):
        return _native.STAGED
    return _native


def _suits_onednn(layer: Layer, dtype: torch.dtype) -> bool:
    # In bfloat16 it multiplies twice as fast, which tells unless memory or its set-up is the limit.
    if dtype != torch.bfloat16 or not onednn_takes_bfloat16():
        return False
    outputs, height, width, inputs = layer.weight
    if upsets_onednn(layer.x[1:3], (height, width), layer.geometry):
        return False
    few = 16 if height * width == 1 else 8
    is_large = math.prod(layer.y) * height * width * inputs > 2**23
    return is_large and min(inputs, outputs // layer.geometry.groups) > few


def tensor_core_multiple(layer: Layer, dtype: torch.dtype) -> int:
    """What cuDNN's tensor-core kernels need a group's channels to be a multiple of."""
    # It has other kernels for depthwise layers, whose work padding would multiply by 64.
    if layer.geometry.groups > 1 and layer.weight[3] == 1:
        return 1
    if dtype.itemsize == 2:
        return 8
    return 4 if dtype == torch.float32 and cudnn_allows_tf32("conv") else 1

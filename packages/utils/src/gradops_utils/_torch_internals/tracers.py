"""Tells when a tool is looking at a model's ops, and knows only torch's own."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from . import constant_under_dynamo

_PLAIN = Tensor, nn.Parameter, FakeTensor, FunctionalTensor


@constant_under_dynamo  # Torch 2.10's Dynamo would take any compilation for an export.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and torch._C._is_tracing()


@constant_under_dynamo
def is_exporting_to_onnx() -> bool:
    # `torch.onnx` is slow to import, so it is asked last.
    return (torch._C._is_tracing() or is_exporting()) and torch.onnx.is_in_onnx_export()


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, other than that of a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def has_stand_in(tensors: Sequence[object]) -> bool:
    """Whether any is an fx Proxy, or a subclass such as DTensor, which has rules for each op."""
    return any(
        isinstance(each, (Tensor, fx.Proxy)) and type(each) not in _PLAIN for each in tensors
    )

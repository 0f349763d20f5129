"""Tells what could override a torch function, and gets beneath it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tracers import has_function_mode


def has_override(input: object) -> bool:
    """`has_torch_function`, without the modes. Dynamo's own ignores that it may be switched off."""
    none = torch._C._disabled_torch_function_impl
    if type(input) is Tensor or getattr(type(input), "__torch_function__", none) is none:
        return False
    return torch._C._is_torch_function_enabled()


def has_mode() -> bool:
    """Whether a TorchFunctionMode would see the next call."""
    # Torch 2.10's Dynamo cannot ask whether modes are switched off.
    is_on = torch.compiler.is_dynamo_compiling() or torch._C._is_torch_function_mode_enabled()
    return is_on and has_function_mode()


def beneath_the_modes(mode: TorchFunctionMode, call: Callable[[], Tensor]) -> Tensor:
    """Makes the call with `mode` at the bottom of the stack, to see what the others pass on."""
    stack: Any = torch.overrides
    others = stack._get_current_function_mode_stack()
    for _ in others:
        stack._pop_mode()
    for each in mode, *others:
        stack._push_mode(each)
    try:
        return call()
    finally:
        for _ in mode, *others:
            stack._pop_mode()
        for each in others:
            stack._push_mode(each)

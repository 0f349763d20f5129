"""Shows `prod` and `cumprod` to TorchFunctionModes and subclasses as torch's own functions.

Those may rewrite the call. One that they only pass on must stay exact, so a mode beneath them all
catches it before it reaches torch's kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradops_utils._torch_internals.tracers import has_function_mode


def may_override(name: str, input: Any, options: Sequence[Any]) -> bool:
    """Whether torch has this call of the planner `name`, and something could override it."""
    if name == "total":
        dim, keepdim = options[:2]
        is_torchs = keepdim is False if dim is None else not isinstance(dim, (tuple, list))
    else:
        is_torchs = name == "cumulative" and options[1] is False and options[2] is False
    return is_torchs and (_has_override(input) or _has_mode())


def run(function: Callable[..., Tensor], input: Tensor, *, dim: Any, **options: Any) -> Tensor:
    torchs = getattr(torch, function.__name__)
    args = (input,) if dim is None else (input, dim)
    given = {name: v for name, v in options.items() if v is not None and v is not False}
    return _beneath_the_modes(_Exact(torchs, function), lambda: torchs(*args, **given))


class _Exact(TorchFunctionMode):
    """Runs our function in place of torch's."""

    def __init__(self, torchs: Callable[..., Tensor], ours: Callable[..., Tensor]) -> None:
        super().__init__()
        self.torchs, self.ours = torchs, ours

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self.torchs:
            return func(*args, **kwargs)
        input = args[0] if args else kwargs.get("input")
        if _has_override(input):
            # Torch would call the subclass with this mode off, and so miss what it passes on.
            with self:
                return input.__torch_function__(func, (type(input),), args, kwargs)
        is_nested = isinstance(input, Tensor) and input.is_nested
        return (func if is_nested else self.ours)(*args, **kwargs)


def _has_override(input: object) -> bool:
    """`has_torch_function`, without the modes. Dynamo's own ignores that it may be switched off."""
    none = torch._C._disabled_torch_function_impl
    if type(input) is Tensor or getattr(type(input), "__torch_function__", none) is none:
        return False
    return torch._C._is_torch_function_enabled()


def _has_mode() -> bool:
    # Torch 2.10's Dynamo cannot ask whether modes are switched off.
    is_on = torch.compiler.is_dynamo_compiling() or torch._C._is_torch_function_mode_enabled()
    return is_on and has_function_mode()


def _beneath_the_modes(mode: TorchFunctionMode, call: Callable[[], Tensor]) -> Tensor:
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

"""Shows `prod` and `cumprod` to TorchFunctionModes and subclasses as torch's own functions.

Those may rewrite the call. One that they only pass on must stay exact, so a mode beneath them all
catches it before it reaches torch's kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradops_utils._torch_internals.function_modes import beneath_the_modes, has_mode, has_override


def may_override(name: str, input: Any, options: Sequence[Any]) -> bool:
    """Whether torch has this call of the planner `name`, and something could override it."""
    if name == "total":
        dim, keepdim = options[:2]
        is_torchs = keepdim is False if dim is None else not isinstance(dim, (tuple, list))
    else:
        is_torchs = name == "cumulative" and options[1] is False and options[2] is False
    return is_torchs and (has_override(input) or has_mode())


def run(function: Callable[..., Tensor], input: Tensor, *, dim: Any, **options: Any) -> Tensor:
    torchs = getattr(torch, function.__name__)
    args = (input,) if dim is None else (input, dim)
    given = {name: v for name, v in options.items() if v is not None and v is not False}
    return beneath_the_modes(_Exact(torchs, function), lambda: torchs(*args, **given))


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
        if has_override(input):
            # Torch would call the subclass with this mode off, and so miss what it passes on.
            with self:
                return input.__torch_function__(func, (type(input),), args, kwargs)
        is_nested = isinstance(input, Tensor) and input.is_nested
        return (func if is_nested else self.ours)(*args, **kwargs)

"""Torch's other ways to call `prod` and `cumprod`: `out=`, NumPy's keywords and Python's types."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals import is_plain_eager
from gradops_utils.arguments import check_dense, check_same_device
from gradops_utils.errors import as_torchs

REQUIRED: Any = None
"""The default of a required argument that may come under another name."""

_ALIASES = {"x": "input", "a": "input", "x1": "input", "axis": "dim", "keepdims": "keepdim"}
_PYTHON_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}


class LayoutError(TypeError, NotImplementedError):
    """Torch raises the latter for a sparse or nested input."""


def check_input(input: Tensor) -> None:
    try:
        check_dense(input, "input")
    except TypeError as error:
        raise (LayoutError(*error.args) if isinstance(input, Tensor) else error) from None


def as_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    raise TypeError(f"dtype must be a torch.dtype, but is {dtype!r}")


def as_constant(option: Any) -> Any:
    """The option as a tracer can record it, without NumPy's integers or Python's types."""
    if isinstance(option, (tuple, list)):
        return [as_constant(each) for each in option]
    if isinstance(option, type):
        return as_dtype(option)
    return int(option) if isinstance(option, Integral) and not isinstance(option, bool) else option


def with_aliases(
    function: Callable[..., Tensor], aliases: dict[str, Any], **arguments: Any
) -> Tensor:
    """Calls `function` with each of NumPy's keywords under torch's name for it."""
    for alias, value in aliases.items():
        name = _ALIASES.get(alias)
        if name not in arguments:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {alias!r}")
        if arguments[name] is not None and arguments[name] is not False:
            raise TypeError(f"{function.__name__}() got both {name!r} and its alias {alias!r}")
        arguments[name] = value
    return function(**arguments)


def into(
    function: Callable[..., Tensor], input: Tensor, *, out: Tensor, dtype: Any, **options: Any
) -> Tensor:
    """Writes the function's result to `out`, whose dtype the input is first cast to."""
    try:
        _check_out(input, out, as_dtype(dtype))
    except (TypeError, ValueError) as error:
        raise as_torchs(error) from None
    result = function(input, dtype=out.dtype, **options)
    if out.shape != result.shape:
        if out.numel() > 0:
            warnings.warn(
                f"An output with one or more elements was resized: out has shape "
                f"{tuple(out.shape)}, but the result has shape {tuple(result.shape)}. "
                "To reuse a tensor, first empty it with resize_(0).",
                stacklevel=3,
            )
        out.resize_(result.shape)
    if function.__name__ == "cumprod" and _share_storage(input, out):
        out.copy_(input)  # This refuses the partial overlaps that torch.cumprod refuses.
    return out.copy_(result)


def _check_out(input: Tensor, out: Tensor, dtype: torch.dtype | None) -> None:
    check_input(input)
    check_dense(out, "out")
    check_same_device(out, "out", input, "input")
    if dtype not in (None, out.dtype):
        raise TypeError(f"out must be {dtype} like dtype, but is {out.dtype}")
    if torch.is_grad_enabled() and (input.requires_grad or out.requires_grad):
        raise RuntimeError(
            "functions with out=... arguments don't support automatic differentiation, "
            f"but {'input' if input.requires_grad else 'out'} requires grad"
        )


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return is_plain_eager((first, second)) and first.untyped_storage() is second.untyped_storage()

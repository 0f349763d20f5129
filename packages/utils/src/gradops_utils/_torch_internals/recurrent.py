"""What it takes for an instance of torch's recurrent layers to run on other kernels."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .imports import after_import

Tensors = Sequence[Tensor]

# Builtins, which cost a warm call no Python frame.
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._len_torch_function_stack
is_tracing = torch._C._is_tracing

PATCHED_OPS: dict[str, object] = vars(torch._VF)
"""Torch's layers call their ops through `_VF`, which holds one only if it has been patched."""


def has_users_function_mode(ours: type) -> bool:
    """Whether a TorchFunctionMode is active, other than `ours` and those of torch's own tools."""
    for mode in torch.overrides._get_current_function_mode_stack():
        if type(mode) is not ours and not type(mode).__module__.startswith("torch."):
            return True
    return False


def is_counting_flops() -> bool:
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def scan(step: Callable[..., Any], state: Tensors, sequences: Tensors, constants: Tensors) -> Any:
    """A loop that stays one node of a graph. `step` gets all three's items, flat."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, list(state), list(sequences), tuple(constants))


def let_dynamo_trace(is_ours: Callable[[nn.Module], bool]) -> None:
    """Has Dynamo accept these recurrent layers, without importing it.

    It refuses every instance of torch's unless `allow_rnn` is set, and setting that for good would
    break the compilation of stock ones.
    """

    def patch(builder: Any) -> None:
        stock = builder.VariableBuilder.wrap_module

        @wraps(stock)
        def wrap_module(self: object, value: nn.Module) -> object:
            if not is_ours(value):
                return stock(self, value)
            with builder.config.patch(allow_rnn=True):
                return stock(self, value)

        builder.VariableBuilder.wrap_module = wrap_module

    after_import("torch._dynamo.variables.builder", patch)

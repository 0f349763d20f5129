"""What it takes for an instance of torch's recurrent layers to run on other kernels."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

Tensors = Sequence[Tensor]

# Builtins, which cost a warm call no Python frame.
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._len_torch_function_stack
is_tracing = torch._C._is_tracing

PATCHED_OPS: dict[str, object] = vars(torch._VF)
"""Torch's layers call their ops through `_VF`, which holds one only if it has been patched."""

_BUILDER = "torch._dynamo.variables.builder"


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
        _share_graphs(sys.modules[f"{builder.__package__}.nn_module"], is_ours)

    if _BUILDER in sys.modules:
        patch(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, patch))


def _share_graphs(modules: Any, is_ours: Callable[[nn.Module], bool]) -> None:
    """Before torch 2.14, a partial as `forward` is guarded by identity, so each layer recompiles.

    Its type is enough, since tracing the call guards on the function and the module that it binds.
    """
    stock = modules.guard_to_detect_forward_monkeypatching

    def guard(source: object, module: nn.Module) -> None:
        if source and is_ours(module) and isinstance(vars(module).get("forward"), partial):
            forward = modules.AttrSource(source, "forward")
            modules.install_guard(forward.make_guard(modules.GuardBuilder.TYPE_MATCH))
        else:
            stock(source, module)

    if not hasattr(modules, "guard_to_detect_forward_partial_monkeypatching"):
        modules.guard_to_detect_forward_monkeypatching = guard


class _AfterImport:
    """A finder that calls `then` with one module, as soon as that has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A zip file's loader serves other modules too.
                self._then(module)

        spec.loader.exec_module = exec_module
        return spec

"""torch.fx tracing that refuses a `forward` where a graph would silently do something else."""

import inspect
import operator
import random
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from .classes import stock_class

_ROOT = "root."
IN_PLACE = "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"


class Untraceable(Exception):
    """Its message is the reason."""


@dataclass
class Trace:
    """The graph takes a tuple of the required arguments. Optional ones have their defaults."""

    graph: fx.Graph
    arguments: int
    inlined: set[str]
    transparent: set[str]
    """The inlined modules that did nothing, like `nn.Identity`."""

    def callers(self, node: fx.Node) -> tuple[str, ...]:
        """The inlined modules that were running, from the outermost."""
        return node.meta["callers"]


def trace(module: nn.Module, inline: Container[str], training: bool) -> Trace:
    """Only the submodules whose paths are in `inline` are traced into."""
    with torch.enable_grad():
        traced = _trace_once(module, inline, training)
    with torch.no_grad():
        if str(_trace_once(module, inline, training).graph) != str(traced.graph):
            raise Untraceable("its forward depends on whether gradients are enabled, or varies")
    return traced


def _trace_once(module: nn.Module, inline: Container[str], training: bool) -> Trace:
    # Tracing runs the forward pass, so it gets a copy to spoil.
    host = _Host(_disposable_copy(module, training), _count_arguments(module))
    tracer, before = _Tracer(inline), _python_state(host)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("it uses checkpointing"):
            graph = tracer.trace(host)
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    after = _python_state(host)
    if len(after) != len(before) or any(map(_differs, before, after)):
        raise Untraceable(
            "its forward changes Python state, draws random numbers or makes a constant"
        )
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = node.target.removeprefix(_ROOT)
    return Trace(graph, host.arguments, tracer.inlined, tracer.transparent)


class _Host(nn.Module):
    def __init__(self, root: nn.Module, arguments: int) -> None:
        super().__init__()
        self.root, self.arguments = root, arguments

    def forward(self, args: Any) -> Any:
        return self.root.forward(*[args[k] for k in range(self.arguments)])


class _Proxy(fx.Proxy):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, and would take a branch that no tensor does."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("abc", "typing") or frame.f_code is _IS_TENSOR:
            frame = frame.f_back
        is_ours = frame.f_globals.get("__name__", "").split(".")[0] in ("torch", "dataclasses")
        if not is_ours and {"isinstance", "is_tensor"} & set(frame.f_code.co_names):
            raise Untraceable("its forward tests the type of a value")
        return _Proxy


_IS_TENSOR = torch.is_tensor.__code__


def _record(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


# fx would record `a += b` as `a + b`, which aliases of `a` do not see.
for _name in IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _record(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, inline: Container[str]) -> None:
        super().__init__()
        self._inline, self._modes = inline, _modes()
        self._callers: list[str] = []
        self.inlined: set[str] = set()
        self.transparent: set[str] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name.removeprefix(_ROOT) not in self._inline

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m).removeprefix(_ROOT)
        if path not in self._inline:
            return super().call_module(m, forward, args, kwargs)
        nodes = len(self.graph.nodes)
        self._callers.append(path)
        result = super().call_module(m, forward, args, kwargs)
        self.inlined.add(self._callers.pop())
        if len(self.graph.nodes) == nodes:
            self.transparent.add(path)
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self._modes:
            raise Untraceable("its forward switches gradients or autocast")
        node = super().create_node(*args, **kwargs)
        node.meta["callers"] = tuple(self._callers)
        return node


def _modes() -> tuple[Any, ...]:
    # Entering autocast shows in its depth, even if that turns off what was off.
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), depth


def _count_arguments(module: nn.Module) -> int:
    _, *parameters = inspect.signature(stock_class(module).forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required):
        raise Untraceable("its forward takes *args or required keywords")
    return len(required)


def _disposable_copy(module: nn.Module, training: bool) -> nn.Module:
    copy = object.__new__(stock_class(module))
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if isinstance(value, (list, dict, set)) else value
    vars(copy)["training"] = training
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else _disposable_copy(child, training)
    return copy


def _python_state(host: nn.Module) -> list[Any]:
    numpy = sys.modules.get("numpy")
    generators = random.getstate(), bytes(torch.get_rng_state().tolist())
    state: list[Any] = [repr(generators), repr(numpy and numpy.random.get_state()[1:3])]
    for module in host.modules():
        for value in vars(module).values():
            if isinstance(value, dict):
                state.extend(value.values())
            else:
                state.extend(value if isinstance(value, (list, set)) else [value])
    return state


def _differs(before: Any, after: Any) -> bool:
    return before is not after and not (type(before) is type(after) is str and before == after)

"""torch.fx tracing that refuses a `forward` where a graph would silently do something else."""

import inspect
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from .audit import Audit, Untraceable
from .classes import is_compiled, stock_class
from .conditions import Conditions
from .members import gives_tensor
from .stand_ins import Copies, Proxy

_ROOT = "root."


@dataclass
class Trace:
    """The graph takes a tuple of the required arguments. Optional ones have their defaults."""

    graph: fx.Graph
    conditions: Conditions
    transparent: set[str]
    """The inlined modules that did nothing, like `nn.Identity`."""

    def callers(self, node: fx.Node) -> tuple[str, ...]:
        """The inlined modules that were running, from the outermost."""
        return node.meta["callers"]


def trace(module: nn.Module, inline: Container[str], training: bool) -> Trace:
    """Only the submodules whose paths are in `inline` are traced into."""
    if is_compiled(module):
        raise Untraceable("it was made by TorchScript or torch.fx")
    if "forward" in vars(module):
        raise Untraceable("its forward is set on the instance")
    conditions = Conditions(_count_arguments(module))
    audit = Audit(conditions)
    copies, tracer = Copies(module, training, audit, conditions), _Tracer(inline, audit)
    try:
        graph = tracer.trace(_Host(copies.root, conditions.arguments, audit))
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    copies.check_unchanged()

    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = node.target.removeprefix(_ROOT)
        if node.op == "call_module" and audit.tests_results:
            callee = module.get_submodule(node.target)
            if not gives_tensor(callee):
                raise Untraceable(f"its forward tests for None, which {node.target} may return")
            conditions.forbid_hooks(node.target, callee)
    conditions.watch("", module)
    for path in tracer.inlined:
        conditions.forbid_hooks(path, module.get_submodule(path))
    return Trace(graph, conditions, tracer.transparent)


class _Host(nn.Module):
    def __init__(self, root: nn.Module, arguments: int, audit: Audit) -> None:
        super().__init__()
        self.root, self.arguments, self.audit = root, arguments, audit

    def forward(self, args: Any) -> Any:
        with self.audit.running():
            return _run_root(self.root, [args[k] for k in range(self.arguments)])


def _run_root(root: nn.Module, args: list[Any]) -> Any:
    """The audit begins with what this calls."""
    return root.forward(*args)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, inline: Container[str], audit: Audit) -> None:
        super().__init__()
        self._inline, self.audit = inline, audit
        self._callers: list[str] = []
        self.inlined: set[str] = set()
        self.transparent: set[str] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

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

    def create_arg(self, a: Any) -> Any:
        if issubclass(type(a), Tensor):
            raise Untraceable("its forward uses a tensor that is no argument, parameter or buffer")
        if type(a) is OrderedDict:  # fx would make it a dict.
            return self.create_node("call_function", OrderedDict, (self.create_arg(dict(a)),), {})
        return super().create_arg(a)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["callers"] = tuple(self._callers)
        return node


def _count_arguments(module: nn.Module) -> int:
    _, *parameters = inspect.signature(stock_class(module).forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required):
        raise Untraceable("its forward takes *args or required keywords")
    return len(required)

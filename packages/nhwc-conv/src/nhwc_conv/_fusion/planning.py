"""Decides which modules of a model get a new `forward`: the innermost that holds each chain."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from gradops_utils._torch_internals import has_hooks

from .chains import Chain, find_chains, is_opaque
from .classes import stock_class
from .fused import Recipe
from .members import follows_mode, is_known, why_not_conv
from .report import FusionReport
from .tracing import Trace, Untraceable, trace

_MODES = False, True
_READ_STRIDES = "view", "view_as", "as_strided", "stride", "is_contiguous", "view_as_complex"
NOTHING_TO_FUSE = "no frozen norm, add or ReLU follows it alone, in code that could be traced"


class Plan:
    def __init__(self, model: nn.Module, engine: str) -> None:
        self.report = FusionReport()
        self.recipes: dict[nn.Module, Recipe] = {}
        self.norms_to_pin: set[nn.Module] = set()
        self._engine = engine
        self._names = {module: name for name, module in model.named_modules()}
        self._traceable: set[nn.Module] = set()
        self._chains: dict[nn.Module, Chain] = {}

        for module in dict.fromkeys(_inner_first(model)):
            self._visit(module)
        for conv in (module for module in self._names if isinstance(module, nn.Conv2d)):
            self._describe(conv)
        if self.recipes and self.report.needs_channels_last is None:
            self.recipes.setdefault(model, Recipe(engine)).converts_layout = True

    def _visit(self, module: nn.Module) -> None:
        if type(module) is nn.Identity:
            self._traceable.add(module)
        if is_known(module) or stock_class(module).forward is nn.Module.forward:
            return
        has_convs = any(isinstance(m, nn.Conv2d) and m is not module for m in module.modules())
        if has_hooks(module) and self._names[module]:
            self._note_layout(module, "has hooks")
        try:
            if "forward" in vars(module):
                raise Untraceable("its forward is set on the instance")
            for training in _MODES:
                self._survey(module, trace(module, (), training))
            inline = {mode: self._choose_inline(module, mode) for mode in _MODES if has_convs}
        except Untraceable as error:
            self._note_layout(module, "could not be traced")
            if has_convs:
                self.report.untraced[self._names[module]] = str(error)
            return
        # Convolutions and norms stay calls, so that the report can speak of them.
        if not isinstance(module, nn.Conv2d) and not hasattr(module, "running_var"):
            self._traceable.add(module)
        if chosen := {mode: paths for mode, paths in inline.items() if paths is not None}:
            self.recipes[module] = Recipe(self._engine, chosen)

    def _survey(self, module: nn.Module, traced: Trace) -> None:
        for node in traced.graph.nodes:
            name = getattr(node.target, "__name__", node.target)
            if is_opaque(node, None) or (node.op.startswith("call_") and name in _READ_STRIDES):
                self._note_layout(module, f"calls {name}")

    def _note_layout(self, module: nn.Module, reason: str) -> None:
        name = self._names[module] or "the model"
        self.report.needs_channels_last = self.report.needs_channels_last or f"{name} {reason}"

    def _choose_inline(self, module: nn.Module, training: bool) -> set[str] | None:
        """The submodules that chains run into or out of. None if no chain is this module's own."""
        inner = module.named_modules(remove_duplicate=False)
        everything = {path for path, m in inner if m in self._traceable and not has_hooks(m)}
        traced = trace(module, everything, training)
        inline: set[str] | None = None
        for chain in find_chains(traced.graph, module, may_pin=True):
            self._chains[_module_of(chain.conv, module)] = chain
            outermost = {traced.callers(node)[:1] for node in chain.nodes()}
            if len(chain.nodes()) == 1 or (len(outermost) == 1 and outermost != {()}):
                continue
            inline = set(inline or traced.transparent)
            inline.update(*map(traced.callers, chain.nodes() + chain.overtaken()))
            if chain.norm is not None and follows_mode(norm := _module_of(chain.norm, module)):
                self.norms_to_pin.add(norm)
        return inline

    def _describe(self, conv: nn.Conv2d) -> None:
        name, chain = self._names[conv], self._chains.get(conv)
        if chain is not None and len(chain.nodes()) > 1:
            steps = [step for step in ("conv", "norm", "add", "relu") if getattr(chain, step)]
            self.report.fused[name] = " -> ".join(steps)
        obstacle = why_not_conv(conv) if chain is None else chain.obstacle
        if obstacle or name not in self.report.fused:
            self.report.unfused[name] = obstacle or NOTHING_TO_FUSE


def _inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in () if is_known(module) else module.children():
        yield from _inner_first(child)
    yield module


def _module_of(node: Any, root: nn.Module) -> nn.Module:
    return root.get_submodule(node.target)

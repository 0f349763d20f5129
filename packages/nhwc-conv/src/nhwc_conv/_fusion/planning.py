"""Decides which modules of a model get a new `forward`: the innermost that holds each chain."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from gradops_utils._torch_internals import has_hooks

from .._folding import follows_mode
from .audit import Untraceable
from .chains import Chain, find_chains
from .classes import is_compiled, stock_class
from .fused import MODES, Recipe
from .layout import layout_conditions
from .members import is_known, why_not_conv
from .report import FusionReport
from .tracing import trace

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
        if self.recipes:
            self._plan_layout(model)

    def _plan_layout(self, model: nn.Module) -> None:
        try:
            for training in MODES:
                layout_conditions(model, training)
        except Untraceable as error:
            self.report.needs_channels_last = str(error)
        else:
            self.recipes.setdefault(model, Recipe(self._engine)).converts_layout = True

    def _visit(self, module: nn.Module) -> None:
        if type(module) is nn.Identity:
            self._traceable.add(module)
        if is_known(module) or stock_class(module).forward is nn.Module.forward:
            return
        has_convs = any(isinstance(m, nn.Conv2d) and m is not module for m in module.modules())
        try:
            for training in MODES:
                trace(module, (), training)
            inline = {mode: self._choose_inline(module, mode) for mode in MODES if has_convs}
        except Untraceable as error:
            if has_convs:
                self.report.untraced[self._names[module]] = str(error)
            return
        # Convolutions and norms stay calls, so that the report can speak of them.
        if not isinstance(module, nn.Conv2d) and not hasattr(module, "running_var"):
            self._traceable.add(module)
        if chosen := {mode: paths for mode, paths in inline.items() if paths is not None}:
            self.recipes[module] = Recipe(self._engine, chosen)

    def _choose_inline(self, module: nn.Module, training: bool) -> set[str] | None:
        """The submodules that chains run into or out of. None if no chain is this module's own."""
        inner = module.named_modules(remove_duplicate=False)
        everything = {path for path, m in inner if m in self._traceable and not has_hooks(m)}
        traced = trace(module, everything, training)
        inline: set[str] | None = None
        pinned = set()
        # Of a convolution that is called several times, the report gives the longest chain.
        for chain in sorted(find_chains(traced.graph, module, True), key=lambda c: len(c.nodes())):
            self._chains[_module_of(chain.conv, module)] = chain
            outermost = {traced.callers(node)[:1] for node in chain.nodes()}
            if len(chain.nodes()) == 1 or (len(outermost) == 1 and outermost != {()}):
                continue
            inline = set(inline or traced.transparent)
            inline.update(*map(traced.callers, chain.nodes() + chain.overtaken()))
            if chain.norm is not None and follows_mode(norm := _module_of(chain.norm, module)):
                pinned.add(norm)
        if inline is not None:
            trace(module, inline, training)
        self.norms_to_pin |= pinned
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
    for child in () if is_known(module) or is_compiled(module) else module.children():
        yield from _inner_first(child)
    yield module


def _module_of(node: Any, root: nn.Module) -> nn.Module:
    return root.get_submodule(node.target)

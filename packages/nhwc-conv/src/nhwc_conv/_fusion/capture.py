"""Runs a model's method under Dynamo and our backend, or else as it is."""

import itertools
import operator
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from gradops_utils._torch_internals import dynamo, has_hooks, is_checkpointing
from gradops_utils._torch_internals.autograd_graph import running_backward_pass

from .backend import Backend
from .report import FusionWarning, Journal
from .rollback import RolledBack

# A function that was retraced in this many of a model's calls would go on, so it runs untraced.
_MOST_RETRACES = 32
_PATCHED_BY_DYNAMO = "__init__", "__setstate__"
_END = object()
_numbers = itertools.count()


class _Classes:
    """The methods that some classes have now, and a quick test of whether they still do."""

    def __init__(self, kinds: set[type]) -> None:
        spaces = [vars(base) for base in {base for kind in kinds for base in kind.__mro__[:-1]}]
        self._kinds, self._views = kinds, [space.values() for space in spaces]
        self._members = [*itertools.chain(*self._views), _END]
        self.methods = {
            id(each): each
            for space in spaces
            for name, each in space.items()
            if callable(each) and name not in _PATCHED_BY_DYNAMO
        }

    def are_current(self, kinds: set[type]) -> bool:
        members = itertools.chain(*self._views, [_END])
        return kinds == self._kinds and all(map(operator.is_, members, self._members))


class Capture:
    """All that a fused model has besides the original's state."""

    def __init__(self, model: nn.Module, engine: str) -> None:
        self.engine, self.journal = engine, Journal(model)
        self._entries: list[tuple[Any, Callable[..., object]]] = []
        self._classes = _Classes(set())
        self._calls, self._traces = 0, defaultdict[CodeType, set[int]](set)
        self._has_reported, self._checkpoint_veto = False, self.journal.veto

    def run(self, model: nn.Module, method: Any, args: Any, kwargs: Any, callback: Any) -> Any:
        """Runs the method. `callback` is from an enclosing compilation whose graph has broken."""
        modules = _modules_of(model)
        self.journal.start(veto := self._veto(modules))
        if veto is not None:
            return method(model, *args, **kwargs)
        self._calls += 1
        compiler = dynamo.backend_of(callback) or None
        try:
            result = self._entry(modules, compiler)(method, model, args, kwargs)
        except RolledBack as failure:
            error: Any = failure.__cause__
            traceback.clear_frames(error.__traceback__)  # They hold the graph's activations.
            method(model, *args, **kwargs)
            raise error from None  # The model's own code did not fail, so the fault may be ours.
        if not self._has_reported and not isinstance(compiler, Backend):
            self._has_reported = True
            if not (report := self.journal.report(model)).fused:
                warnings.warn(str(report), FusionWarning, stacklevel=2)
        return result

    run_between_graphs = torch.compiler.disable(run)

    def _veto(self, modules: list[nn.Module]) -> str | None:
        """Why not to fuse this call. A checkpoint's rerun must match, even if a hook is gone."""
        veto = dynamo.why_ops_must_stay()
        if not is_checkpointing():
            return veto
        if running_backward_pass() is None:
            hooks = "it had hooks within a checkpoint" if any(map(has_hooks, modules[1:])) else None
            self._checkpoint_veto = veto or hooks
        return veto or self._checkpoint_veto

    def _entry(
        self, modules: list[nn.Module], compiler: dynamo.Backend | None
    ) -> Callable[..., object]:
        """Dynamo has no guard on a class's methods, so each version of them gets its own graphs."""
        kinds, classes = set(map(type, modules)), self._classes
        if not classes.are_current(kinds):
            classes = self._classes = _Classes(kinds)
        methods = classes.methods
        for key, entry in self._entries:
            if key == (methods, compiler):
                classes.methods = key[0]  # From now on, identity settles the comparison.
                return entry
        backend = compiler
        if not isinstance(backend, Backend):
            backend = Backend(self.engine, self.journal, compiler)
        hooks = self._may_trace, self._note_failure
        entry = dynamo.capture(with_own_code(_call), backend, *hooks, is_eager=compiler is None)
        self._entries = [((methods, compiler), entry), *self._entries[:7]]
        return entry

    def _may_trace(self, code: CodeType) -> bool:
        calls = self._traces[_call.__code__ if code.co_filename == __file__ else code]
        if len(calls) < _MOST_RETRACES:
            calls.add(self._calls)
        if self._calls not in calls:
            self.journal.untraced[_place(code)] = f"it had to be traced again {len(calls)} times"
        return self._calls in calls

    def _note_failure(self, code: CodeType, error: Exception) -> None:
        if getattr(error, "inner_exception", None) is not None:  # The backend itself failed.
            raise error
        self.journal.untraced[_place(code)] = str(error).strip().partition("\n")[0]


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, which spends most of its time on names and nested generators."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules


def _call(method: Any, model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Dynamo traces torch's own modules only from a frame that is not torch's."""
    return method(model, *args, **kwargs)


def _place(code: CodeType) -> str:
    where = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    return "the model" if code.co_filename == __file__ else where


def with_own_code(function: Callable[..., object]) -> FunctionType:
    """Copies a function, since Dynamo caches graphs and sizes by code object and name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return FunctionType(code, function.__globals__, closure=function.__closure__)


@dynamo.only_inlined
def enter(model: Any, method: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _join_compilation(type(model))
        return method(model, *args, **kwargs)
    capture, callback = type(model)._capture, dynamo.current_callback()
    run = capture.run if callback is None else capture.run_between_graphs
    return run(model, method, args, kwargs, callback)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _join_compilation(kind: Any) -> bool:
    """An outer `torch.compile` ignores an inner one's backend, so ours goes before its own."""
    capture = kind._capture

    def wrap(compiler: dynamo.Backend) -> dynamo.Backend:
        is_ours = isinstance(dynamo.backend_of(compiler), Backend)
        return compiler if is_ours else Backend(capture.engine, capture.journal, compiler)

    if not torch.compiler.is_exporting():
        capture.journal.start(None)
        dynamo.wrap_current_backend(wrap)
    return True

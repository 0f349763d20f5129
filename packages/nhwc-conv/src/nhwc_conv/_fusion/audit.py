"""Follows the Python that runs while a `forward` is traced, and stops it before it does anything
that a graph would not repeat. It allows only what it knows: a refusal merely leaves code unfused.
"""

import dis
import gc
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

import torch
from torch import nn

from .conditions import Conditions, is_constant


class Untraceable(Exception):
    """Its message is the reason."""


_STORES = "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"
_HANDLERS = "PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_HARMLESS: tuple[Any, ...] = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, hasattr, int, isinstance, len, list),
    *(max, min, range, reversed, slice, str, sum, super, tuple, zip, OrderedDict),
    *(
        torch.is_tensor,
        cast(Any, torch.jit).is_scripting,
        nn.Module.children,
        nn.Module.named_children,
    ),
)


def check_callable(value: Any, name: str) -> None:
    """That calling it adds to the graph, is audited in its turn, or depends on nothing else."""
    home = getattr(value, "__module__", None) or ""
    if any(value is harmless for harmless in _HARMLESS) or home == "math":
        return
    if isinstance(value, type):
        is_known = issubclass(value, (nn.Module, torch.Tensor, Exception))
    elif isinstance(value, FunctionType) and _is_audited(home, value.__name__):
        is_known = True
    elif home == nn.Sequential.__module__:
        is_known = value.__name__ in ("keys", "values", "items")
    else:
        is_op = type(value) in (FunctionType, type(len)) and torch.overrides.resolve_name(value)
        is_known = bool(is_op) and value not in torch.overrides.get_ignored_functions()
    if not is_known:
        raise Untraceable(f"its forward uses {name}, which a graph cannot follow")


def _is_audited(module: str, function: str) -> bool:
    return module.split(".")[0] != "torch" or function.endswith("forward")


def _handles_signal(frame: FrameType) -> bool:
    """A handler also seems to be called by the frame that it interrupts, and is handed that."""
    groups = (value if type(value) is tuple else (value,) for value in frame.f_locals.values())
    return any(argument is frame.f_back for group in groups for argument in group)


class Audit:
    def __init__(self, conditions: Conditions) -> None:
        self.frames: list[FrameType] = []
        self.tests_results = False
        """Whether it asks of something that it computed if that is None, which no proxy is."""

        self._conditions = conditions

    @contextmanager
    def running(self) -> Iterator[None]:
        debugger, was_collecting = sys.gettrace(), gc.isenabled()
        # The finalizers of anyone's garbage would look like calls that the forward makes.
        gc.disable()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)
            if was_collecting:
                gc.enable()

    def _on_call(self, frame: Any, event: str, argument: Any) -> Any:
        module, caller = frame.f_globals.get("__name__", ""), frame.f_back
        if module.startswith((__package__, "torch.fx")):
            return None
        # A property is reached through our own `__getattribute__`.
        caller = caller.f_back if caller.f_code.co_name == "__getattribute__" else caller
        is_forward = caller.f_code.co_name in ("_call_impl", "_run_root")
        if not is_forward and not (
            caller in self.frames and _is_audited(module, frame.f_code.co_name)
        ):
            return None
        if _handles_signal(frame):
            return None
        if any(step.opname in _HANDLERS for step in _steps(frame.f_code)):
            raise Untraceable("its forward has a `with` or a `try`")
        self.frames.append(frame)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        steps = _steps(frame.f_code)
        for index in (
            _steps_by_line(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ()
        ):
            self._check(frame, steps, index)
        return self._on_line

    def _check(self, frame: FrameType, steps: Sequence[dis.Instruction], index: int) -> None:
        kind, name = steps[index].opname, steps[index].argval
        is_outer = kind.endswith("_DEREF") and not any(
            name in other.f_code.co_cellvars for other in self.frames
        )
        if kind in _STORES or (is_outer and kind != "LOAD_DEREF"):
            raise Untraceable(f"its forward changes Python state: it assigns to {name}")
        if kind.startswith(("MATCH_", "IMPORT_")):
            raise Untraceable("its forward has a `match` or an `import`")
        if kind == "LOAD_GLOBAL":
            names = frame.f_globals if name in frame.f_globals else frame.f_builtins
            self._check_name(names, name, steps[index + 1 :])
        elif is_outer:
            self._check_name(frame.f_locals, name, steps[index + 1 :], can_watch=False)
        elif kind == "IS_OP":
            if (steps[index - 1].opname, steps[index - 1].argval) != ("LOAD_CONST", None):
                raise Untraceable("its forward compares by identity")
            self._note_test(frame, steps, steps[index - 2])
        elif kind.endswith("_NONE"):
            self._note_test(frame, steps, steps[index - 1])

    def _check_name(
        self, names: Any, name: str, rest: Sequence[dis.Instruction], can_watch: bool = True
    ) -> None:
        value = names.get(name)
        if isinstance(value, (ModuleType, type)) and rest[0].opname in _ATTRIBUTES:
            is_module = isinstance(value, ModuleType)
            inner = vars(value) if is_module else {rest[0].argval: getattr(value, rest[0].argval)}
            self._check_name(inner, rest[0].argval, rest[1:], can_watch=is_module)
        elif is_constant(value) and can_watch and name in names:
            self._conditions.watch_global(names, name)
        else:
            check_callable(value, name)

    def _note_test(
        self, frame: FrameType, steps: Sequence[dis.Instruction], operand: dis.Instruction
    ) -> None:
        # A module's attributes are watched, and a proxy refuses those that could be None.
        if operand.opname == "LOAD_ATTR":
            return
        self._conditions.needs_tensors = True
        stores = [step.argval for step in steps if step.opname.startswith("STORE_FAST")]
        is_stored = any(operand.argval in (n if isinstance(n, tuple) else (n,)) for n in stores)
        is_argument = operand.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and not is_stored
        self.tests_results |= not (is_argument and frame is self.frames[0])


@cache
def _steps(code: CodeType) -> Sequence[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@cache
def _steps_by_line(code: CodeType) -> dict[int | None, list[int]]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    by_line: dict[int | None, list[int]] = {}
    for index, step in enumerate(_steps(code)):
        by_line.setdefault(lines[step.offset], []).append(index)
    return by_line

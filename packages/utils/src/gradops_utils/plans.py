"""Plan once, run directly.

A public function hands its arguments to a planner, which checks them and returns a `Plan`. In plain
eager mode that plan is cached, so a warm call only looks it up and runs the kernels bound to it.
"""

import marshal
import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, get_num_threads

from . import routes
from ._torch_internals import (
    fp32_precision,
    is_any_autocast_enabled,
    is_cudnn_enabled,
    is_onednn_enabled,
    is_plain_eager,
)
from .errors import as_torchs

__all__ = ["Kernels", "Plan", "Tensors", "cached", "cast_to", "casts", "clear", "on_first_use"]

Tensors = Sequence[Any]
"""An op's tensors, in its schema's order. An optional one may be None."""

Result = TypeVar("Result")
Planner = TypeVar("Planner", bound=Callable[..., "Plan"])

_MOST_PLANS = 2048  # The cache's size for each planner.
_LITERALS = frozenset([type(None), bool, int, float, str, torch.dtype])
_caches = weakref.WeakKeyDictionary[object, dict[object, "Plan"]]()


class Kernels(NamedTuple):
    """What runs an op for one set of shapes and options."""

    forward: Callable[..., Any]
    """(*tensors): the outputs."""

    backward: Callable[..., Sequence[Tensor | None]] | None = None
    """A shortcut for `Operator.backward`, when nothing looks at the pass or differentiates it."""

    save: Callable[..., None] | None = None
    """A shortcut for `Operator.save`."""


class Plan:
    """A checked call of an op. It holds no tensor."""

    is_direct = False
    """Whether the call may skip the dispatcher, which would only hand it back to Python."""

    op: object = None
    """The one op that it serves, from its first direct run on."""

    kernels: Kernels
    """The op's kernels. The first direct run sets them, and `is_given`."""

    is_given: Sequence[bool] = ()
    """For each tensor, whether it is not None."""

    hides_leaves = False
    """Whether to pass views in place of leaves, as the last `autograd.grad` asked for a leaf."""

    def __init__(self, *options: object, casts: Sequence[torch.dtype | None] = ()) -> None:
        """`options` are the op's arguments after the tensors."""
        self.options: Sequence[Any] = options
        self.casts = casts

    def cast(self, tensors: Tensors) -> tuple[Any, ...]:
        return cast_to(tensors, self.casts)


def cast_to(tensors: Tensors, dtypes: Sequence[torch.dtype | None]) -> tuple[Any, ...]:
    pairs = zip_longest(tensors, dtypes)
    return tuple([tensor if dtype is None else tensor.to(dtype) for tensor, dtype in pairs])


def casts(tensors: Tensors, *dtypes: torch.dtype | None) -> Sequence[torch.dtype | None]:
    """For a plan: the dtype that each tensor must be cast to, or None. Empty if none must."""
    pairs = zip(tensors, dtypes, strict=True)
    wanted = [None if tensor is None or tensor.dtype == dtype else dtype for tensor, dtype in pairs]
    return wanted if any(dtype is not None for dtype in wanted) else ()


def cached(
    planner: Planner,
    applies: Callable[[Tensors], bool] = is_plain_eager,
    most: int = _MOST_PLANS,
) -> Planner:
    """Caches the plans of `planner(tensors, *options)`, which must read no tensor's data.

    The key is all else that a planner may read, so a plan cannot go stale. Options are keyed by
    their spelling, which tells 2 from 2.0 and from True. It holds at `most` that many plans.
    """
    plans: dict[object, Plan] = {}

    def make(tensors: Tensors, *options: Any) -> Plan:
        try:
            return planner(tensors, *options)
        except (ValueError, TypeError) as error:
            raise as_torchs(error) from None

    @wraps(planner)
    def look_up(tensors: Tensors, *options: Any) -> Plan:
        if not applies(tensors):
            return make(tensors, *options)
        try:
            spelling: bytes | str = marshal.dumps(options, 2)
        except ValueError:  # marshal is several times faster, but takes only builtin types.
            spelling = repr(options)
        key: tuple[object, ...] = (
            spelling,
            is_onednn_enabled(),
            is_cudnn_enabled(),
            get_num_threads(),
            is_any_autocast_enabled() and _autocast_state(),
            tensors[0] is not None and tensors[0].is_cuda and fp32_precision("cuda", "conv"),
            routes.policy and routes.policy.state(),
        )
        for each in tensors:
            key += (None,) if each is None else (each.shape, each.stride(), each.dtype, each.device)
        plan = plans.get(key)
        if plan is None:
            plan = make(tensors, *options)
            plan.is_direct = True
            if len(plans) >= most:
                plans.clear()
            if _is_literal(options):
                plans[key] = plan
        return plan

    _caches[look_up] = plans
    return cast(Planner, look_up)


def on_first_use(bind: Callable[[], Callable[..., Result]]) -> Callable[..., Result]:
    """A kernel that is bound when it first runs, so that inference never pays for a gradient's.

    oneDNN's flag or the routes may change between the passes, so each setting has its own kernel.
    """
    kernels: dict[object, Callable[..., Result]] = {}

    def run(*args: object) -> Result:
        setting = routes.policy.state() if routes.policy else is_onednn_enabled()
        return (kernels.get(setting) or kernels.setdefault(setting, bind()))(*args)

    return run


def clear() -> None:
    """Forgets every plan, after a change to routing itself."""
    for plans in list(_caches.values()):
        plans.clear()


def _autocast_state() -> tuple[torch.dtype | bool, ...]:
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def _is_literal(items: Sequence[object]) -> bool:
    """Whether the items are plain literals, which their spelling in a cache key identifies."""
    for item in items:
        if type(item) not in _LITERALS and not (
            isinstance(item, (tuple, list)) and _is_literal(item)
        ):
            return False
    return True

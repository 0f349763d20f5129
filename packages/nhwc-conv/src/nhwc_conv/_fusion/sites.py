"""Gives each layer of a graph that runs op by op its own cache of plans.

Dynamo has already checked the graph's inputs. So from one run to the next, only the sizes of a
layer's input and filter can change, and a key needs no other tensor.
"""

from collections.abc import Callable
from enum import Enum, auto
from operator import itemgetter
from typing import Any

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_checkpointing, is_plain_eager
from gradops_utils.plans import cached

from .. import _direct
from .._norm import direct
from .._plan import Steps
from . import costs


class Way(Enum):
    """How a call runs. It is a plan's first option, and the second is what that way needs."""

    OPS = auto()
    """Through our registered ops, which anything may observe."""

    DIRECT = auto()
    """As one Function."""

    APART = auto()
    """As a convolution, and then a norm that could have been folded into it."""

    TORCH = auto()
    """As the model's own ops."""


class Site:
    """A layer's place in a graph. `has_own_format` if the model's norm was channels_last there."""

    def __init__(self, engine: str, has_own_format: bool) -> None:
        self.engine, self._has_own_format = engine, has_own_format
        self.conv = _cached(self._plan_conv, itemgetter(0, 1))
        self.norm = _cached(self._plan_norm, itemgetter(0, 6))

    def _plan_conv(
        self, tensors: Tensors, is_grad_enabled: bool, steps: Steps, eps: float | None, relu: bool
    ) -> Plan:
        """The grad mode is an option so that it is in the key."""
        if (layer := _direct.plan(tensors, steps, eps, relu, self.engine)) is None:
            return Plan(Way.OPS, None)
        if self.engine == "auto":
            if options := costs.steps_on_torch(layer, tensors, self._has_own_format):
                return Plan(Way.TORCH, options)
            if costs.keeps_norm_apart(layer, tensors):
                return Plan(Way.APART, None)
        return Plan(Way.DIRECT, layer)

    def _plan_norm(self, tensors: Tensors, is_grad_enabled: bool, *options: Any) -> Plan:
        if (layer := direct.plan(tensors, *options)) is None:
            return Plan(Way.OPS, None)
        if self.engine == "auto" and costs.is_norm_on_torch(layer, tensors, self._has_own_format):
            return Plan(Way.TORCH, None)
        return Plan(Way.DIRECT, layer)


def _cached(
    planner: Callable[..., Plan], varying: Callable[[Tensors], Tensors]
) -> Callable[..., Plan]:
    def plan(tensors: Tensors, *options: object) -> Plan:
        return planner(tensors, *options) if _is_direct(tensors) else Plan(Way.OPS, None)

    return cached(plan, _is_direct, varying)


def _is_direct(tensors: Tensors) -> bool:
    # A checkpoint's two runs must save the same tensors, and something may observe only one.
    return is_plain_eager(tensors[:1]) and not is_checkpointing()

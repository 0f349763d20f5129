"""Gives each layer of a graph that runs op by op its own cache of plans.

Dynamo has already checked the graph's inputs. So from one run to the next, only the sizes of a
layer's input and filter can change, and a key needs no other tensor.
"""

from collections.abc import Callable
from operator import itemgetter

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_checkpointing, is_plain_eager
from gradops_utils.plans import cached

from .. import _direct
from .._norm import direct

Planner = Callable[..., Plan]


class Site:
    """A place in a graph. Its plans have no options if a call must take the layers' ops."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.conv = _at_site(_direct.plan, itemgetter(0, 1))
        self.norm = _at_site(direct.plan, itemgetter(0, 6))


def _at_site(planner: Planner, varying: Callable[[Tensors], Tensors]) -> Planner:
    def plan(tensors: Tensors, *options: object) -> Plan:
        return planner(tensors, *options) if _is_direct(tensors) else Plan()

    return cached(plan, _is_direct, varying)


def _is_direct(tensors: Tensors) -> bool:
    # A checkpoint's two runs must save the same tensors, and something may observe only one.
    return is_plain_eager(tensors[:1]) and not is_checkpointing()

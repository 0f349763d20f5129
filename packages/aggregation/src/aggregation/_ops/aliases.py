"""The ops that programs exported with version 0.1 call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .form import aggregate, aggregate_transposed, correlate
from .library import PLANAR_GEOMETRY, _extension

_SHARING = "modulo", 1, False


def _of_features(op: Callable[..., Any], *args: Any) -> Any:
    return op(*args[:-1], *_SHARING, args[-1])


_extension.alias(
    f"aggregation(Tensor input, Tensor weight, {PLANAR_GEOMETRY}, bool channels_last) -> Tensor",
    partial(_of_features, aggregate),
)
_extension.alias(
    "aggregation_grad_input(Tensor grad_output, Tensor weight, SymInt[2] size, "
    f"{PLANAR_GEOMETRY}, bool channels_last) -> Tensor",
    partial(_of_features, aggregate_transposed),
)
_extension.alias(
    "aggregation_grad_weight(Tensor grad_output, Tensor input, SymInt groups, ScalarType dtype, "
    f"{PLANAR_GEOMETRY}) -> Tensor",
    lambda *args: correlate(*args, *_SHARING),
)

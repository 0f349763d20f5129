"""The functions in standard ONNX operators, for any size."""

from collections.abc import Callable
from typing import Any

from gradops_utils import Plan

from . import products, rays, scans


def run(plan: Plan, function: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
    name = function.__name__
    if name.endswith("linear_scan"):
        return getattr(scans, name)(plan, *tensors, **options)
    module = rays if name.startswith(("composite", "offsets")) else products
    return getattr(module, name)(*tensors, **options)

"""Products, linear recurrences and volume rendering whose gradients are exact, zeros or not."""

from . import reference
from ._ops import build_info
from .functional import (
    composite,
    composite_densities,
    cumprod,
    leave_one_out,
    linear_scan,
    offsets_from_indices,
    prod,
    prod_backward,
    segment_cumprod,
    segment_linear_scan,
    segment_prod,
)

__version__ = build_info()["version"]

__all__ = [
    "build_info",
    "composite",
    "composite_densities",
    "cumprod",
    "leave_one_out",
    "linear_scan",
    "offsets_from_indices",
    "prod",
    "prod_backward",
    "reference",
    "segment_cumprod",
    "segment_linear_scan",
    "segment_prod",
]

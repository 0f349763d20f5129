"""Products and cumulative products whose gradients are exact, zeros or not."""

from . import reference
from ._ops import build_info
from .functional import cumprod, leave_one_out, prod, prod_backward, segment_cumprod, segment_prod

__version__ = build_info()["version"]

__all__ = [
    "build_info",
    "cumprod",
    "leave_one_out",
    "prod",
    "prod_backward",
    "reference",
    "segment_cumprod",
    "segment_prod",
]

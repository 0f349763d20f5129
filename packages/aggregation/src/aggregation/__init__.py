"""A different small kernel at every pixel: the three ops of self-attention networks (SAN)."""

from . import reference
from ._ops import build_info
from .functional import (
    aggregation,
    aggregation_refpad,
    aggregation_zeropad,
    subtraction,
    subtraction2,
    subtraction2_refpad,
    subtraction2_zeropad,
    subtraction_refpad,
    subtraction_zeropad,
)
from .modules import Aggregation, Subtraction, Subtraction2

__version__ = build_info()["version"]

__all__ = [
    "Aggregation",
    "Subtraction",
    "Subtraction2",
    "aggregation",
    "aggregation_refpad",
    "aggregation_zeropad",
    "build_info",
    "reference",
    "subtraction",
    "subtraction2",
    "subtraction2_refpad",
    "subtraction2_zeropad",
    "subtraction_refpad",
    "subtraction_zeropad",
]

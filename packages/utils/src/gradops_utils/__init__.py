"""What the gradops operator packages share. Users of those packages need nothing from here."""

from . import _torch_version  # noqa: F401
from .extension import BuildInfo, Extension, MissingKernelsWarning
from .operators import Context, Gradients, InnerOperator, Needs, Operator

__all__ = [
    "BuildInfo",
    "Context",
    "Extension",
    "Gradients",
    "InnerOperator",
    "MissingKernelsWarning",
    "Needs",
    "Operator",
]

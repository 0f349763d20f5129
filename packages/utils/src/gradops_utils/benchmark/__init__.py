"""The benchmark harness. A package lists its cases and calls `main`."""

from .case import Case, Group
from .cli import main
from .measure import peak_bytes, time_in_turns

__all__ = ["Case", "Group", "main", "peak_bytes", "time_in_turns"]

"""Skips the tests of TorchScript under a torch that no longer has it."""

import pytest
import torch

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")

_TOOLS = "trace", "script", "jit", "jit.trace", "jit.script"


def where_available(tools):
    """The names of tools as parameters, with `needs_jit` on those of TorchScript."""
    return [pytest.param(tool, marks=needs_jit) if tool in _TOOLS else tool for tool in tools]

"""Lets layers whose `forward` is a partial on the instance share a compiled graph.

Before torch 2.14, Dynamo guards such a `forward` by its identity, so every layer would use up one
of the eight recompilations. Its type is enough, since tracing it guards on what it binds.
"""

from functools import cache
from typing import Any

from torch import nn

from .imports import after_import


@cache
def guard_by_type(kind: type) -> None:
    """Applies to each `forward` of exactly this type."""

    def patch(dynamo: Any) -> None:
        by_identity = dynamo.guard_to_detect_forward_monkeypatching

        def guard(source: object, module: nn.Module) -> None:
            if not source or type(vars(module).get("forward")) is not kind:
                return by_identity(source, module)
            forward = dynamo.AttrSource(source, "forward")
            return dynamo.install_guard(forward.make_guard(dynamo.GuardBuilder.TYPE_MATCH))

        dynamo.guard_to_detect_forward_monkeypatching = guard

    after_import("torch._dynamo.variables.nn_module", patch)

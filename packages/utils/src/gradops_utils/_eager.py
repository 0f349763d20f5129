"""Calls an op without the dispatcher, when that would only hand the call straight back to Python.

Each trip boxes and unboxes every argument, and a layer's trips cost several times its kernels'
launches. So in plain eager mode the op's own rules run directly. Whatever could look at ops, or
change their meaning, gets the op.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import _torch_internals as internals
from ._allocation import with_allocation_errors
from .operators import Context, Operator, Signature, backward_rule, without_leaves


def caller(op: internals.OpOverload, rules: type[Operator]) -> Callable[..., Any]:
    """It takes the op's arguments, which must already have the schema's types."""
    signature = Signature(rules)
    kernel = (
        with_allocation_errors(internals.backend_kernel(op))
        if rules.has_kernels
        else rules.reference
    )

    def forward(ctx: Context, *args: Any) -> Any:
        arguments, originals, ctx.options, records = args[-1]
        with internals.below_autograd():
            result = kernel(*arguments)
        result = tuple(result) if signature.returns_list else result
        if records:
            ctx.set_materialize_grads(False)
            signature.save(ctx, originals, result)
        return result

    function = internals.single_level_function(rules.__name__, forward, backward_rule(rules))

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*args)
        originals, options = signature.split(args)
        if not internals.is_plain_eager(originals):
            return op(*args)
        if internals.is_below_autograd():
            return kernel(*args)
        records = torch.is_grad_enabled()
        tensors = without_leaves(originals) if records else originals
        result = function.apply(*tensors, (args, originals, options, records))
        return list(result) if signature.returns_list else result

    return call

"""Patches to Dynamo, with which a traced function does exactly what the plain one does."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config, convert_frame, exc, output_graph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables import ConstantVariable, builder
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable, RandomVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._prims_common import suggest_memory_format
from torch.nn import attention

# Dynamo's defaults give up exactness for speed, or for fewer graph breaks.
_EXACT = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "trace_numpy": False,  # Traced numpy would draw from torch's generator.
    "optimize_ddp": False,  # Eager graphs overlap with communication as they are.
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
    "nested_graph_breaks": False,
    # These limits count all models' graphs of a code object together, so `may_trace` sets its own.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}


def _has_long_size_formula(function: TorchInGraphFunctionVariable, args: Any) -> bool:
    """Whether a convolution's input size is a long formula, which takes minutes to trace."""
    if not (
        args and "conv" in getattr(function.value, "__name__", "") and hasattr(args[0], "proxy")
    ):
        return False
    shape = getattr(args[0].proxy.node.meta.get("example_value"), "shape", ())
    sizes = [size.node.expr for size in shape if isinstance(size, torch.SymInt)]
    return any(len(size.free_symbols) > 1 and size.count_ops() > 10 for size in sizes)


def _is_users_cache(function: WrapperUserFunctionVariable, args: object) -> bool:
    wrapper = function.wrapper_obj
    return hasattr(wrapper, "cache_info") and not wrapper.__module__.startswith("torch.")


# Where a graph must end: Dynamo's class, its method, a condition, and the reason.
_BREAKS: list[tuple[Any, str, Callable[[Any, Any], bool] | None, str]] = [
    (
        AutogradFunctionVariable,
        "call_apply",
        None,
        "a graph would lose a Function's double backward",
    ),
    (RandomVariable, "call_method", None, "a graph would repeat a draw of Python's"),
    (WrapperUserFunctionVariable, "call_function", _is_users_cache, "a graph would bypass a cache"),
    (
        TorchInGraphFunctionVariable,
        "call_function",
        _has_long_size_formula,
        "a size is a long formula",
    ),
]


def _breaking(method: Any, applies: Any, reason: str) -> Callable[..., Any]:
    def call(variable: Any, tracer: Any, *rest: Any, **named: Any) -> Any:
        if applies is None or applies(variable, rest[0] if rest else named["args"]):
            raise exc.Unsupported(reason)
        return method(variable, tracer, *rest, **named)

    return call


def _redirect_to_shared_dict(method: Any) -> Callable[..., Any]:
    def call(effects: Any, item: Any, *rest: Any, **named: Any) -> Any:
        if isinstance(module := vars(item).get("value"), nn.Module):
            for written in effects.store_attr_mutations:
                if getattr(vars(written).get("value"), "__dict__", None) is vars(module):
                    return method(effects, written, *rest, **named)
        return method(effects, item, *rest, **named)

    return call


# Dynamo defers writes to attributes, object by object. Modules on one `__dict__` must see each
# other's, as when a hook that is bound to the original leaves a value for a fused model's forward.
SharedEffects: Any = type(
    "SharedEffects",
    (SideEffects,),
    {
        name: _redirect_to_shared_dict(method)
        for name, method in vars(SideEffects).items()
        if name
        in ("store_attr", "load_attr", "has_pending_mutation_of_attr", "get_attr_mutation_kind")
    },
)


class _DeferringEffects(SharedEffects):  # type: ignore[misc]
    """Notes whether the graph's writes to Python's objects wait until it has run."""

    defers_writes = False

    def check_allowed_side_effect(self, item: Any) -> Any:
        if isinstance(item.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            self.on_write()
        return super().check_allowed_side_effect(item)

    def on_write(self) -> None:
        self.defers_writes = True


class _PromptEffects(_DeferringEffects):
    """Ends the graph at each write, so that a later error cannot lose it."""

    def on_write(self) -> None:
        raise exc.Unsupported("an error in a graph would lose a write to an object")


_IS_COMPILING = "is_compiling", "is_dynamo_compiling", "is_exporting", "_is_in_optimized_module"
_KNOW_OF_DYNAMO = (
    "torch",
    "gradops_utils",
    "aggregation",
    "convgrad",
    "cudnn_rnn",
    "nhwc_conv",
    "prodgrad",
)


def _module_of(tracer: Any) -> str:
    return str(tracer.f_globals.get("__name__"))


def _runs_users_code(tracer: Any) -> bool:
    return _module_of(tracer).partition(".")[0] not in _KNOW_OF_DYNAMO


def _has_handler(tracer: Any) -> bool:
    """Whether an error here would reach a `try`, or a `with` that is not one of torch's."""
    if tracer.active_generic_context_managers:
        return True
    if sys.version_info < (3, 11):
        return any(block.with_context is None for block in tracer.block_stack)
    instruction = tracer.current_instruction
    while entry := instruction.exn_tab_entry:
        instruction = entry.target
        if instruction.opname == "PUSH_EXC_INFO":
            following = tracer.instructions[tracer.indexof[instruction] + 1]
            if following.opname != "WITH_EXCEPT_START":
                return True
    return False


def _outside_handlers(evaluate: Any) -> Callable[..., Any]:
    """Keeps an op out of the graph if the model would handle its error: a graph has no `try`."""

    def call(node: Any, tx: Any, *rest: Any, **named: Any) -> Any:
        tracer = tx.output.current_tx if node.op.startswith("call") else None
        while tracer is not None:
            if _runs_users_code(tracer) and _has_handler(tracer):
                raise exc.Unsupported("a graph could not handle an error")
            tracer = getattr(tracer, "parent", None)
        return evaluate(node, tx, *rest, **named)

    return call


def _with_real_format(node: Any, tx: Any, *rest: Any, **named: Any) -> Any:
    """The node's example. The CPU's group norm keeps channels_last, unlike torch 2.14's fake."""
    value = get_fake_value(node, tx, *rest, **named)
    if node.target in (nn.functional.group_norm, torch.group_norm) and value.is_cpu:
        x = (node.args[0] if node.args else node.kwargs["input"]).meta["example_value"]
        with tx.fake_mode:
            return value.clone(memory_format=suggest_memory_format(x))
    return value


def _as_in_eager_mode(method: Any) -> Callable[..., Any]:
    """Tells a model that it is not being compiled, so that it takes the path that it did."""

    def call(function: Any, tracer: Any, *rest: Any, **named: Any) -> Any:
        # A compiled TransformerEncoder gives other values at padded positions.
        is_encoder = _module_of(tracer) == nn.TransformerEncoder.__module__
        is_model = is_encoder or _runs_users_code(tracer)
        if is_model and getattr(function.value, "__name__", None) in _IS_COMPILING:
            return ConstantVariable.create(False)
        return method(function, tracer, *rest, **named)

    return call


SWITCHES = "_sdpa_kernel", "_saved_tensors_hooks_disable"
"""The calls by which a graph changes what `switches_restored` puts back."""


@contextmanager
def switches_restored() -> Iterator[None]:
    """Keeps attention's backends, and whether saved tensors may have hooks, as they are now."""
    backends, order = attention._cur_sdpa_kernel_backends(), torch._C._get_sdp_priority_order()
    allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    try:
        with attention.sdpa_kernel(backends):
            yield
    finally:
        torch._C._set_sdp_priority_order(order)
        if allows_hooks:
            torch._C._autograd._saved_tensors_hooks_enable()


@contextmanager
def exact_tracing(*, is_eager: bool, may_defer_writes: bool) -> Iterator[None]:
    """Patches Dynamo, under its lock so that no other compilation sees it.

    Args:
        is_eager: whether the user asked for no compilation, and so for none of its semantics.
        may_defer_writes: whether the caller can make up for the writes that an error would lose.
    """
    with convert_frame.compile_lock, ExitStack() as stack:

        def patch(owner: object, name: str, value: object) -> None:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        stack.enter_context(config.patch(_EXACT))
        for kind, name, applies, reason in _BREAKS:
            patch(kind, name, _breaking(getattr(kind, name), applies, reason))
        patch(output_graph, "SideEffects", SharedEffects)
        if is_eager:
            functions = TorchInGraphFunctionVariable
            patch(functions, "call_function", _as_in_eager_mode(functions.call_function))
            patch(torch.compiler, "_compile_session_context", nullcontext)  # It is for all threads.
            patch(builder, "get_fake_value", _outside_handlers(_with_real_format))
            effects = _DeferringEffects if may_defer_writes else _PromptEffects
            patch(output_graph, "SideEffects", effects)
        yield

"""Dynamo as a way to rewrite a model's graphs. Importing this imports Dynamo, which is slow."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import config, convert_frame, eval_frame, exc
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._device import DeviceContext

from . import has_global_hooks

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

CHECKPOINT = tag_activation_checkpoint
"""The node that stands for `torch.utils.checkpoint`. Only a compiler can honour it."""

current_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""That of the compilation around this frame. It is a builtin, so Dynamo does not trace it."""

# Dynamo's defaults give up exactness for speed, or for fewer graph breaks.
_EXACT = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "trace_numpy": False,  # It would draw from torch's generator.
    "optimize_ddp": False,  # Eager graphs overlap with communication as they are.
    "suppress_errors": False,
    # These count all models' graphs of a code object together, so the caller has its own.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}


_call_torch = TorchInGraphFunctionVariable.call_function


def _break_at_function(*_: Any) -> NoReturn:
    raise exc.Unsupported("an autograd.Function, whose double backward a graph would get wrong")


def _break_at_tangled_size(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Sizes like those of a detector's resized image take minutes to carry through a backbone.

    After a graph break they are plain symbols again.
    """
    if args and "conv" in getattr(function.value, "__name__", "") and hasattr(args[0], "proxy"):
        sizes = getattr(example_of(args[0].proxy.node), "shape", ())
        for size in (each.node.expr for each in sizes if isinstance(each, torch.SymInt)):
            if len(size.free_symbols) > 1 and size.count_ops() > 10:
                raise exc.Unsupported("a convolution's size is a long formula of several others")
    return _call_torch(function, tracer, args, kwargs)


@contextmanager
def _our_way() -> Iterator[None]:
    """Under Dynamo's lock, so that no other compilation sees these changes."""
    with (
        convert_frame.compile_lock,
        config.patch(_EXACT),
        mock.patch.object(AutogradFunctionVariable, "call_apply", _break_at_function),
        mock.patch.object(TorchInGraphFunctionVariable, "call_function", _break_at_tangled_size),
    ):
        yield


def capture(
    function: Callable[..., Any],
    backend: Backend,
    may_trace: Callable[[CodeType], bool],
    on_failure: Callable[[CodeType, Exception], None],
) -> Callable[..., Any]:
    """Like `torch.compile`, but a frame that is not traced just runs, and may be tried again."""
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    context: Any = torch._dynamo.optimize(
        backend, **{"isolate_recompiles": True} if isolates else {}
    )
    trace = getattr(context, "callback", None)  # None if the user has turned Dynamo off.

    def callback(frame: Any, *state: Any) -> Any:
        if trace is not None and may_trace(frame.f_code):
            try:
                with _our_way():
                    return trace(frame, *state)
            except exc.TorchDynamoException as error:
                on_failure(frame.f_code, error)
        return ConvertFrameReturn(apply_to_code=False)

    callback._torchdynamo_orig_backend = trace  # type: ignore[attr-defined]
    context.callback = callback
    return context(function)


def backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def only_inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces it as part of its caller, or else lets it run."""
    eval_frame.skip_code(function.__code__)
    return function


def wrap_current_backend(wrap: Callable[[Backend], Backend]) -> None:
    """While Dynamo traces: for the graph that it is making."""
    output: Any = InstructionTranslator.current_tx().output
    output.compiler_fn = wrap(output.compiler_fn)


def inductor(graph: fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    """With `torch.compile`'s `mode` or `options`."""
    return torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), None)(
        graph, inputs
    )


def why_ops_must_stay() -> str | None:
    """What is looking at torch's own ops or modules in this thread, or standing in for them."""
    modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or not all(isinstance(m, DeviceContext) for m in modes):
        return "a TorchFunctionMode or a TorchDispatchMode was active"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it ran under torch.func or forward mode"
    if torch._C._is_tracing() or fx._symbolic_trace.is_fx_symbolic_tracing():
        return "torch.jit or torch.fx was tracing"
    return "a global module hook was registered" if has_global_hooks() else None


def is_checkpointing() -> bool:
    """Whether a non-reentrant checkpoint is running its function, for the first time or again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def example_of(node: Any) -> Any:
    """The fake tensor that Dynamo computed for it. An op that works in place gives its input's."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def example_strides(tensor: Tensor) -> list[int]:
    """Those of the call that was traced, which adds no guard."""
    return [n.node.hint or 0 if isinstance(n, torch.SymInt) else n for n in tensor.stride()]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)


def graph_break_of(graph: fx.GraphModule) -> tuple[str, str] | None:
    """The function in which the graph had to end, and why."""
    cause: Any = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break or not cause.user_stack:
        return None
    frame = cause.user_stack[-1]
    return f"{frame.name} ({frame.filename}:{frame.lineno})", cause.reason.strip().splitlines()[0]

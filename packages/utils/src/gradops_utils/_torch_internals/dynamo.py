"""Dynamo as a way to rewrite a model's graphs. Importing this imports Dynamo, which is slow."""

import inspect
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._dynamo import eval_frame, exc
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule

from . import has_global_hooks
from .exact_tracing import SharedEffects, exact_tracing
from .tracers import has_function_mode

Backend = Callable[[fx.GraphModule, list[object]], Callable[..., object]]
Function = TypeVar("Function", bound=Callable[..., object])

CHECKPOINT = tag_activation_checkpoint
"""The node that stands for `torch.utils.checkpoint`. Only a compiler can honour it."""

current_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""Dynamo's callback for the enclosing compilation. As a builtin, it is not traced itself."""


def capture(
    function: Function,
    backend: Backend,
    may_trace: Callable[[CodeType], bool],
    on_failure: Callable[[CodeType, Exception], None],
    is_eager: bool,
) -> Function:
    """Like `torch.compile`, but a frame that is not traced just runs, and may be tried again.

    If it `is_eager`, only a graph of the whole function `defers_writes`.
    """
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    context: Any = torch._dynamo.optimize(
        backend, **{"isolate_recompiles": True} if isolates else {}
    )
    trace = getattr(context, "callback", None)  # None if the user has turned Dynamo off.

    def callback(frame: Any, *state: Any) -> Any:
        if trace is not None and may_trace(frame.f_code):
            try:
                is_whole = frame.f_code is function.__code__
                with exact_tracing(is_eager=is_eager, may_defer_writes=is_whole):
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


def only_inlined(function: Function) -> Function:
    """Has Dynamo trace `function` only as part of its caller, never as a frame of its own."""
    eval_frame.skip_code(function.__code__)
    return function


def wrap_current_backend(wrap: Callable[[Backend], Backend]) -> None:
    """Wraps the backend of the graph that Dynamo is tracing now."""
    output: Any = InstructionTranslator.current_tx().output
    output.compiler_fn = wrap(output.compiler_fn)
    output.side_effects.__class__ = SharedEffects


def defers_writes() -> bool:
    """Whether the graph that `capture` is compiling leaves writes to objects until it has run."""
    return getattr(InstructionTranslator.current_tx().output.side_effects, "defers_writes", False)


def recompile(graph: fx.GraphModule) -> None:
    """Generates the graph's code now. A lazy graph would drop the traceback of its first error."""
    graph.recompile()
    _LazyGraphModule.force_recompile(graph)


def leave_contexts(error: BaseException) -> None:
    """Leaves the autocast and inference modes that a graph had entered when it raised `error`."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    graphs = [names for names in frames if isinstance(names.get("self"), fx.GraphModule)]
    for value in reversed([value for names in graphs for value in names.values()]):
        if isinstance(value, torch.autocast | torch._C._InferenceMode):
            value.__exit__(None, None, None)


def inductor(graph: fx.GraphModule, inputs: list[object], **options: Any) -> Callable[..., object]:
    """Compiles the graph with Inductor, given `torch.compile`'s `mode` or `options`."""
    compiler = torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), None)
    return compiler(graph, inputs)


def why_ops_must_stay() -> str | None:
    """Why torch's own ops and modules must run in this thread, or None if they need not."""
    if torch._C._len_torch_dispatch_stack() or has_function_mode():
        return "a TorchFunctionMode or a TorchDispatchMode was active"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it ran under torch.func or forward mode"
    if torch._C._is_tracing() or fx._symbolic_trace.is_fx_symbolic_tracing():
        return "torch.jit or torch.fx was tracing"
    return "a global module hook was registered" if has_global_hooks() else None


def example_of(node: object) -> Any:
    """The fake tensor that Dynamo computed for the node. An in-place op shares its input's."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def bind_input(placeholder: fx.Node, argument: object) -> None:
    """Lets `guard_on_values` see through a subgraph's input."""
    placeholder.meta["outer"] = argument


def guard_on_values(predicate: Callable[..., bool], nodes: list[fx.Node]) -> bool | None:
    """The predicate of the graph's real inputs, or None if the nodes are not inputs.

    On the CPU the graph is traced again when that changes. A GPU would have to synchronise for it.
    """
    while any("outer" in node.meta for node in nodes):
        nodes = [node.meta.get("outer", node) for node in nodes]
    inputs: list[Any] = [node.meta.get("grapharg") for node in nodes]
    if not all(each is not None and type(each.example) is Tensor for each in inputs):
        return None
    with unset_fake_temporarily():
        result = predicate(*(each.example for each in inputs))
    code = [f"predicate({', '.join(each.source.name for each in inputs)}) == {result}"]

    def add_guard(builder: Any, _: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(code, code, {"predicate": predicate})

    if inputs[0].example.is_cpu:
        install_guard(inputs[0].source.make_guard(add_guard))
    return result


def is_module_state(node: object) -> bool:
    """Whether the node is a Parameter or a buffer. Dynamo names an input after its path."""
    return (
        isinstance(node, fx.Node)
        and node.op == "placeholder"
        and any(f"_{kind}_" in node.name for kind in ("parameters", "buffers"))
    )


def example_strides(tensor: Tensor) -> list[int]:
    """The strides in the call that was traced. Reading them this way adds no guard."""
    return [n.node.hint or 0 if isinstance(n, torch.SymInt) else n for n in tensor.stride()]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, torch._subclasses.FakeTensor)


def graph_break_of(graph: fx.GraphModule) -> tuple[str, str] | None:
    """The function in which the graph had to end, and why."""
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break or not cause.user_stack:
        return None
    frame = cause.user_stack[-1]
    return f"{frame.name} ({frame.filename}:{frame.lineno})", cause.reason.strip().splitlines()[0]

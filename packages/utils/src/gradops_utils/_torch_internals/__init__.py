"""Every private torch API that gradops uses. tests/ holds each of them to its purpose.

Only what every op needs is looked up on import. A torch that loses any of the rest then breaks
only the feature that uses it.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

OpOverload = torch._ops.OpOverload
KeySet = torch._C.DispatchKeySet
below_autograd = torch._C._AutoDispatchBelowAutograd

_Key: Any = torch._C.DispatchKey


def _keys(*names: str) -> Any:
    return reduce(operator.or_, (KeySet(getattr(_Key, name)) for name in names))


_USUAL_KEYS = _keys("BackendSelect", "ADInplaceOrView")
_UNUSUAL_BITS = ~_keys(
    "ADInplaceOrView",
    *(f"{kind}{on}" for kind in ("", "Autograd", "Autocast") for on in ("CPU", "CUDA")),
).raw_repr()


def single_level_function(name: str, *methods: Callable[..., Any]) -> Any:
    """A Function that torch.func leaves alone: it enters an Autograd kernel for each level."""
    members = {method.__name__: staticmethod(method) for method in methods}
    members["_compiled_autograd_key"] = staticmethod(torch.autograd.Function._compiled_autograd_key)
    return type(name, (torch.autograd.function._SingleLevelFunction,), members)


def apply_at_this_level(function: Any, *args: Any) -> Any:
    allowed = _functorch.get_single_level_autograd_function_allowed()
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _functorch.set_single_level_autograd_function_allowed(allowed)


def autograd_modes() -> tuple[bool, bool]:
    """Whether reverse and forward mode are recording."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


def redispatch(op: OpOverload, keys: KeySet, modes: tuple[bool, bool], *args: Any) -> Any:
    """Runs `op` below autograd, from a Function's forward.

    A Function turns both modes off, but an outer torch.func transform must still see the call, so
    the caller's `modes` are put back for it.
    """
    torch._C._set_grad_enabled(modes[0])
    torch._C._set_fwd_grad_enabled(modes[1])
    try:
        with below_autograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)
    finally:
        torch._C._set_grad_enabled(False)
        torch._C._set_fwd_grad_enabled(False)


@contextmanager
def nested_forward_mode(tensors: Sequence[torch.Tensor | None]) -> Iterator[list[Any]]:
    """Inside a Function's jvp: lets outer transforms differentiate it, and gives the primals."""
    with forward_ad._set_fwd_grad_enabled(True):
        # The level is named because compiled code does not keep forward_ad's own count.
        yield [None if t is None else forward_ad.unpack_dual(t, level=0).primal for t in tensors]


def may_be_differentiated(grads: Sequence[torch.Tensor | None]) -> bool:
    """Whether anything could be taking derivatives of the backward pass that got `grads`."""
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or any(
            is_legacy_batched(grad) or torch._unpack_dual(grad, 0)[1] is not None
            for grad in grads
            if grad is not None
        )
    )


def is_plain_eager(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether an op on them would meet nothing but reverse mode on its way to a real kernel."""
    if (
        torch._C._dispatch_tls_local_include_set() != _USUAL_KEYS  # Modes, transforms and tracers.
        or torch._C._has_torch_function(tensors)
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_BITS:
            return False
    return True


def on_backend(op: OpOverload, keys: KeySet, *args: Any) -> Any:
    """Runs the device's own kernel, from a kernel at BackendSelect."""
    return op.redispatch(keys.remove(_Key.BackendSelect), *args)


def backend_kernel(op: OpOverload) -> Callable[..., Any]:
    """Calls the kernel for the first tensor's device. It must be plain, and on the CPU or CUDA."""
    cpu, cuda = _keys("CPU"), _keys("CUDA")
    return lambda *args: op.redispatch(cuda if args[0].is_cuda else cpu, *args)


def is_below_autograd() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.AutogradFunctionality)


def is_legacy_batched(tensor: torch.Tensor) -> bool:
    """As under `is_grads_batched`, whose own vmap cannot batch an op that takes a list."""
    return _functorch.is_legacy_batchedtensor(tensor)


def is_last_backward_pass() -> bool:
    """Whether the running one frees what its graph saved."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def is_observed() -> bool:
    """Whether a dispatch mode or Dynamo is looking at ops, or standing in for them."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
    )


def base_of(tensor: torch.Tensor) -> Any:
    """The tensor that it is a view of, or None."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_transformed() -> bool:
    """Whether this runs under torch.func or a compiler, and not in plain eager mode."""
    return torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling()


def keep_gpu_busy(ms: float) -> None:
    """For at least that long, at any clock up to 3 GHz."""
    torch.cuda._sleep(int(3e6 * ms))


def onednn_takes_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def runs_on_onednn(*convolution_args: Any) -> bool:
    """Whether torch would hand `aten.convolution` of these arguments to oneDNN."""
    chosen: Any = torch._C._select_conv_backend(*convolution_args)
    kinds = type(chosen).__members__
    if chosen.name in kinds:
        return chosen.name in ("Mkldnn", "MkldnnTranspose")
    # The transposed kind has no name in Python. It is the one value between these two.
    if int(kinds["Mkldnn"]) + 1 == int(chosen) == int(kinds["MkldnnEmpty"]) - 1:
        return True
    raise RuntimeError(
        f"torch {torch.__version__} chose an unknown convolution backend, {chosen!r}"
    )


def cudnn_fp32_precision(kind: str) -> str:
    """Of "conv" or "rnn". In torch 2.10, `torch.backends.cudnn.rnn` may be a submodule instead."""
    return torch._C._get_fp32_precision_getter("cuda", kind)


def is_expanded_weight(tensor: Any) -> bool:
    """If torch renamed the class, such a weight would itself refuse our ops."""
    return type(tensor).__name__ == "ExpandedWeight"


def is_fsdp_attribute(name: str) -> bool:
    """`fully_shard` sets such a one on its module, and looks for it on all within, first of all."""
    return name.startswith("__composable_api_")


def tensors_in(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    return [
        leaf for leaf in torch.utils._pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)
    ]


def map_tensors(function: Callable[[torch.Tensor], Any], nest: Any) -> Any:
    if isinstance(nest, torch.Tensor):  # The usual case, and each flattening leaves a cycle behind.
        return function(nest)
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nest)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def run_forward_hooks(module: torch.nn.Module, args: Any, *result: Any) -> bool:
    """Those after the forward pass, or with no `result` those before. Whether any gave a value."""
    hooks = module._forward_hooks if result else module._forward_pre_hooks
    with_keywords = (
        module._forward_hooks_with_kwargs if result else module._forward_pre_hooks_with_kwargs
    )
    values = [
        hook(module, args, *[{}] * (key in with_keywords), *result)
        for key, hook in list(hooks.items())
    ]
    return any(value is not None for value in values)


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass will use the gradient that flows to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # Raised for a leaf that autograd.grad is to return, and outside of a backward pass.
        return True

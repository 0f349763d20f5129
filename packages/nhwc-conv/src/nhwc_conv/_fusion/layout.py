"""Whether a whole model would do the same if its input were made channels_last."""

from torch import fx, nn

from gradops_utils._torch_internals import has_hooks
from gradops_utils.conv.onednn import overruns_onednn

from .audit import Untraceable
from .chains import is_in_place, is_opaque, name_of
from .classes import is_compiled
from .conditions import Conditions
from .members import is_known
from .tracing import trace

_READ_STRIDES = "view", "view_as", "as_strided", "stride", "is_contiguous", "view_as_complex"
_ALLOCATE = "add", "sub", "mul", "truediv", "cat", "clone", "relu", "interpolate"


def layout_conditions(model: nn.Module, training: bool) -> Conditions:
    """Under which it would. If there are none, `Untraceable` says why."""
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    for path, module in modules.items():
        if has_hooks(module) or is_compiled(module):
            raise Untraceable(f"{path} {'is compiled' if is_compiled(module) else 'has hooks'}")
    inline = {
        p for p, module in modules.items() if type(module) is nn.Identity or not is_known(module)
    }
    try:
        traced = trace(model, inline, training)
    except Untraceable as error:
        raise Untraceable(f"not all of the model could be traced ({error})") from error

    for node in traced.graph.nodes:
        callee = modules[node.target] if node.op == "call_module" else None
        where = traced.callers(node)[-1] if traced.callers(node) else "the model"
        if is_opaque(node, None) or name_of(node) in _READ_STRIDES:
            raise Untraceable(f"{where} calls {name_of(node)}")
        # Whether `reshape` and its kin copy depends on the layout, and the input would be a copy.
        changes = is_in_place(node, callee) and not _is_own(node.all_input_nodes[0], modules)
        if changes or "out" in node.kwargs:
            raise Untraceable(f"{where} changes in place what may be a view, or the input")
        if _may_overrun_onednn(node, modules.get(where) if callee is None else callee):
            layer = where if callee is None else node.target
            raise Untraceable(
                f"in channels_last on the CPU, torch can get a weight gradient of {layer} wrong"
            )
        if callee is not None:
            traced.conditions.forbid_hooks(node.target, callee)
    return traced.conditions


def _may_overrun_onednn(node: fx.Node, owner: nn.Module | None) -> bool:
    """A fused layer counts too, since it falls back on torch."""
    if isinstance(owner, (nn.Conv2d, nn.ConvTranspose2d)):
        channels = owner.out_channels if owner.transposed else owner.in_channels
        return overruns_onednn(channels // owner.groups, owner.kernel_size, owner.stride)
    if name_of(node) not in ("conv2d", "conv_transpose2d", "convolution"):
        return False
    # A trace knows no shapes, so the stride must decide.
    stride = node.args[3] if len(node.args) > 3 else node.kwargs.get("stride", 1)
    return stride not in (1, (1, 1), [1, 1])


def _is_own(node: fx.Node, modules: dict[str, nn.Module]) -> bool:
    """Whether its tensor is one that the model allocated, in any layout."""
    callee = modules[str(node.target)] if node.op == "call_module" else None
    family = type(callee).forward.__module__.split(".")[-1] if callee is not None else ""
    if is_in_place(node, callee) or family == "dropout":
        return _is_own(node.all_input_nodes[0], modules)
    return name_of(node) in _ALLOCATE if callee is None else family != "flatten"

"""Finds conv -> norm -> add -> ReLU in a graph. All but the convolution may be missing."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from gradops_utils._torch_internals.dynamo import example_of, guard_on_values
from gradops_utils.arguments import KERNEL_DTYPES

from .._folding import is_off_centre
from .nodes import argument, has_usual_format, name_of, storages, written_by

CONVGRAD = "convgrad.convolution.default"
CONVOLUTIONS = {CONVGRAD, *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}

ADDS, _RELUS = ("add", "add_", "iadd"), ("relu", "relu_")
_ARITHMETIC = {
    **dict.fromkeys(ADDS, "add"),
    **dict.fromkeys(("sub", "sub_", "isub"), "sub"),
    **dict.fromkeys(("mul", "mul_", "imul"), "mul"),
    **dict.fromkeys(("div", "div_", "truediv", "itruediv"), "div"),
}
_NORM_STATE = "running_mean", "running_var", "weight", "bias"
_BUILTIN_NORM_STATE = "weight", "bias", "running_mean", "running_var"  # `torch.batch_norm`'s order.


@dataclass
class Chain:
    nodes: list[Node]
    """The chain's nodes, starting with the convolution."""

    is_batched_2d: bool
    norm: list[tuple[Any, ...]] = field(default_factory=list)
    """Steps that act on each channel alone, as `fold_steps` takes them."""

    residual: Node | None = None
    relu: bool = False
    obstacle: str | None = None
    """What cut the chain short, if there was more to fuse."""

    def __str__(self) -> str:
        steps = {"conv": True, "norm": self.norm, "add": self.residual, "relu": self.relu}
        return " -> ".join(step for step, is_present in steps.items() if is_present)


def find_chains(graph: Graph, is_cut: bool) -> list[Chain]:
    """Finds a chain for each convolution. An add joins only the first chain that reaches it.

    A graph `is_cut` if it ends at a graph break.
    """
    chains, taken = list[Chain](), set[Node]()
    for node in graph.nodes:
        if name_of(node) in CONVOLUTIONS:
            output, weight = example_of(node), example_of(argument(node, 1, "weight"))
            is_batched_2d = output.dim() == weight.dim() == 4 and output.dtype in KERNEL_DTYPES
            chain = Chain([node], is_batched_2d)
            chains.append(chain)
            if not chain.is_batched_2d:
                chain.obstacle = "it is not a batched 2-D convolution of real numbers"
            elif "transpose" in name_of(node):
                chain.obstacle = "it is transposed"
            while chain.obstacle is None and not chain.relu and _extend(chain, taken):
                taken.add(chain.nodes[-1])
            if _loses_precision(chain):
                taken.difference_update(chain.nodes)
                chains[-1] = Chain(
                    [node], True, obstacle="its norm gives a wider dtype, which is used"
                )
            elif (
                is_cut and len(chain.nodes) == 1 and all(user.op == "output" for user in node.users)
            ):
                chain.obstacle = "a graph break follows it"
    return chains


def _loses_precision(chain: Chain) -> bool:
    """Whether a float32 norm promotes under autocast, and a user reads the wider result."""
    dtype, last = example_of(chain.nodes[0]).dtype, chain.nodes[-1]
    rounds = (
        name_of(u) in (*CONVOLUTIONS, "to") and example_of(u).dtype == dtype for u in last.users
    )
    return example_of(last).dtype != dtype and not all(rounds)


def _extend(chain: Chain, taken: set[Node]) -> bool:
    last = chain.nodes[-1]
    longer = [each for user in last.users if user not in taken and (each := _joined(chain, user))]
    if not longer:
        return False
    step = longer[0]
    if len(last.users) > 1:
        # An add that also reads this output is a shortcut, and not a missed step.
        is_missed = any(each.residual is chain.residual for each in longer)
        chain.obstacle = "its output is also used elsewhere, as by a hook" if is_missed else None
    elif step.obstacle is not None:
        chain.obstacle = step.obstacle
    elif len(step.norm) > len(chain.norm) and _gradient_cancels(step):
        chain.obstacle = "its norm's mean dwarfs the deviation, which would blur a gradient"
    elif operands_may_change(step.nodes):
        chain.obstacle = "what it reads may change in place before the next step"
    else:
        vars(chain).update(vars(step))
        return True
    return False


def _gradient_cancels(chain: Chain) -> bool:
    """Whether a trained factor's gradient could cancel, as a difference of two large sums.

    Once folded, it is a sum over the convolution less a sum over the norm's mean.
    """
    centres, trained = [], 0
    for kind, first, *rest in chain.norm:
        factor = first if kind in ("mul", "div") else None
        if kind == "norm":
            variance, factor, _, eps = rest
            centres.append((eps, [first, variance]))
        if factor is not None and example_of(factor).requires_grad:
            trained = len(centres)
    return example_of(chain.nodes[-1]).requires_grad and any(
        guard_on_values(partial(is_off_centre, eps), statistics) is not False
        for eps, statistics in centres[:trained]
    )


def _joined(chain: Chain, node: Node) -> Chain | None:
    """The chain extended by `node`, or None if the node is no step of a chain."""
    last, name = chain.nodes[-1], name_of(node)
    longer = Chain([*chain.nodes, node], True, list(chain.norm), chain.residual)
    if name in _RELUS:
        longer.relu = True
    elif chain.residual is not None:
        return None
    elif name == "batch_norm" and argument(node, 0, "input") is last:
        state = norm_state(node)
        longer.norm.append(("norm", *state, argument(node, 7, "eps", 1e-5)))
        if argument(node, 5, "training"):
            fault = "has no running statistics" if state[0] is None else "is in training mode"
            longer.obstacle = f"its norm {fault}"
        elif not is_flat(state):
            longer.obstacle = "its norm's state is not one-dimensional"
    elif (other := other_operand(node, last)) is None:
        return None
    elif _has_shape(example_of(other), [1, example_of(last).shape[1], 1, 1]):
        longer.norm.append((_ARITHMETIC[name], other))
    elif name in ADDS and is_alike(example_of(other), example_of(chain.nodes[0]), example_of(last)):
        longer.residual = other
    else:
        return None
    return longer


def norm_state(node: Node) -> list[Any]:
    """A batch norm's running mean, running variance, weight and bias."""
    order = _NORM_STATE if inspect.isfunction(node.target) else _BUILTIN_NORM_STATE
    return [argument(node, 1 + order.index(key), key) for key in _NORM_STATE]


def is_flat(state: list[Any]) -> bool:
    return all(each is None or example_of(each).dim() == 1 for each in state)


def other_operand(node: Node, last: Node) -> Node | None:
    """If the node adds, subtracts, multiplies or divides `last` by another tensor: that tensor."""
    name, operands = name_of(node), node.all_input_nodes
    if name not in _ARITHMETIC or node.kwargs or not len(node.args) == len(operands) == 2:
        return None
    is_first = operands[0] is last
    other = operands[1] if is_first else operands[0]
    value, own = example_of(other), example_of(last)
    is_real = isinstance(value, Tensor) and value.is_floating_point() and value.device == own.device
    fits = is_real and value.itemsize <= max(own.itemsize, 4) and has_usual_format(node)
    commutes = name in ("add", "mul") and example_of(node) is not value
    return other if fits and (is_first or commutes) else None


def _has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    own = [*[1] * (4 - tensor.dim()), *tensor.shape]
    return len(own) == 4 and all(guard_or_false(a == b) for a, b in zip(own, shape, strict=True))


def is_alike(residual: Tensor, conv: Tensor, last: Tensor) -> bool:
    """Whether adding the residual neither broadcasts nor promotes."""
    is_unpromoted = residual.dtype == conv.dtype == last.dtype
    return is_unpromoted and residual.dim() == 4 and _has_shape(residual, conv.shape)


def operands_may_change(steps: list[Node]) -> bool:
    """Whether an operand may change in place before the last step, where the fused call runs."""
    read, node = set[int](), steps[0]
    while node is not steps[-1]:
        tensors = node.all_input_nodes if node in steps else written_by(node)
        if tensors is None:
            return True
        if node in steps:
            read |= storages(tensors)
        elif read & storages(tensors):
            return True
        node = node.next
    return False

"""A cell's `forward`: on our CPU kernels where they are faster, and otherwise torch's."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn, squeeze_copy
from torch.compiler import is_dynamo_compiling

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import any_requires_grad, is_plain_eager
from gradops_utils._torch_internals import recurrent as internals
from gradops_utils.conversion import was_set
from gradops_utils.plans import cached

from . import _cpu_routes, _inference, _ops
from ._call import State
from ._checks import weight_shapes
from ._stack import Setup

STOCK: tuple[Any, ...] = nn.LSTMCell, nn.GRUCell, nn.RNNCell

_UNPATCHED = {
    kind.forward: name
    for kind, name in zip(STOCK, ("LSTM", "GRU", "RNN"), strict=True)
    if getattr(kind.forward, "__globals__", None) is vars(nn.modules.rnn)
}
_OP_NAMES = {name: f"{name.lower()}_cell" for name in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")}
_RNNS = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}


class Subclassed:
    """Marks a user's subclass of our classes, which has `forward` in the place of torch's."""


def stock_of(module: object) -> Any:
    """Which of torch's cells the module is, or None."""
    return next((kind for kind in STOCK if isinstance(module, kind)), None)


def is_ours(module: object) -> bool:
    return isinstance(module, Subclassed) or (isinstance(module, STOCK) and was_set(module))


def forward(self: Any, input: Tensor, hx: State | None = None) -> Any:
    """The next state, as in torch."""
    theirs = (stock_of(self) if isinstance(self, Subclassed) else type(self)).forward
    cell: Any = None if is_dynamo_compiling() else _UNPATCHED.get(theirs)
    cell = _RNNS.get(self.nonlinearity) if cell == "RNN" else cell
    weights: Any = cell and _OP_NAMES[cell] not in internals.PATCHED_OPS and _weights_of(self)
    tensors = weights and _inference.operands(input, hx, weights, cell)
    if tensors and is_grad_enabled() and any_requires_grad(*tensors):
        state = _record(tensors, cell)
    else:
        state = tensors and _infer(tensors, weights, cell)
    if state:
        return tuple(state) if cell == "LSTM" else state[0]
    return theirs(self, input) if hx is None else theirs(self, input, hx)


def _infer(tensors: Tensors, weights: Tensors, cell: str) -> Tensors | None:
    if _cpu_routes.has_large_bfloat16_products(tensors[0], weights):
        return None
    try:
        return _inference.cell(*tensors[:3], weights, cell)
    except RuntimeError:  # Torch raises its own error, or takes an odd call, as with no inputs.
        return None


def _record(tensors: Tensors, cell: str) -> Tensors | None:
    """Runs the step as a sequence of one, or returns None to leave it to torch."""
    input, h, c, *weights = tensors
    if _cpu_routes.prefers_torch_to_train_cell(input, weights) or not is_plain_eager(tensors):
        return None
    plan = _plan(tensors, cell)
    if not plan.options:
        return None
    if h is None:
        h = input.new_zeros(input.shape[0], weights[1].shape[1])
        c = h if cell == "LSTM" else None
    steps = input.unsqueeze(0), h.unsqueeze(0), None if c is None else c.unsqueeze(0)
    _, h, c, _ = _ops.recurrence.run(plan, *steps, None, None, None, *weights)
    # They are copies, since truncated backpropagation may call `detach_`, which a view refuses.
    return (squeeze_copy(h, 0), squeeze_copy(c, 0)) if cell == "LSTM" else (squeeze_copy(h, 0),)


@cached
def _plan(tensors: Tensors, cell: str) -> Plan:
    """It has no options unless the tensors make a well-formed step."""
    input, h, c, *weights = tensors
    (batch, inputs), hidden = input.shape, weights[1].shape[-1]
    shapes: list[tuple[int, ...]] = [(batch, hidden)] * 2
    shapes += weight_shapes(cell, inputs, hidden, hidden, 1, 1, len(weights) > 2).values()
    is_sound = all(
        each is None or (each.shape, each.dtype, each.device) == (shape, input.dtype, input.device)
        for each, shape in zip((h, c, *weights), shapes, strict=True)
    )
    return (
        Plan(Setup(cell, False, "native"), True, True) if is_sound and inputs * hidden else Plan()
    )


def _weights_of(module: Any) -> list[Tensor] | None:
    """None unless all are stored as they are. A parametrization may count each read."""
    stored = module._parameters
    if not module.__dict__.keys().isdisjoint(stored):
        return None
    try:
        weights = [stored["weight_ih"], stored["weight_hh"], stored["bias_ih"], stored["bias_hh"]]
    except KeyError:
        return None
    if weights[2] is None or weights[3] is None:
        return weights[:2] if weights[2] is weights[3] else None
    return weights

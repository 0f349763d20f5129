"""Turns a module's call into a stack, and its results back. Dynamo can trace it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradops_utils import Plan, Tensors, routes
from gradops_utils._torch_internals import any_requires_grad, is_observed, is_transformed

from . import _cpu_routes, _fallback, _lowering, _ops, _plan
from ._checks import as_flags
from ._errors import NotAPairError, NotATensorError
from ._packing import to_device
from ._passes import join_layers
from ._routing import pin
from ._stack import Setup, Stack, Values

Sequences = Tensor | PackedSequence
State = Tensor | tuple[Tensor, Tensor]


class Call:
    """One call of `module`, which has an `RNNBase`'s attributes, and these weights in order."""

    def __init__(
        self, module: Any, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
    ) -> None:
        self.dropout: float = module.dropout if module.training else 0.0
        self.weights, self._cell = weights, module.mode
        self._bidirectional, self._layers = bool(module.bidirectional), module.num_layers
        self.packed = input if isinstance(input, PackedSequence) else None
        h, c = (None, None) if hx is None else self._split(hx, "hx", ("h_0", "c_0"))
        if hx is not None and (h is None or (self._cell == "LSTM" and c is None)):
            raise NotATensorError("hx must hold tensors, but holds None")
        batch_sizes = batch = None
        if self.packed is not None:
            input, batch_sizes, batch = input.data, input.batch_sizes, _batch_of(input, h)
        if lengths is not None and not isinstance(lengths, Tensor):
            lengths = torch.as_tensor(lengths, device="cpu")
            lengths = lengths if lengths.numel() else lengths.long()

        tensors: Tensors = input, h, c, lengths, batch_sizes, resets, *weights
        sizes = module.input_size, module.hidden_size, module.proj_size or module.hidden_size
        layers = self._cell, sizes, self._layers, self._bidirectional, module.bias
        self.plan = plan = _plan.call(tensors, *layers, module.batch_first, batch, module.engine)
        self.dtypes = (
            input.dtype,
            (input if h is None else h).dtype,
            (input if c is None else c).dtype,
        )
        """The dtypes of the input and the state, before autocast."""

        input, h, c, lengths, _, resets, *weights = plan.cast(tensors) if plan.casts else tensors
        if plan.is_batch_first:
            input = input.transpose(0, 1)
        elif plan.is_unbatched:
            input = input.unsqueeze(1)
        if hx is None:
            h = input.new_zeros(plan.state_shapes[0])
            if self._cell == "LSTM":
                c = input.new_zeros(plan.state_shapes[1]) if module.proj_size else h
        elif plan.is_unbatched or self.packed is not None:
            h, c = self._batched(h), self._batched(c)
        if lengths is not None:
            lengths = lengths.reshape(-1).to("cpu" if lengths.is_cpu else input.device)
        if resets is not None:
            resets = resets if resets.dtype == torch.bool else as_flags(resets, plan.is_direct)
            resets = to_device(self._time_first(resets), input)
        self._tensors: Tensors = input, h, c, lengths, batch_sizes, resets, *weights
        keeps = plan.is_direct and torch.is_grad_enabled() and any_requires_grad(*self._tensors)
        self.engine, self._whole = plan.routes.get(keeps) or self._route(module.engine, keeps)
        self._prefers_torch = plan.prefers_torch[keeps]

    @property
    def stack(self) -> Stack:
        return Stack.of(self._tensors, Setup(self._cell, self._bidirectional, "auto"))

    def run(self) -> tuple[Any, Any]:
        """Returns the output and the final state, as a module's forward does."""
        if self._tensors[0].is_complex():
            results = self.in_segments(_fallback.results, F.dropout)
        elif self._prefers_torch:
            results = _lowering.torchs_op(self.stack, self._layers, self.dropout)
        elif self._whole and (self._layers == 1 or not self.dropout):
            output, h, c, _ = _ops.recurrence.run(self._whole, *self._tensors)
            return self.give(output, h, c)
        else:
            results = self.in_segments(lambda stack: _ops.recur(stack, self.engine), F.dropout)
        return self.give(*results)

    def lowered(self, recur: Callable[[Stack], Values]) -> tuple[Any, Any]:
        """As `run`, but `recur` computes each layer."""
        return self.give(*_in_segments(self.stack, "native", self.dropout, recur, F.dropout))

    def in_segments(
        self, recur: Callable[[Stack], Values], drop: Callable[[Tensor, float], Tensor]
    ) -> Values:
        return _in_segments(self.stack, self.engine, self.dropout, recur, drop)

    def give(self, sequences: Any, h: Any, c: Any) -> tuple[Any, Any]:
        """The sequences and the state, in the forms of the input and of `hx`."""
        is_lstm = self._cell == "LSTM"
        if self.packed is not None:
            _, batch_sizes, sorted_indices, unsorted_indices = self.packed
            sequences = PackedSequence(sequences, batch_sizes, sorted_indices, unsorted_indices)
            h, c = self.unsorted(h, 1), self.unsorted(c, 1) if is_lstm else None
        elif self.plan.is_unbatched:
            sequences, h, c = sequences.squeeze(1), h.squeeze(1), c.squeeze(1) if is_lstm else None
        elif self.plan.is_batch_first:
            sequences = sequences.transpose(0, 1)
        return sequences, (h, c) if is_lstm else h

    def unsorted(self, tensor: Tensor, dim: int) -> Tensor:
        """Puts the tensor's batch back in the caller's order."""
        order = None if self.packed is None else self.packed.unsorted_indices
        return tensor if order is None else tensor.index_select(dim, order)

    def take_gradients(self, grad_output: Any, grad_state: Any) -> Values:
        """Checks the results' gradients, and lays them out as a stack's. Each may be None."""
        stack, names = self.stack, ("grad_h", "grad_c")
        given = (None, None) if grad_state is None else self._split(grad_state, "grad_state", names)
        if self.packed is not None and isinstance(grad_output, PackedSequence):
            is_alike = _are_same(grad_output.batch_sizes, self.packed.batch_sizes)
            if not (is_alike and _are_same(grad_output.sorted_indices, self.packed.sorted_indices)):
                raise ValueError("grad_output must be packed like the output, in the same order")
            grad_output = grad_output.data
        # Cast as autograd would, since the forward pass may have been under autocast.
        grad_output, *state = (
            grad.to(stack.input.dtype)
            if torch.is_tensor(grad) and grad.is_floating_point()
            else grad
            for grad in (grad_output, *given)
        )
        _plan.check_state(self.plan, state, names, stack.input)
        if grad_output is not None:
            steps, *rest = stack.output_shape
            shape = steps, *rest[self.plan.is_unbatched :]
            shape = (rest[0], steps, rest[1]) if self.plan.is_batch_first else shape
            _plan.check_operand(grad_output, "grad_output", shape, stack.input)
            grad_output = self._time_first(grad_output)
        return Values(grad_output, *map(self._batched, state))

    def _route(self, engine: str, keeps: bool) -> tuple[str, Plan | None]:
        """Picks the engine, and for an eager call that can be one op also makes its plan."""
        setup, whole = Setup(self._cell, self._bidirectional, pin(engine, self.stack)), None
        is_real = self.plan.is_direct or not (is_transformed() or is_observed())
        if is_real and routes.policy and engine == "auto" and not self._tensors[0].is_complex():
            options = setup._replace(engine=engine), self.dropout
            routes.policy.observe(options, partial(_trial, *options), *self._tensors)
        if self.plan.is_direct and (self._layers == 1 or setup.engine == "cudnn"):
            whole = Plan(setup, keeps, True)
            whole.is_direct = True
        may_leave = self.plan.is_direct and engine == "auto"
        self.plan.prefers_torch[keeps] = may_leave and _cpu_routes.prefers_torch(self.stack, keeps)
        self.plan.routes[keeps] = setup.engine, whole
        return setup.engine, whole

    def _split(self, state: object, name: str, names: Sequence[str]) -> tuple[Any, Any]:
        if self._cell != "LSTM":
            return state, None
        if not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise NotAPairError(
                f"{name} must be a pair ({', '.join(names)}), but is a {type(state).__name__}"
            )
        return state[0], state[1]

    def _batched(self, state: Tensor | None) -> Tensor | None:
        """Gives a state a batch dimension, or puts it in the order of the packed sequences."""
        order = None if self.packed is None else self.packed.sorted_indices
        if state is not None and order is not None:
            return state.index_select(1, order)
        return state.unsqueeze(1) if state is not None and self.plan.is_unbatched else state

    def _time_first(self, tensor: Tensor) -> Tensor:
        if self.plan.is_unbatched:
            return tensor.unsqueeze(1)
        return tensor.transpose(0, 1) if self.plan.is_batch_first else tensor


def _in_segments(
    stack: Stack,
    engine: str,
    dropout: float,
    recur: Callable[[Stack], Values],
    drop: Callable[[Tensor, float], Tensor],
) -> Values:
    """Runs the layers one by one. cuDNN overlaps them, so without dropout it gets them all."""
    if stack.layers == 1 or (engine == "cudnn" and not dropout):
        return recur(stack)
    sequences, finals = stack.input, []
    for index in range(stack.layers):
        if index and dropout:
            sequences = drop(sequences, dropout)
        sequences, h, c = recur(stack.layer(index, sequences))
        finals.append(Values(None, h, c))
    return join_layers(sequences, finals)


def _trial(setup: Setup, dropout: float, *tensors: Tensor | None) -> Values:
    """A call for tuning to time. It draws no masks, which cost every engine the same."""
    stack = Stack.of(tensors, setup)
    engine = pin(setup.engine, stack)
    return _in_segments(stack, engine, dropout, partial(_ops.recur, engine=engine), lambda x, _: x)


def _batch_of(packed: PackedSequence, h: object) -> Any:
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    # Reading the sizes would end a compiled graph. The op checks this against them.
    if torch.compiler.is_compiling() and isinstance(h, Tensor) and h.dim() == 3:
        return h.shape[1]
    return packed.batch_sizes[0].item()


def _are_same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second))

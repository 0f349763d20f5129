"""A module's call, checked and turned into a stack, and the way back. Dynamo can trace it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradops_utils.arguments import alike, autocast, check_dense, check_same_device, check_tensor

from . import _ops, _portable
from ._checks import check_shape, weight_shapes
from ._dispatch import join_layers
from ._packing import to_device
from ._routing import settle
from ._stack import Stack, Values

Sequences = Tensor | PackedSequence
State = Tensor | tuple[Tensor, Tensor]

_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


class Call:
    """`module` has the attributes of a `torch.nn.RNNBase`, and `weights` are its own, in order."""

    def __init__(
        self, module: Any, weights: Sequence[Tensor], input: Any, hx: Any, lengths: Any, resets: Any
    ) -> None:
        self.dropout: float = module.dropout if module.training else 0.0
        self.weights = weights
        self.packed = input if isinstance(input, PackedSequence) else None
        data = input if self.packed is None else input.data
        _check_input(module, data, self.packed is not None)
        self.is_unbatched = self.packed is None and data.dim() == 2
        self._is_batch_first = module.batch_first and data.dim() == 3
        self._is_lstm = module.mode == "LSTM"

        given, data = data, self._time_first(autocast(data))
        directions = 2 if module.bidirectional else 1
        sizes = module.hidden_size, module.proj_size or module.hidden_size
        shapes = weight_shapes(
            module.mode, module.input_size, *sizes, module.num_layers, directions, module.bias
        )
        named = zip(weights, module._flat_weights_names, shapes, strict=True)
        cast = [_checked(weight, name, shape, data) for weight, name, shape in named]

        leading = module.num_layers * directions, self._batch(data, hx)
        self._state_shapes = (*leading, sizes[1]), (*leading, sizes[0])
        h, c = self.take_state(hx, "hx", ("h_0", "c_0"), data)
        if hx is None:
            h = data.new_zeros(self._state_shapes[0])
            c = data.new_zeros(self._state_shapes[1]) if self._is_lstm else None
        elif h is None or (self._is_lstm and c is None):
            raise TypeError("hx must hold tensors, but holds None")
        states = [given, given] if hx is None else hx if self._is_lstm else [hx, hx]
        self.dtypes = given.dtype, states[0].dtype, states[1].dtype
        """Of the input and the state, before autocast."""

        if self.packed is not None and (lengths is not None or resets is not None):
            raise ValueError(
                "lengths and resets are for padded input, but input is a PackedSequence"
            )
        if resets is not None and module.bidirectional:
            raise ValueError("resets are for one direction, but the module is bidirectional")
        batch_sizes = None if self.packed is None else input.batch_sizes
        steps = self._take_lengths(lengths, data), batch_sizes, self._take_resets(resets, data)
        self.stack = Stack(data, h, c, *steps, cast, module.mode, bool(module.bidirectional))
        self.engine = settle(module.engine, self.stack)

    def run(self) -> tuple[Any, Any]:
        """As a module's forward does."""
        if self.stack.input.is_complex():
            results = self.in_segments(_portable.results, F.dropout)
        else:
            results = self.in_segments(lambda stack: _ops.recur(stack, self.engine), F.dropout)
        return self.give(results)

    def in_segments(
        self, recur: Callable[[Stack], Values], drop: Callable[[Tensor, float], Tensor]
    ) -> Values:
        """cuDNN overlaps layers, so it gets them all, unless there is dropout between them."""
        stack = self.stack
        if stack.layers == 1 or (self.engine == "cudnn" and not self.dropout):
            return recur(stack)
        sequences, finals = stack.input, []
        for index in range(stack.layers):
            if index and self.dropout:
                sequences = drop(sequences, self.dropout)
            sequences, h, c = recur(stack.layer(index, sequences))
            finals.append(Values(None, h, c))
        return join_layers(sequences, finals)

    def give(self, values: Values) -> tuple[Any, Any]:
        """The sequences and the state, in the forms of the input and of `hx`."""
        sequences, h, c = values
        if self.packed is not None:
            packed = self.packed
            sequences = PackedSequence(
                sequences, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices
            )
        elif self.is_unbatched:
            sequences = sequences.squeeze(1)
        elif self._is_batch_first:
            sequences = sequences.transpose(0, 1)
        states = [self.unsorted(state, 1) for state in ([h, c] if self._is_lstm else [h])]
        states = [state.squeeze(1) if self.is_unbatched else state for state in states]
        return sequences, (states[0], states[1]) if self._is_lstm else states[0]

    def unsorted(self, tensor: Tensor, dim: int) -> Tensor:
        """With its batch back in the caller's order."""
        order = None if self.packed is None else self.packed.unsorted_indices
        return tensor if order is None else tensor.index_select(dim, order)

    def take_grad_output(self, grad: Any) -> Tensor | None:
        if grad is None:
            return None
        if self.packed is not None and isinstance(grad, PackedSequence):
            pairs = (
                (grad.batch_sizes, self.packed.batch_sizes),
                (grad.sorted_indices, self.packed.sorted_indices),
            )
            if not all(_are_same(*pair) for pair in pairs):
                raise ValueError("grad_output must be packed like the output, in the same order")
            grad = grad.data
        steps, *rest = self.stack.output_shape
        shape = (
            (rest[0], steps, rest[1])
            if self._is_batch_first
            else (steps, *rest[self.is_unbatched :])
        )
        return self._time_first(_checked(self._cast(grad), "grad_output", shape, self.stack.input))

    def take_state(
        self, state: Any, name: str, names: Sequence[str], like: Tensor
    ) -> tuple[Any, Any]:
        """h and c as a stack has them, or None."""
        if state is None:
            return None, None
        if self._is_lstm and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise TypeError(
                f"{name} must be a pair ({', '.join(names)}), but is a {type(state).__name__}"
            )
        order = None if self.packed is None else self.packed.sorted_indices
        taken: list[Any] = [None, None]
        for index, part in enumerate(state if self._is_lstm else [state]):
            if part is not None:
                layers, batch, features = self._state_shapes[index]
                shape = (layers, features) if self.is_unbatched else (layers, batch, features)
                part = _checked(
                    part if name == "hx" else self._cast(part), names[index], shape, like
                )
                part = part.unsqueeze(1) if self.is_unbatched else part
                taken[index] = part if order is None else part.index_select(1, order)
        return taken[0], taken[1]

    def _cast(self, grad: Any) -> Any:
        """As autograd would. The forward pass may have been under autocast."""
        is_real = isinstance(grad, Tensor) and grad.is_floating_point()
        return grad.to(self.stack.input.dtype) if is_real else grad

    def _time_first(self, tensor: Tensor) -> Tensor:
        if self.is_unbatched:
            return tensor.unsqueeze(1)
        return tensor.transpose(0, 1) if self._is_batch_first else tensor

    def _batch(self, data: Tensor, hx: Any) -> int:
        if self.packed is None:
            return data.shape[1]
        if self.packed.sorted_indices is not None:
            return self.packed.sorted_indices.shape[0]
        h = hx[0] if isinstance(hx, (tuple, list)) and hx else hx
        # Reading the sizes would end a compiled graph. The op checks this against them.
        if torch.compiler.is_compiling() and isinstance(h, Tensor) and h.dim() == 3:
            return h.shape[1]
        return self.packed.batch_sizes[0].item()  # type: ignore[return-value]

    def _take_lengths(self, lengths: Any, data: Tensor) -> Tensor | None:
        if lengths is None:
            return None
        if not isinstance(lengths, Tensor):
            lengths = torch.as_tensor(lengths, device="cpu")
            lengths = lengths if lengths.numel() else lengths.long()
        check_dense(lengths, "lengths")
        if lengths.dtype not in _INTEGERS:
            raise TypeError(f"lengths must be integers, but is {lengths.dtype}")
        lengths = lengths.unsqueeze(0) if self.is_unbatched and lengths.dim() == 0 else lengths
        check_shape(lengths, "lengths", (data.shape[1],))
        return lengths.to("cpu" if lengths.is_cpu else data.device, torch.int64)

    def _take_resets(self, resets: Any, data: Tensor) -> Tensor | None:
        if resets is None:
            return None
        check_dense(resets, "resets")
        if resets.dtype != torch.bool:
            raise TypeError(f"resets must be torch.bool, but is {resets.dtype}")
        steps, batch = data.shape[:2]
        shape = (
            (steps,)
            if self.is_unbatched
            else (batch, steps)
            if self._is_batch_first
            else (steps, batch)
        )
        check_shape(resets, "resets", shape)
        return to_device(self._time_first(resets), data)


def _check_input(module: Any, input: Any, is_packed: bool) -> None:
    check_dense(input, "input")
    if not input.is_complex():
        check_tensor(input, "input")
    size = module.input_size
    if input.dim() not in ((2,) if is_packed else (2, 3)) or input.shape[-1] != size:
        forms = (
            f"(N, {size})"
            if is_packed
            else f"({'B, T' if module.batch_first else 'T, B'}, {size}) or (T, {size})"
        )
        raise ValueError(f"input must have shape {forms}, but has shape {tuple(input.shape)}")


def _checked(tensor: Any, name: str, shape: Sequence[int], input: Tensor) -> Tensor:
    """After autocast."""
    check_dense(tensor, name)
    check_shape(tensor, name, shape)
    if tensor.dtype != input.dtype:
        return alike(tensor, name, input, "input")
    check_same_device(tensor, name, input, "input")
    return tensor


def _are_same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second))

"""A backward pass in two stages, outside autograd: for pipelines, and for per-sample gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradops_utils._torch_internals import run_forward_hooks

from ._call import Call, Sequences, State
from ._forward import has_plain_forward, is_ours
from ._recording import Recording
from ._weight_list import weights_of

__all__ = ["Tape", "backward_data", "backward_weight", "forward"]


class Tape:
    """What `forward` keeps for the backward passes. Dropping the tape frees that memory."""

    def __init__(self, recording: Recording | None) -> None:
        self._recording = recording


def forward(
    module: nn.Module,
    input: Sequences,
    hx: State | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    resets: Tensor | None = None,
) -> tuple[Any, Any, Tape]:
    """The module's output and final state, which autograd knows nothing of, and a tape."""
    if not is_ours(module):
        raise TypeError(
            f"module must be an LSTM, GRU or RNN of cudnn_rnn, but is a {type(module).__module__}."
            f"{type(module).__name__}. cudnn_rnn.convert makes one of torch's into one."
        )
    if not has_plain_forward(module) or run_forward_hooks(module, (input,)):
        raise TypeError(
            "module has its own or a patched forward, or a hook that replaces its input"
        )
    keeps = torch.is_grad_enabled()
    recording = Recording(module, Call(module, weights_of(module), input, hx, lengths, resets))
    output, state = recording.call.give(*recording.forward(keeps))
    if run_forward_hooks(module, (input,), (output, state)):
        raise TypeError("module has a hook that replaces its output, which the tape cannot follow")
    return output, state, Tape(recording if keeps else None)


def backward_data(
    tape: Tape,
    grad_output: Sequences | None,
    grad_state: Tensor | Sequence[Tensor | None] | None = None,
) -> tuple[Any, Any]:
    """The gradients of the input and the initial state. None stands for zeros, in a pair too."""
    recording = _open(tape)
    call = recording.call
    with torch.no_grad():
        grads = recording.backward_data(call.take_gradients(grad_output, grad_state))
        pairs = zip(grads, call.dtypes, strict=True)
        return call.give(*(grad if grad is None else grad.to(dtype) for grad, dtype in pairs))


def backward_weight(tape: Tape, *, per_sample: bool = False) -> dict[str, Tensor]:
    """The gradient of each trainable Parameter, by its name. If per sample, with a leading B."""
    recording = _open(tape)
    return recording.by_parameter(recording.backward_weight(per_sample), per_sample)


def _open(tape: object) -> Recording:
    if not isinstance(tape, Tape):
        raise TypeError(f"tape must be the Tape that forward gave, but is a {type(tape).__name__}")
    if tape._recording is None:
        raise RuntimeError("the tape was made with gradients off, so it holds nothing")
    return tape._recording

"""A batch norm's running statistics, as torch keeps them."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_checkpointing, is_plain_eager
from gradops_utils.errors import ArgumentTypeError

from .ops import norm


def batch_norm(plan: Plan, tensors: Tensors, momentum: float | Tensor) -> Tensors:
    """Runs the op, and in training updates the last two tensors. Returns all the op's results."""
    x, weight, bias, residual, running_mean, running_var = tensors
    if plan.options[0].statistics == "given" or running_mean is None:
        return norm.run(plan, *tensors)
    if type(momentum) is not float:
        check_momentum(momentum)
    y, mean, variance = norm.run(plan, x, weight, bias, residual, None, None)
    if (count := x.shape[0] * x.shape[1] * x.shape[2]) > 0:
        update((running_mean, running_var), (mean, variance), count, momentum)
    if y.requires_grad and not is_dynamo_compiling() and is_checkpointing():
        # A checkpoint's replay stops at the last tensor that is saved. In torch that follows the
        # update, which the replay therefore repeats. So one more is saved here.
        torch.empty(0, device="cpu", requires_grad=True).exp()
    return y, mean, variance


def check_momentum(momentum: object) -> None:
    is_scalar = isinstance(momentum, Tensor) and momentum.dim() == 0 and not momentum.requires_grad
    if not (is_scalar or isinstance(momentum, (int, float, torch.SymFloat))):
        raise ArgumentTypeError(f"momentum must be a number, but is {momentum!r}")


def update(
    running: Tensors,
    batch: Tensors,
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Moves the running mean and variance towards those of `count` values, rounding once."""
    if isinstance(momentum, Tensor):
        momentum = momentum.to(batch[0].dtype)
    factors, is_plain = (momentum, momentum * count / (count - 1)), is_plain_eager(running)
    for old, new, factor in zip(running, batch, factors, strict=True):
        # Like torch's own update, this must not count as a change to a saved tensor.
        target = old.data if is_plain else old
        if is_plain and not isinstance(momentum, Tensor):
            torch.add(new[0] * factor, target, alpha=1 - momentum, out=target)
        else:
            target.copy_(new[0] * factor + target.to(new.dtype) * (1 - momentum))

"""A batch norm's running statistics, as torch keeps them."""

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils._torch_internals import is_plain_eager
from gradops_utils.errors import ArgumentTypeError

from .ops import norm


def batch_norm(plan: Plan, tensors: Tensors, momentum: float | Tensor) -> Tensors:
    """Runs the op, and in training updates the last two tensors. Returns all the op's results."""
    x, weight, bias, residual, running_mean, running_var = tensors
    if plan.options[0].statistics == "given":
        return norm.run(plan, *tensors)
    if running_mean is not None and not isinstance(momentum, (int, float, torch.SymFloat, Tensor)):
        raise ArgumentTypeError(f"momentum must be a number, but is {momentum!r}")
    y, mean, variance = norm.run(plan, x, weight, bias, residual, None, None)
    if running_mean is not None and (count := x.shape[0] * x.shape[1] * x.shape[2]) > 0:
        update((running_mean, running_var), (mean, variance), count, momentum)
    return y, mean, variance


def update(
    running: tuple[Tensor, Tensor],
    batch: tuple[Tensor, Tensor],
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Moves the running mean and variance towards those of `count` values, rounding once."""
    factors = momentum, momentum * count / (count - 1)
    is_plain = is_plain_eager(running) and not isinstance(factors[1], Tensor)
    for old, new, factor in zip(running, batch, factors, strict=True):
        if is_plain:
            # Like torch's own update, this must not count as a change to a saved tensor.
            torch.add(new[0] * factor, old, alpha=1 - momentum, out=old.data)  # type: ignore[arg-type]
        else:
            old.copy_(new[0] * factor + old.to(new.dtype) * (1 - momentum))

"""A batch norm whose batch is spread over the processes of a group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradops_utils import Gradients
from gradops_utils.errors import ArgumentValueError

from . import kernels, running
from .formulas import Setup
from .plan import TOO_FEW_VALUES


def norm(
    tensors: tuple[Any, ...], statistics: tuple[Any, Any], momentum: Any, setup: Setup, group: Any
) -> Tensor:
    """`tensors` are x, the weight, the bias and the residual. `statistics` are the running ones."""
    x = tensors[0]
    mean, variance, count = _gather(x.detach(), setup, group)
    if x.is_cpu and count == 1:  # On a GPU, reading the count would synchronise.
        raise ArgumentValueError(f"{TOO_FEW_VALUES}, but all the processes together have 1")
    if statistics[0] is not None:
        running.check_momentum(momentum)
        # Fewer than two values have no unbiased variance, and change nothing.
        momentum = (count > 1).to(count.dtype) * momentum
        running.update(statistics, (mean, variance), count.clamp(min=2), momentum)
    function: Any = _Synchronised
    return function.apply(*tensors, mean, variance, count, setup, group)


def _gather(x: Tensor, setup: Setup, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the count of all the batches, with the same bits everywhere."""
    mean, variance = kernels.moments(x, setup.groups, False)
    own = torch.cat([mean[0], variance[0], mean.new_full((1,), x.shape[:3].numel())])
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    means, variances, counts = torch.stack(parts).split([setup.groups, setup.groups, 1], 1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0, keepdim=True)
    return mean, (shares * (variances + (means - mean).square())).sum(0, keepdim=True), count


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, count, ctx.setup, ctx.group = args
        x, weight, bias, residual, mean, variance = tensors
        addends = (None, None) if ctx.setup.activation == "none" else (bias, residual)
        ctx.save_for_backward(x, weight, *addends, mean, variance, count)
        return kernels.output(tensors, ctx.setup)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        # `once_differentiable` would pass a constant `grad`, and lose the second derivative.
        if torch.is_grad_enabled():
            raise NotImplementedError("SyncBatchNorm has no second derivative across processes")
        *tensors, count = ctx.saved_tensors

        def reduce(own: Tensor) -> Tensor:
            """The kernel divides the sums by this process's count, and not by the group's."""
            sums = own.clone()
            dist.all_reduce(sums, group=ctx.group)
            return sums * (grad.shape[:3].numel() / count.clamp(min=1))

        grads = kernels.gradients(grad, tensors, ctx.needs_input_grad, ctx.setup, reduce)
        return *grads, *[None] * 5

"""A batch norm whose batch is spread over the processes of a group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradops_utils import Gradients

from . import kernels, running
from .formulas import Setup


def norm(
    tensors: tuple[Any, ...], statistics: tuple[Any, Any], momentum: Any, setup: Setup, group: Any
) -> Tensor:
    """`tensors` are x, the weight, the bias and the residual. `statistics` are the running ones."""
    x = tensors[0]
    mean, variance, count = _gather(x.detach(), setup, group)
    if statistics[0] is not None:
        running.update(statistics, (mean, variance), count, momentum)
    function: Any = _Synchronised
    return function.apply(*tensors, mean, variance, count, setup, group)


def _gather(x: Tensor, setup: Setup, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the count of all the batches, with the same bits everywhere."""
    mean, variance = kernels.moments(x, setup.groups, False)
    own = torch.cat([mean, variance, torch.full_like(mean, x.shape[:3].numel())])
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group)
    means, variances, counts = torch.stack(parts).unbind(1)
    count = counts[:, 0].sum()
    shares = counts / count
    mean = (shares * means).sum(0, keepdim=True)
    return mean, (shares * (variances + (means - mean).square())).sum(0, keepdim=True), count


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, count, ctx.setup, ctx.group = args
        ctx.save_for_backward(*tensors, count)
        return kernels.output(tensors, ctx.setup)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *tensors, count = ctx.saved_tensors

        def reduce(own: Tensor) -> Tensor:
            """The kernel divides the sums by this process's count, and not by the group's."""
            sums = own.clone()
            dist.all_reduce(sums, group=ctx.group)
            return sums * (grad.shape[:3].numel() / count)

        grads = kernels.gradients(grad, tensors, ctx.needs_input_grad, ctx.setup, reduce)
        return *grads, *[None] * 5

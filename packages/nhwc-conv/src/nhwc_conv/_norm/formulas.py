"""A norm and its first derivatives in torch's own ops, which give every higher one."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.tensors import channel_sums

from .._activations import activate, times_derivative


class Setup(NamedTuple):
    """The op's options."""

    statistics: str
    """Those of the "batch", those of each "sample", "given" ones, or "none" for no norm at all."""

    groups: int
    eps: float
    activation: str
    negative_slope: float

    @property
    def depends_on_x(self) -> bool:
        return self.statistics in ("batch", "sample")


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_mps else torch.float64


def grouped(x: Tensor, groups: int) -> Tensor:
    # The vmap behind `is_grads_batched` has no rule for `flatten` or `unflatten`.
    return x.reshape(*x.shape[:3], groups, x.shape[3] // max(groups, 1))


def over_groups(statistic: Tensor) -> Tensor:
    """Broadcasts (sets, groups) over `grouped` features."""
    return statistic[:, None, None, :, None]


def averaged_dims(per_sample: bool) -> tuple[int, ...]:
    """Those of `grouped` features."""
    return (1, 2, 4) if per_sample else (0, 1, 2, 4)


class Forward:
    """The forward pass up to the activation, in the accumulator's dtype."""

    def __init__(self, tensors: Tensors, setup: Setup) -> None:
        """`tensors` are x, the weight, the bias, the residual, the mean and the variance."""
        x, self._weight, bias, residual, mean, variance = tensors
        self._setup, self._dtype, self._wide = setup, x.dtype, accumulator_dtype(x)
        self._normalised = x.to(self._wide)
        if setup.statistics != "none":
            # The mean comes off in two steps, so that its rounding leaves nothing behind.
            centre = mean.to(self._wide)
            centred = grouped(self._normalised, setup.groups) - over_groups(centre)
            if setup.depends_on_x:
                centred = centred - self._average(centred)
                variance = self._average(centred.square())
            else:
                centred = centred - over_groups(mean - centre).to(self._wide)
                variance = over_groups(variance)
            self._inverse_deviation = (variance + setup.eps).rsqrt().to(self._wide)
            self._normalised = (centred * self._inverse_deviation).reshape(x.shape)
        self._z = _total(self._weighted(self._normalised), bias, residual)

    def output(self) -> Tensor:
        y = activate(self._z, self._setup.activation, self._setup.negative_slope)
        return y.to(self._dtype)

    def gradients(self, grad_output: Tensor, needs: Needs) -> Gradients:
        """Those of x, the weight, the bias and the residual."""
        dz = self.through_activation(grad_output)
        return (
            self._through_norm(self._weighted(dz)).to(self._dtype) if needs[0] else None,
            channel_sums(dz * self._normalised, (1, 2)) if needs[1] else None,
            channel_sums(dz, (1, 2)) if needs[2] else None,
            dz.to(self._dtype) if needs[3] else None,
        )

    def tangent(self, tangents: Tensors) -> Tensor:
        x, weight, bias, residual = tangents
        terms = (
            None if x is None else self._weighted(self._through_norm(x.to(self._wide))),
            None if weight is None else weight * self._normalised,
        )
        dz = _total(torch.zeros_like(self._z), *terms, bias, residual)
        return self.through_activation(dz).to(self._dtype).contiguous()

    def through_activation(self, factor: Tensor) -> Tensor:
        setup = self._setup
        return times_derivative(
            factor.to(self._wide), self._z, setup.activation, setup.negative_slope
        )

    def _through_norm(self, change: Tensor) -> Tensor:
        """Applies the norm's Jacobian. That is symmetric, so this serves both modes."""
        if self._setup.statistics == "none":
            return change
        change = grouped(change, self._setup.groups)
        if self._setup.depends_on_x:
            normalised = grouped(self._normalised, self._setup.groups)
            change = (
                change - self._average(change) - normalised * self._average(change * normalised)
            )
        return (change * self._inverse_deviation).reshape(self._z.shape)

    def _weighted(self, features: Tensor) -> Tensor:
        return features if self._weight is None else features * self._weight

    def _average(self, features: Tensor) -> Tensor:
        return features.mean(averaged_dims(self._setup.statistics == "sample"), keepdim=True)


def _total(first: Tensor, *others: Tensor | None) -> Tensor:
    return sum((each for each in others if each is not None), first)

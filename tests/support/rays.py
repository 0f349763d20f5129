"""prodgrad's compositing with its three results joined into one, as the contract suite takes it."""

import torch

import prodgrad
from prodgrad import reference


def joined(accumulated, opacity, weights):
    """A row for each ray, or one row for all if they are ragged."""
    if torch.is_autocast_enabled("cpu"):  # Its `cat` refuses the other 16-bit type.
        with torch.autocast("cpu", enabled=False):
            return joined(accumulated, opacity, weights)
    if weights.dim() == opacity.dim():
        return torch.cat([accumulated.flatten(), opacity, weights])
    return torch.cat([accumulated, opacity[..., None], weights], -1)


def composite(values, alphas, offsets=None):
    return joined(*prodgrad.composite(values, alphas, offsets))


def composite_densities(values, densities, deltas, offsets=None):
    return joined(*prodgrad.composite_densities(values, densities, deltas, offsets))


def exact(values, alphas, offsets=None):
    return joined(*reference.composite(values, alphas, offsets))


def exact_densities(values, densities, deltas, offsets=None):
    return joined(*reference.composite_densities(values, densities, deltas, offsets))


def unsigned(values, alphas, offsets=None):
    """The share of light that a sample passes keeps its value, but its slope is +1."""
    kept = (1 - alphas).abs().detach() + (alphas - alphas.detach())
    return joined(*reference._composite(values, alphas, kept, offsets, values.dtype))


def unsigned_densities(values, densities, deltas, offsets=None):
    return unsigned(values, -(-densities * deltas).expm1(), offsets)

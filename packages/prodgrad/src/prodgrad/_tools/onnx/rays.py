"""Compositing in float64, on the cumulative products of `products`."""

from functools import reduce

import torch
from torch import Tensor

from .products import cumprod, segment_cumprod
from .segments import running_counts, segments_of

Results = tuple[Tensor, Tensor, Tensor]


def composite(values: Tensor, alphas: Tensor, offsets: Tensor | None) -> Results:
    dtype, alphas = _promoted(values, alphas), alphas.double()
    return _render(values.double(), alphas, 1 - alphas, offsets, dtype)


def composite_densities(
    values: Tensor, densities: Tensor, deltas: Tensor, offsets: Tensor | None
) -> Results:
    depths = densities.double() * deltas.double()
    kept = (-depths).exp()
    # ONNX has no expm1. Kahan's quotient undoes the rounding of `kept`, which loses faint rays.
    faint = torch.where(kept == 1, depths, (kept - 1) * depths / kept.log())
    alphas = torch.where(depths.abs() < 1, faint, 1 - kept)
    return _render(values.double(), alphas, kept, offsets, _promoted(values, densities, deltas))


def offsets_from_indices(indices: Tensor, count: int) -> Tensor:
    return running_counts(indices.long() + 1, count + 1)


def _render(
    values: Tensor, alphas: Tensor, kept: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Results:
    last = alphas.dim() - 1
    if offsets is None:
        weights = alphas * cumprod(kept, last, True, False, None)
        accumulated, opacity = (weights.unsqueeze(last + 1) * values).sum(last), weights.sum(last)
    else:
        segments = segments_of(alphas, offsets)
        weights = alphas * segment_cumprod(kept, offsets, True, False)
        weights = weights.masked_fill(~segments.is_covered, 0)
        terms = torch.cat([weights[:, None] * values, weights[:, None]], 1)
        # The first and the last sum take the samples that are in no ray.
        sums = terms.new_zeros((offsets.shape[0] + 1, terms.shape[1]))
        sums = sums.scatter_add(0, segments.number[:, None].expand_as(terms), terms)[1:-1]
        accumulated, opacity = sums[:, :-1], sums[:, -1]
    return accumulated.to(dtype), opacity.to(dtype), weights.to(dtype)


def _promoted(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, [each.dtype for each in tensors])

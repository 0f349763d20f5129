"""Forward mode for an op of features, a weight and perhaps a bias."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def jvp_with_bias(
    op: Callable[..., Tensor],
    primals: Sequence[Tensor],
    tangents: Sequence[Any],
    options: Sequence[Any],
) -> Tensor:
    (features, weight, _), (d_features, d_weight, d_bias) = primals, tangents
    if d_weight is None:
        d_features = torch.zeros_like(features) if d_features is None else d_features
        return op(d_features, weight, d_bias, *options)
    tangent = op(features, d_weight, d_bias, *options)
    return tangent if d_features is None else tangent + op(d_features, weight, None, *options)

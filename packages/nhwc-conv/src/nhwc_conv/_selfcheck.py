"""What `python -m gradops_utils` checks: our own kernels, whatever "auto" would choose."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from gradops_utils.selfcheck import Check

from . import functional, reference

_X, _Y, _WEIGHT = (2, 7, 9, 5), (2, 7, 9, 19), (19, 3, 3, 5)


def _small_integers(shape: Sequence[int]) -> Tensor:
    """Draws values whose sums are exact in any dtype, so ReLU masks as in the reference."""
    return torch.randint(-1, 2, tuple(shape)).float()


def _fused(module: ModuleType, *tensors: Tensor, **options: object) -> Tensor:
    *layer, scale, residual = tensors
    return module.conv2d(*layer, scale=scale, residual=residual, activation="relu", **options)


def _batch_norm(module: ModuleType, x: Tensor, *rest: Tensor) -> Tensor:
    *affine, residual = rest
    return module.batch_norm(x, None, None, *affine, True, residual=residual, activation="silu")


def _group_norm(module: ModuleType, x: Tensor, *affine: Tensor) -> Tensor:
    return module.group_norm(x, 3, *affine, activation="gelu")


CHECKS = [
    Check(
        "conv2d",
        partial(functional.conv2d, engine="native"),
        reference.conv2d,
        [(2, 9, 11, 32), (3, 1, 1, 32), (3,)],
    ),
    Check(
        "fused conv2d",
        partial(_fused, functional, engine="native"),
        partial(_fused, reference),
        [_X, _WEIGHT, (19,), (19,), _Y],
        {"padding": 1},
        _small_integers,
    ),
    Check(
        "conv_transpose2d",
        partial(functional.conv_transpose2d, engine="native"),
        reference.conv_transpose2d,
        [_Y, _WEIGHT, (5,)],
        {"stride": 2},
    ),
    Check(
        "batch_norm",
        partial(_batch_norm, functional),
        partial(_batch_norm, reference),
        [_Y, (19,), (19,), _Y],
    ),
    Check(
        "group_norm",
        partial(_group_norm, functional),
        partial(_group_norm, reference),
        [(2, 7, 9, 21), (21,), (21,)],
    ),
]

"""What `python -m gradops_utils` checks."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradops_utils.selfcheck import Check

from . import functional, reference

_LINES, _ROWS, _OFFSETS = (7, 37, 5), (57, 6), torch.tensor([0, 0, 9, 10, 47, 57])


def _near_one(shape: Sequence[int]) -> Tensor:
    return (torch.randn(shape) / 10).exp()


def _check(name: str, *shapes: Sequence[int], **options: object) -> Check:
    ours, defined = getattr(functional, name), getattr(reference, name)
    return Check(name, ours, defined, shapes, options, _near_one)


def _joined(
    function: Callable[..., Sequence[Tensor]], *tensors: Tensor, **options: object
) -> Tensor:
    return torch.cat([each.flatten() for each in function(*tensors, **options)])


def _check_rays(name: str, *shapes: Sequence[int], **options: object) -> Check:
    ours, defined = (partial(_joined, getattr(each, name)) for each in (functional, reference))
    return Check(name, ours, defined, shapes, options, lambda shape: torch.rand(shape) / 4)


CHECKS = [
    _check("prod", _LINES, dim=1),
    _check("cumprod", _LINES, dim=1, exclusive=True),
    _check("leave_one_out", _LINES, dim=2),
    _check("prod_backward", (7, 5), _LINES, dim=1),
    _check("segment_prod", _ROWS, offsets=_OFFSETS),
    _check("segment_cumprod", _ROWS, offsets=_OFFSETS, reverse=True),
    _check("linear_scan", (7, 37, 1), _LINES, dim=1),
    _check("segment_linear_scan", _ROWS, _ROWS, offsets=_OFFSETS, reverse=True),
    _check_rays("composite", _LINES, _LINES[:2]),
    _check_rays("composite_densities", _ROWS, _ROWS[:1], _ROWS[:1], offsets=_OFFSETS),
]

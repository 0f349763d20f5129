"""Checks the arguments of both scans, and plans their call of the op."""

from collections.abc import Sequence
from functools import reduce
from numbers import Complex, Real
from typing import Any

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import KERNEL_DTYPES, check_dense, check_same_device
from gradops_utils.plans import cached, casts

from .._plan import broadcast_shape, check_offsets
from .._scan import HALF_DTYPES, dimension, flag
from .._tools import divertible
from . import complex as complex_
from .ops import recurrence
from .steps import Setup


class ScanPlan(Plan):
    shape: Sequence[int]
    """The result's."""

    initial_shape: Sequence[int]
    dtype: torch.dtype

    def run(self, inputs: Tensor, gates: Any, initial: Any, offsets: Tensor | None) -> Tensor:
        if gates is not None and gates.dim() < len(self.shape):
            gates = gates[(None,) * (len(self.shape) - gates.dim())]
        if initial is not None:
            initial = initial.expand(self.initial_shape)
            initial = initial.unsqueeze(self.options[0].dim) if offsets is None else initial
        if inputs.shape != self.shape:
            inputs = inputs.expand(self.shape)
        if self.dtype.is_complex:
            return self._run_complex(*self.cast((inputs, gates, initial, offsets)))
        return recurrence.run(self, inputs, gates, initial, offsets)

    def _run_complex(self, inputs: Tensor, gates: Any, initial: Any, offsets: Any) -> Tensor:
        gate, dim, reverse = self.options[0]
        if gates is None:
            gates = inputs.new_full([1] * inputs.dim(), gate)
        return complex_.scan(inputs, gates, initial, offsets, complex_.Order(dim, reverse))


def split_gates(gates: Any, inputs: Tensor) -> tuple[Any, float | None]:
    """The tensor of gates, or else None and the one real number that they are."""
    if isinstance(gates, (Real, torch.SymInt, torch.SymFloat)):
        return None, float(gates)
    if isinstance(gates, Complex) and isinstance(inputs, Tensor):
        return torch.full((), complex(gates), dtype=torch.complex128, device=inputs.device), None
    return gates, None


@cached
@divertible
def dense(tensors: Tensors, gate: float | None, dim: int, reverse: bool) -> Plan:
    """`tensors` are the inputs, the gates and the initial state."""
    shape = _checked_shape(tensors, gate)
    dim = dimension(dim, len(shape))
    return _plan(tensors, gate, dim, reverse, shape, (*shape[:dim], *shape[dim + 1 :]))


@cached
@divertible
def segmented(tensors: Tensors, gate: float | None, reverse: bool) -> Plan:
    """`tensors` are those of `dense`, and the offsets."""
    shape, offsets = _checked_shape(tensors[:3], gate), tensors[3]
    check_offsets(offsets, tensors[0], "inputs")
    return _plan(tensors[:3], gate, 0, reverse, shape, (offsets.shape[0] - 1, *shape[1:]))


def _checked_shape(tensors: Tensors, gate: float | None) -> Sequence[int]:
    inputs, gates, initial = tensors
    check_dense(inputs, "inputs")
    if gate is None and not isinstance(gates, Tensor):
        raise TypeError(f"gates must be a tensor or a number, but is a {type(gates).__name__}")
    for name, tensor in ("gates", gates), ("initial", initial):
        if tensor is not None:
            check_dense(tensor, name)
            check_same_device(tensor, name, inputs, "inputs")
    for name, tensor in zip(("inputs", "gates", "initial"), tensors, strict=True):
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()):
            _check_dtype(tensor.dtype, name)
    shape = inputs.shape if gates is None else broadcast_shape(gates.shape, inputs.shape)
    if shape is None:
        raise ValueError(
            f"gates must broadcast against the shape {tuple(inputs.shape)} of inputs, "
            f"but has shape {tuple(gates.shape)}"
        )
    if len(shape) == 0:
        raise ValueError("inputs must have a dimension of steps, but has shape ()")
    return shape


def _plan(
    tensors: Tensors,
    gate: float | None,
    dim: int,
    reverse: bool,
    shape: Sequence[int],
    initial_shape: Sequence[int],
) -> Plan:
    _, gates, initial = tensors
    if initial is not None and broadcast_shape(initial.shape, initial_shape) != initial_shape:
        raise ValueError(
            f"initial must have shape {initial_shape}, or broadcast to it, "
            f"but has shape {tuple(initial.shape)}"
        )
    dtype = _promoted(tensors)
    # Rounding a lone gate such as 0.99 to 16 bits would change the horizon that it stands for.
    stays_wide = gates is not None and dtype in HALF_DTYPES and gates.dtype != dtype
    setup = Setup(1.0 if gate is None else gate, dim, flag(reverse, "reverse"))
    plan = ScanPlan(
        setup, casts=casts(tensors, dtype, torch.float32 if stays_wide else dtype, dtype)
    )
    plan.shape, plan.initial_shape, plan.dtype = shape, initial_shape, dtype
    return plan


def _promoted(tensors: Tensors) -> torch.dtype:
    """The dtype of gates * initial + inputs. As in torch, a 0-d tensor decides only its kind."""
    given = [each for each in tensors if each is not None]
    dtype = reduce(torch.promote_types, [each.dtype for each in given if each.dim() > 0])
    for scalar in (each.dtype for each in given if each.dim() == 0):
        if scalar.is_complex and dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.complex64)
        elif not (dtype.is_complex or dtype.is_floating_point):
            dtype = torch.promote_types(dtype, scalar)
    _check_dtype(dtype, "inputs")
    return dtype


def _check_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in (*KERNEL_DTYPES, torch.complex64, torch.complex128):
        raise TypeError(
            f"{name} must be float32, float64, bfloat16, float16, complex64 or complex128, "
            f"but is {dtype}"
        )

"""`torch.ops.prodgrad.complex_recurrence`, whose derivatives are calls of itself.

It takes the tensors of `recurrence`, each as `torch.view_as_real` gives it: compilers and the rules
for `vmap` know only real numbers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Context, Gradients, Needs, Op, Operator, Options, Tensors

from .._fallback import check_offset_values
from .._ops import extension
from .._plan import check_offsets
from . import complex_fallback
from .fallback import Optional
from .ops import vmap
from .steps import Steps, times


class Order(NamedTuple):
    dim: int
    reverse: bool


def scan(
    inputs: Tensor, gates: Tensor, initial: Optional, offsets: Optional, order: Order
) -> Tensor:
    pairs = _pairs(inputs), _pairs(gates), _pairs(initial)
    return torch.view_as_complex(complex_recurrence(*pairs, offsets, order))


class ComplexScan(Operator):
    schema = (
        "complex_recurrence(Tensor inputs, Tensor gates, Tensor? initial, Tensor? offsets, "
        "int dim, bool reverse) -> Tensor"
    )
    records = (Order,)
    has_kernels = False
    reads_output = True
    vmap = staticmethod(vmap)

    @staticmethod
    def fake(inputs: Tensor, *_: object) -> Tensor:
        return inputs.new_empty(inputs.shape)

    @staticmethod
    def fallback(
        inputs: Tensor, gates: Tensor, initial: Optional, offsets: Optional, order: Order
    ) -> Tensor:
        _check(inputs, gates, initial, offsets, order.dim)
        output = ComplexScan.fake(inputs)
        states, *tensors = map(_numbers, (output, inputs, gates, initial))
        if output.numel():
            complex_fallback.scan(Steps(states, offsets, *order), states, *tensors)
        return output

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        _, gates, initial, offsets, output = tensors
        ctx.save_for_backward(gates, offsets, *((initial, output) if needs[1] else (None, None)))

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        (gates, offsets, initial, states), (order,) = saved, ctx.options
        grad, gates, initial, states = map(_numbers, (grad, gates, initial, states))
        steps, gates = Steps(grad, offsets, *order), gates.conj().resolve_conj()
        backwards = order._replace(reverse=not order.reverse)
        adjoints = scan(grad, steps.after(gates), None, offsets, backwards)
        of_gates = of_initial = None
        if needs[1]:
            previous = steps.before(states, initial).conj().resolve_conj()
            of_gates = times(adjoints, previous).sum_to_size(gates.shape)
        if needs[2]:
            of_initial = times(steps.first(adjoints), steps.first(gates.expand_as(grad)))
        return _pairs(adjoints if needs[0] else None), _pairs(of_gates), _pairs(of_initial), None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensor:
        (_, gates, initial, offsets, states), (order,) = primals, options
        gates, initial, states = map(_numbers, (gates, initial, states))
        of_inputs, of_gates, of_initial = map(_numbers, tangents[:3])
        forcing = torch.zeros_like(states) if of_inputs is None else of_inputs
        if of_gates is not None:
            previous = Steps(states, offsets, *order).before(states, initial)
            forcing = forcing + times(of_gates, previous)
        return _pairs(scan(forcing, gates, of_initial, offsets, order))


def _pairs(numbers: Optional) -> Any:
    return None if numbers is None else torch.view_as_real(numbers.resolve_conj())


def _numbers(pairs: Optional) -> Any:
    if pairs is None:
        return None
    return torch.view_as_complex(pairs if pairs.stride(-1) == 1 else pairs.contiguous())


def _check(inputs: Tensor, gates: Tensor, initial: Optional, offsets: Optional, dim: int) -> None:
    """Only a call through `torch.ops` can fail these, except for the offsets' values."""
    if inputs.dtype not in (torch.float32, torch.float64) or inputs.shape[-1:] != (2,):
        raise RuntimeError(
            "inputs must be float32 or float64, with shape (..., 2), "
            f"but is {inputs.dtype} with shape {tuple(inputs.shape)}"
        )
    if not 0 <= dim < inputs.dim() - 1:
        raise RuntimeError(f"dim must be from 0 to {inputs.dim() - 2}, but is {dim}")
    one_step = list(inputs.shape)
    one_step[dim] = 1
    if offsets is not None:
        check_offsets(offsets, inputs, "inputs")
        check_offset_values(offsets, inputs.shape[dim])
        one_step[dim] = len(offsets) - 1
    sizes = zip(inputs.shape[:-1], (*gates.shape, *inputs.shape), strict=False)
    broadcast = [1 if own == 1 else size for size, own in sizes]
    for name, tensor, shape in ("gates", gates, (*broadcast, 2)), ("initial", initial, one_step):
        wanted = f"{inputs.dtype} with shape {tuple(shape)} on {inputs.device}"
        if tensor is not None:
            given = f"{tensor.dtype} with shape {tuple(tensor.shape)} on {tensor.device}"
            if given != wanted:
                raise RuntimeError(f"{name} must be {wanted}, but is {given}")


complex_recurrence = extension.define(ComplexScan)

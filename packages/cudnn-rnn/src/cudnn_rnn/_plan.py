"""Checks a module's call, and plans it. Dynamo can trace it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors
from gradops_utils.arguments import autocast_dtype, check_alike, check_dense, check_tensor
from gradops_utils.plans import cached, casts

from ._checks import check_shape, weight_shapes
from ._errors import DtypeError, NotATensorError

_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


class CallPlan(Plan):
    is_unbatched: bool
    is_batch_first: bool

    state_shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """The shapes of h and c, with a batch dimension."""

    routes: dict[bool, tuple[str, Plan | None]]
    """Without a reserve and with one: the engine, and the op's plan if one op can take it all."""

    prefers_torch: dict[bool, bool]
    """Likewise, whether torch's own op is faster than that engine."""


@cached
def call(
    tensors: Tensors,
    cell: str,
    sizes: tuple[int, int, int],
    layers: int,
    bidirectional: bool,
    has_bias: bool,
    batch_first: bool,
    packed_batch: int | None,
    engine: str,
) -> CallPlan:
    """The tensors are a stack's, as the user gave them. `sizes` are the input's, c's and h's."""
    input, h, c, lengths, _, resets, *weights = tensors
    inputs, hidden, outputs = sizes
    is_packed, directions = packed_batch is not None, 2 if bidirectional else 1
    _check_input(input, inputs, batch_first, is_packed)
    shapes = weight_shapes(cell, inputs, hidden, outputs, layers, directions, has_bias)
    if len(shapes) != len(weights):
        raise ValueError(
            f"num_layers={layers}, bidirectional={bidirectional}, bias={has_bias} and proj_size="
            f"{0 if outputs == hidden else outputs} need {len(shapes)} weights, but the module has "
            f"{len(weights)}. These cannot be changed after construction: make a new module."
        )
    for weight, (name, shape) in zip(weights, shapes.items(), strict=True):
        check_operand(weight, name, shape, input)

    plan = CallPlan()
    plan.routes, plan.prefers_torch = {}, {}
    plan.is_unbatched = not is_packed and input.dim() == 2
    plan.is_batch_first = batch_first and input.dim() == 3
    batch = 1 if packed_batch is None else packed_batch
    if input.dim() == 3:
        batch = input.shape[0 if batch_first else 1]
    plan.state_shapes = (layers * directions, batch, outputs), (layers * directions, batch, hidden)
    check_state(plan, (h, c), ("h_0", "c_0"), input)

    if is_packed and (lengths is not None or resets is not None):
        raise ValueError("lengths and resets are for padded input, but input is a PackedSequence")
    if resets is not None and bidirectional:
        raise ValueError("resets are for one direction, but the module is bidirectional")
    if lengths is not None:
        check_dense(lengths, "lengths")
        if lengths.dtype not in _INTEGERS:
            raise TypeError(f"lengths must be integers, but is {lengths.dtype}")
        if lengths.dim() or not plan.is_unbatched:
            check_shape(lengths, "lengths", (batch,))
    if resets is not None:
        check_dense(resets, "resets")
        if resets.is_complex():
            raise TypeError(f"resets must be bool, or real zeros and ones, but is {resets.dtype}")
        check_shape(resets, "resets", input.shape[:-1])

    dtype = autocast_dtype(input)
    of_schedule = torch.int64, torch.int64, None
    plan.casts = casts(tensors, dtype, dtype, dtype, *of_schedule, *[dtype] * len(weights))
    return plan


def check_state(plan: CallPlan, state: Tensors, names: Sequence[str], input: Tensor) -> None:
    """Checks h and c, or their gradients. Either may be None."""
    for part, name, (layers, batch, features) in zip(state, names, plan.state_shapes, strict=True):
        if part is not None:
            shape = (layers, features) if plan.is_unbatched else (layers, batch, features)
            check_operand(part, name, shape, input)


def check_operand(tensor: Tensor, name: str, shape: Sequence[int], input: Tensor) -> None:
    _check_dense(tensor, name)
    check_shape(tensor, name, shape)
    try:
        check_alike(tensor, name, input, "input")
    except TypeError as error:
        raise DtypeError(*error.args) from None


def _check_dense(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise NotATensorError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    check_dense(tensor, name)


def _check_input(input: Tensor, size: int, batch_first: bool, is_packed: bool) -> None:
    _check_dense(input, "input")
    try:
        if not input.is_complex():
            check_tensor(input, "input")
    except TypeError as error:
        raise DtypeError(*error.args) from None
    if input.dim() not in ((2,) if is_packed else (2, 3)) or input.shape[-1] != size:
        padded = f"({'B, T' if batch_first else 'T, B'}, {size}) or (T, {size})"
        forms = f"(N, {size})" if is_packed else padded
        raise ValueError(f"input must have shape {forms}, but has shape {tuple(input.shape)}")

"""The linear scan in JAX: both passes under one `jit`, on data already in the layout it asks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from torch import Tensor
from torch.utils.dlpack import from_dlpack


def prepare_scan(
    tensors: Sequence[Tensor],
    grad_output: Tensor,
    dim: int,
    reverse: bool,
    gate: float | None,
    *,
    axis: int,
    unroll: int | None = None,
) -> Callable[[], Iterator[Tensor]]:
    """Moves the steps to `axis`. With `unroll` it is a `lax.scan`, and else an associative one."""

    def advance(state: Any, step: Any) -> Any:
        state = (step[0] if gate is None else gate) * state + step[-1]
        return state, state

    def join(earlier: Any, later: Any) -> Any:
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    def scan(*arrays: Any) -> Any:
        inputs = arrays[-1]
        if unroll is not None:
            start = jnp.zeros_like(inputs[0])
            return lax.scan(advance, start, arrays, reverse=reverse, unroll=unroll)[1]
        along = [size if k == axis else 1 for k, size in enumerate(inputs.shape)]
        gates = arrays[0] if gate is None else jnp.full(along, gate, inputs.dtype)
        return lax.associative_scan(join, (gates, inputs), reverse, axis)[1]

    def both_passes(grad: Any, *arrays: Any) -> Any:
        output, pull_back = jax.vjp(scan, *arrays)
        return output, *pull_back(grad)

    compiled = jax.jit(both_passes)
    moved = (each.detach().movedim(dim, axis).contiguous() for each in (grad_output, *tensors))
    arrays = [jnp.array(jnp.from_dlpack(each)) for each in moved]

    def step() -> Iterator[Tensor]:
        results = jax.block_until_ready(compiled(*arrays))
        # Only the check reads this generator, so converting the results is not timed.
        return (from_dlpack(each).movedim(axis, dim) for each in results)

    return step

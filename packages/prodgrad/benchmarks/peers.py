"""The same products, scans and compositing in stock torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def prod(x: Tensor, dim: int | tuple[int, ...] | None) -> Tensor:
    if isinstance(dim, tuple):
        return x.movedim(dim, tuple(range(-len(dim), 0))).flatten(-len(dim)).prod(-1)
    return x.prod() if dim is None else x.prod(dim)


def cumprod(x: Tensor, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if reverse:
        return cumprod(x.flip(dim), dim, exclusive).flip(dim)
    if exclusive:
        x = torch.cat(
            [torch.ones_like(x.narrow(dim, 0, 1)), x.narrow(dim, 0, x.shape[dim] - 1)], dim
        )
    return x.cumprod(dim)


def leave_one_out_by_scans(x: Tensor, dim: int) -> Tensor:
    return cumprod(x, dim, exclusive=True) * cumprod(x, dim, exclusive=True, reverse=True)


def leave_one_out_by_division(x: Tensor, dim: int) -> Tensor:
    """NaN at a zero."""
    return x.prod(dim, keepdim=True) / x


def on_any_device(tensor: Tensor) -> Callable[[torch.device], Tensor]:
    """Copies it to each device once. Dynamo would look through `functools.cache`."""
    copies: dict[str, Tensor] = {}

    def on(device: torch.device) -> Tensor:
        if device.type not in copies:
            copies[device.type] = tensor.to(device)
        return copies[device.type]

    return on


class Padded:
    """Segments as the rows of a matrix. Its index is made once, outside the timing."""

    def __init__(self, offsets: Tensor) -> None:
        lengths = offsets.diff()
        self.shape = len(lengths), int(lengths.max())
        is_real = torch.arange(self.shape[1]) < lengths.unsqueeze(1)
        self._index_on = on_any_device(is_real.flatten().nonzero().flatten())

    def pad(self, x: Tensor, value: float) -> Tensor:
        rows = x.new_full((self.shape[0] * self.shape[1], *x.shape[1:]), value)
        return rows.index_copy_(0, self._index_on(x.device), x).unflatten(0, self.shape)

    def unpad(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._index_on(rows.device))

    def prod(self, x: Tensor) -> Tensor:
        return self.pad(x, 1).prod(1)

    def exclusive_cumprod(self, x: Tensor) -> Tensor:
        return self.unpad(F.pad(self.pad(x, 1)[:, :-1], (1, 0), value=1).cumprod(1))


def scan_by_steps(gates: Tensor | float, inputs: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """Unbinds the steps, since indexing each would make the backward pass quadratic."""
    order = slice(None, None, -1 if reverse else 1)
    # Steps along the innermost dimension would each touch every cache line.
    is_innermost = dim == inputs.dim() - 1

    def steps(x: Tensor) -> tuple[Tensor, ...]:
        return (x.movedim(dim, 0).contiguous().unbind() if is_innermost else x.unbind(dim))[order]

    first, *others = steps(inputs)
    states = [first]
    if isinstance(gates, Tensor):
        for gate, input in zip(steps(gates)[1:], others, strict=True):
            states.append(torch.addcmul(input, gate, states[-1]))
    else:
        for input in others:
            states.append(torch.add(input, states[-1], alpha=gates))
    return torch.stack(states[order]).movedim(0, dim)


def scan_by_doubling(
    gates: Tensor | float, inputs: Tensor, dim: int, reverse: bool = False
) -> Tensor:
    """Hillis and Steele's: each round joins every step to one twice as far back."""
    length = inputs.shape[dim]

    def joined(x: Tensor, shift: int, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        head, tail = x.narrow(dim, 0, length - shift), x.narrow(dim, shift, length - shift)
        if reverse:
            return torch.cat([join(head, tail), x.narrow(dim, length - shift, shift)], dim)
        return torch.cat([x.narrow(dim, 0, shift), join(tail, head)], dim)

    for round in range((length - 1).bit_length()):
        shift = 2**round
        if isinstance(gates, Tensor):
            own = gates.narrow(dim, 0 if reverse else shift, length - shift)
            inputs = joined(inputs, shift, partial(torch.addcmul, tensor2=own))
            gates = joined(gates, shift, torch.mul) if 2 * shift < length else gates
        else:
            inputs = joined(inputs, shift, partial(torch.add, alpha=gates**shift))
    return inputs


def scan_by_pairs(gates: Tensor | float, inputs: Tensor, dim: int, reverse: bool = False) -> Tensor:
    """Blelloch's, in O(n) work: scans the pairs of steps, and then fills in between them."""
    if reverse:
        flipped = gates.flip(dim) if isinstance(gates, Tensor) else gates
        return scan_by_pairs(flipped, inputs.flip(dim), dim).flip(dim)
    length = inputs.shape[dim]
    if length == 1:
        return inputs

    def halves(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x, x
        x = torch.cat([x, x.narrow(dim, 0, 1)], dim) if length % 2 else x
        return x.unflatten(dim, (-1, 2)).unbind(dim + 1)

    (even_gates, odd_gates), (even_inputs, odd_inputs) = halves(gates), halves(inputs)
    odd = scan_by_pairs(odd_gates * even_gates, odd_gates * even_inputs + odd_inputs, dim)
    before = F.pad(odd, [0, 0] * (odd.dim() - dim - 1) + [1, -1])
    states = torch.stack([even_gates * before + even_inputs, odd], dim + 1).flatten(dim, dim + 1)
    return states.narrow(dim, 0, length) if length % 2 else states


def weights_by_cumprod(alphas: Tensor) -> Tensor:
    """nerfacc's dense `render_weight_from_alpha`."""
    return alphas * cumprod(1 - alphas, -1, exclusive=True)


def weights_by_logarithms(alphas: Tensor) -> Tensor:
    """Its gradient is NaN at an alpha of 1."""
    depths = torch.log1p(-alphas)
    return alphas * (depths.cumsum(-1) - depths).exp()


def weights_by_cumsum(densities: Tensor, deltas: Tensor) -> Tensor:
    """nerfacc's dense `render_weight_from_density`."""
    depths = densities * deltas
    return (1 - (-depths).exp()) * (-F.pad(depths[..., :-1], (1, 0)).cumsum(-1)).exp()


def weights_through_alphas(densities: Tensor, deltas: Tensor) -> Tensor:
    return weights_by_cumprod(1 - (-densities * deltas).exp())


def accumulate_by_sum(weights: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """nerfacc's dense `accumulate_along_rays`, of the values and of the weights alone."""
    return (weights[..., None] * values).sum(-2), weights.sum(-1)


def accumulate_by_matmul(weights: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return (weights.unsqueeze(-2) @ values).squeeze(-2), weights.sum(-1)

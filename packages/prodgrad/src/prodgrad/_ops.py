"""The ops in `torch.ops.prodgrad`, and their derivatives.

`product` is a readout of the input's running products, and `product_backward` is its gradient. Each
takes directions, along which it is differentiated in turn. So a derivative of either is one of the
two with a direction more, and every order costs O(n).

csrc/ implements them for no direction and for one. That covers first derivatives, and the
Hessian-vector products of `product`. The `higher_` ops take more, stacked on a last dimension, and
are composed of torch's ops.
"""

from functools import reduce

import torch
from torch import Tensor

from gradops_utils import (
    BuildInfo,
    Context,
    Extension,
    Gradients,
    Needs,
    Op,
    Operator,
    Options,
    Tensors,
)

from . import _batching, _fallback
from ._scan import Scan

Optional = Tensor | None

_TENSORS = "Tensor input, Tensor? direction, Tensor? offsets"
_SCAN = "int[] dims, str readout, bool reverse, bool keepdim"

extension = Extension("prodgrad")


def build_info() -> BuildInfo:
    """What was built, and what of it this process loaded."""
    return extension.build_info()


def _forward(
    x: Tensor, directions: list[Tensor], offsets: Optional, scan: Scan, dtype: torch.dtype
) -> Tensor:
    op = product if len(directions) < 2 else higher_product
    return op(x, _pack(directions), offsets, scan, dtype)


def _backward(
    x: Tensor, directions: list[Tensor], offsets: Optional, g: Optional, scan: Scan
) -> Tensor:
    op = product_backward if len(directions) < 2 else higher_product_backward
    return op(x, _pack(directions), offsets, g, None, scan)


def _pack(directions: list[Tensor]) -> Tensor | None:
    return torch.stack(directions, -1) if len(directions) > 1 else next(iter(directions), None)


def _unpack(packed: Tensor | None, x: Tensor) -> list[Tensor]:
    if packed is None:
        return []
    return list(packed.unbind(-1)) if packed.dim() > x.dim() else [packed]


def _without_each(directions: list[Tensor]) -> list[list[Tensor]]:
    return [directions[:k] + directions[k + 1 :] for k in range(len(directions))]


def _moved(primals: Tensors, tangents: Tensors) -> list[list[Tensor]]:
    """The directions of each term of the tangent, from the input's and the directions' own."""
    x, directions = primals[0], _unpack(primals[1], primals[0])
    terms = [] if tangents[0] is None else [[*directions, tangents[0].to(x.dtype)]]
    replaced = zip(_without_each(directions), _unpack(tangents[1], x), strict=False)
    return terms + [[*others, tangent.to(x.dtype)] for others, tangent in replaced]


def _vmap(op: Op, size: int, tensors: Tensors, options: Options) -> Tensor:
    offsets, (scan, *rest) = tensors[2], options
    if offsets is None:
        return op(*tensors, scan._replace(dims=tuple(dim + 1 for dim in scan.dims)), *rest)
    if _batching.needs_loop(offsets, size):
        return _batching.loop(op, size, tensors, options)
    # The batch becomes the first of the features.
    moved = [t if t is None or t is offsets else t.movedim(0, 1) for t in tensors]
    moved[2] = _batching.shared_offsets(offsets)
    return op(*moved, *options).movedim(1, 0)


class Product(Operator):
    schema = f"product({_TENSORS}, {_SCAN}, ScalarType dtype) -> Tensor"
    records = (Scan,)
    vmap = staticmethod(_vmap)

    @staticmethod
    def fake(x: Tensor, _: Optional, offsets: Optional, scan: Scan, dtype: torch.dtype) -> Tensor:
        if scan.readout != "total":
            is_contiguous = x.is_cpu and offsets is None
            return (
                x.new_empty(x.shape, dtype=dtype)
                if is_contiguous
                else torch.empty_like(x, dtype=dtype)
            )
        return x.new_empty(scan.output_shape(x, offsets), dtype=dtype)

    @staticmethod
    def fallback(
        x: Tensor, packed: Optional, offsets: Optional, scan: Scan, dtype: torch.dtype
    ) -> Tensor:
        y = _fallback.product(x, _unpack(packed, x), offsets, scan)
        return Product.fake(x, packed, offsets, scan, dtype).copy_(y)

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        (x, packed, offsets), (scan, _) = saved, ctx.options
        if packed is None:
            return product_backward(x, None, offsets, grad, None, scan), None, None
        directions, rest = _unpack(packed, x), (offsets, grad, scan)
        dx = dv = None
        if needs[0]:
            dx = _backward(x, directions, *rest)
        if needs[1]:
            dv = _pack([_backward(x, others, *rest) for others in _without_each(directions)])
        return dx, dv, None

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensor:
        x, _, offsets = primals
        terms = [_forward(x, moved, offsets, *options) for moved in _moved(primals, tangents)]
        return reduce(torch.add, terms)


class ProductBackward(Operator):
    """The gradient of `product`. With no `grad_output`, a total's upstream gradient is ones.

    `grad_direction` goes with one direction, and is the tangent of `grad_output`. The op adds its
    plain gradient before anything is rounded, since the two parts may cancel.
    """

    schema = (
        f"product_backward({_TENSORS}, Tensor? grad_output, Tensor? grad_direction, {_SCAN})"
        " -> Tensor"
    )
    records = (Scan,)
    vmap = staticmethod(_vmap)

    @staticmethod
    def fake(x: Tensor, *_: object) -> Tensor:
        return torch.empty_like(x)

    @staticmethod
    def fallback(
        x: Tensor, packed: Optional, offsets: Optional, g: Optional, w: Optional, scan: Scan
    ) -> Tensor:
        dx = _fallback.product_backward(x, _unpack(packed, x), offsets, g, w, scan)
        return torch.empty_like(x).copy_(dx)

    @staticmethod
    def save(ctx: Context, needs: Needs, *tensors: Optional) -> None:
        *factors, g, w = tensors
        ctx.save_for_backward(*factors, g if any(needs[:2]) else None, w if needs[0] else None)
        ctx.dtypes = [None if grad is None else grad.dtype for grad in (g, w)]

    @staticmethod
    def backward(ctx: Context, needs: Needs, saved: Tensors, grad: Tensor) -> Gradients:
        (x, packed, offsets, g, w), (scan,) = saved, ctx.options
        directions, rest = _unpack(packed, x), (offsets, g, scan)
        dx = dv = dg = dw = None
        if needs[0]:
            dx = _backward(x, [*directions, grad], *rest)
            if w is not None:
                dx = dx + _backward(x, [grad], offsets, w, scan)
        if needs[1]:
            dv = _pack([_backward(x, [*kept, grad], *rest) for kept in _without_each(directions)])
        if needs[3]:
            dg = _forward(x, [*directions, grad], offsets, scan, ctx.dtypes[0])
        if needs[4]:
            dw = _forward(x, [grad], offsets, scan, ctx.dtypes[1])
        return dx, dv, None, dg, dw

    @staticmethod
    def jvp(op: Op, primals: Tensors, tangents: Tensors, options: Options) -> Tensor:
        (x, packed, offsets, g, w), (dx, _, _, dg, dw) = primals, tangents
        dx, dg, dw = (t if t is None else t.to(p.dtype) for t, p in [(dx, x), (dg, g), (dw, w)])
        if packed is None and dx is not None:
            return op(x, dx, offsets, g, dg, *options)
        parts = [(moved, g) for moved in _moved(primals, tangents)]
        parts += [] if dg is None else [(_unpack(packed, x), dg)]
        parts += [] if w is None or dx is None else [([dx], w)]
        parts += [] if dw is None else [([], dw)]
        terms = [_backward(x, directions, offsets, grad, *options) for directions, grad in parts]
        return reduce(torch.add, terms)


class HigherProduct(Product):
    schema = f"higher_{Product.schema}"
    has_kernels = False


class HigherProductBackward(ProductBackward):
    schema = f"higher_{ProductBackward.schema}"
    has_kernels = False


product = extension.define(Product)
product_backward = extension.define(ProductBackward)
higher_product = extension.define(HigherProduct)
higher_product_backward = extension.define(HigherProductBackward)

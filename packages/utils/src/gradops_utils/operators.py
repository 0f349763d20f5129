"""Declares an operator once, and makes it behave like one of torch's own.

`torch.library.register_autograd` has no forward mode, and silently gives zero tangents. Here the
op's Autograd kernel is a Function with both rules, applied at one torch.func level at a time, which
is how built-in ops work. So the same rules serve eager mode, nested transforms, torch.compile,
exported programs and direct `torch.ops` calls, and Dynamo sees nothing but the op.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from . import _torch_internals as internals

__all__ = ["Context", "Gradients", "InnerOperator", "Needs", "Operator"]

Needs = Sequence[bool]
Gradients = Sequence[Tensor | None]

Context = Any
"""A Function's `ctx`. Its `options` are the op's arguments after the tensors.

In `backward`, `is_ordinary` says that nothing is differentiating or transforming the pass.
"""


class Operator:
    """Subclass this, and hand the class to `Extension.define`. Tensors come first in the schema.

    All but the first may be optional. The last may be a list, whose items the rules get one by one.
    """

    schema: ClassVar[str]

    has_kernels: ClassVar[bool] = True
    """If not, the reference serves every device."""

    parameters: ClassVar[Sequence[int]] = ()
    """The tensors that a whole batch shares. Unless one varies, `vmap` gets them as they are."""

    on_host: ClassVar[Sequence[int]] = ()
    """The tensors that may be on the CPU, wherever the others are."""

    reads_output: ClassVar[bool] = False
    """Whether `save`'s tensors and `jvp`'s primals end with the outputs."""

    fake: ClassVar[Callable[..., Any]]
    """(*args): empty outputs with the kernels' shapes, dtypes and strides."""

    reference: ClassVar[Callable[..., Any]]
    """(*args): the outputs in plain torch, for devices without kernels."""

    save: ClassVar[Callable[..., None]]
    """(ctx, needs, *tensors): keeps what the gradients flagged in `needs` depend on."""

    backward: ClassVar[Callable[..., Sequence[Tensor | None]]]
    """(ctx, needs, saved, *grads): a gradient for each tensor, or None where it is not needed."""

    @staticmethod
    def jvp(
        op: Callable[..., Any],
        primals: Sequence[Tensor],
        tangents: Sequence[Tensor | None],
        options: Sequence[Any],
    ) -> Any:
        """The outputs' tangents. By default, the op is linear in each tensor on its own."""
        terms = [
            op(*primals[:index], tangent, *primals[index + 1 :], *options)
            for index, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return reduce(torch.add, terms)

    @staticmethod
    def vmap(
        op: Callable[..., Any],
        size: int,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
    ) -> Any:
        """The op on tensors with a new first dimension. By default, it joins the batch.

        An integer tensor, such as offsets, has that dimension only if it varies along it.
        """
        shape = size, tensors[0].shape[1]
        result = op(*(t if t is None else t.flatten(0, 1) for t in tensors), *options)
        if isinstance(result, Tensor):
            return result.unflatten(0, shape)
        return tuple(output.unflatten(0, shape) for output in result)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("this op is internal: differentiate the package's functions")


class InnerOperator(Operator):
    """A compiled kernel that only other ops call, from below autograd."""

    backward = jvp = vmap = staticmethod(_refuse)

    @staticmethod
    def save(*_: Any) -> None:
        pass


class Signature:
    """Between an op's arguments and the flat ones of its rules."""

    def __init__(self, rules: type[Operator]) -> None:
        arguments, results = rules.schema.split("->")
        self._rules, self.count = rules, arguments.count("Tensor")
        self.has_list, self.returns_list = "Tensor[]" in arguments, "Tensor[]" in results

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The tensors and the options."""
        tensors = args[: self.count]
        return (*tensors[:-1], *tensors[-1]) if self.has_list else tensors, args[self.count :]

    def nest(self, tensors: Sequence[Any]) -> Sequence[Any]:
        last = self.count - 1
        return (*tensors[:last], list(tensors[last:])) if self.has_list else tensors

    def outputs(self, result: Any) -> Sequence[Tensor]:
        """Those that the rules read."""
        return (
            () if not self._rules.reads_output else result if type(result) is tuple else (result,)
        )

    def save(self, ctx: Context, tensors: Sequence[Any], result: Any) -> None:
        """All that the backward pass needs."""
        ctx.had_tangents, ctx.is_given = False, [tensor is not None for tensor in tensors]
        self._rules.save(ctx, ctx.needs_input_grad[:-1], *tensors, *self.outputs(result))


def backward_rule(rules: type[Operator]) -> Callable[..., Any]:
    """For a Function of the op's tensors and one more argument."""

    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (len(ctx.is_given) + 1)
        # Unpacking can rerun a checkpointed forward pass, so it must happen with autograd on.
        needs, saved = _wanted_gradients(ctx), ctx.saved_tensors
        ctx.is_ordinary = not (ctx.had_tangents or internals.may_be_differentiated(grads))
        if not ctx.is_ordinary:
            return *rules.backward(ctx, needs, saved, *grads), None
        # It spares its ops their own trips through a Function.
        with internals.below_autograd():
            return *rules.backward(ctx, needs, saved, *grads), None

    return backward


def autograd_kernel(op: internals.OpOverload, rules: type[Operator]) -> Callable[..., Any]:
    signature = Signature(rules)

    def forward(ctx: Context, *args: Any) -> Any:
        tensors, (keys, modes, originals, ctx.options) = args[:-1], args[-1]
        result = internals.redispatch(op, keys, modes, *signature.nest(tensors), *ctx.options)
        result = tuple(result) if signature.returns_list else result
        ctx.save_for_forward(*tensors, *signature.outputs(result))
        ctx.set_materialize_grads(False)
        if modes[0]:
            signature.save(ctx, originals, result)
        return result

    def jvp(ctx: Context, *tangents: Tensor | None) -> Any:
        ctx.had_tangents = True
        with internals.nested_forward_mode(ctx.saved_tensors) as primals:
            return rules.jvp(op, primals, tangents[:-1], ctx.options)

    function = internals.single_level_function(rules.__name__, forward, backward_rule(rules), jvp)

    def kernel(keys: internals.KeySet, *args: Any) -> Any:
        modes, (originals, options) = internals.autograd_modes(), signature.split(args)
        tensors = (
            without_leaves(originals) if modes[0] and not internals.is_transformed() else originals
        )
        result = internals.apply_at_this_level(
            function, *tensors, (keys, modes, originals, options)
        )
        return list(result) if signature.returns_list else result

    return kernel


def vmap_rule(op: internals.OpOverload, rules: type[Operator]) -> Callable[..., Any]:
    signature = Signature(rules)

    def rule(info: Any, nested_dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        (tensors, options), (dims, _) = signature.split(args), signature.split(nested_dims)
        places = [k for k in range(len(tensors)) if min(k, signature.count - 1) in rules.parameters]
        shared = places if all(dims[k] is None for k in places) else ()

        def batched(index: int) -> Any:
            tensor, dim = tensors[index], dims[index]
            if dim is not None:
                return tensor.movedim(dim, 0)
            is_data = tensor is not None and tensor.is_floating_point() and index not in shared
            return tensor.expand(info.batch_size, *tensor.shape) if is_data else tensor

        return rules.vmap(op, info.batch_size, list(map(batched, range(len(tensors)))), options), 0

    return rule


def reference_kernel(rules: type[Operator]) -> Callable[..., Any]:
    """The dispatcher lets None through in the place of any tensor."""
    declared = [each.split() for each in rules.schema.partition("(")[2].split(",")]
    required = [
        (index, name.rstrip(")"), kind == "Tensor[]")
        for index, (kind, name, *_) in enumerate(declared[: Signature(rules).count])
        if "?" not in kind
    ]

    def kernel(*args: Any) -> Any:
        for index, name, is_list in required:
            if any(item is None for item in args[index]) if is_list else args[index] is None:
                raise RuntimeError(f"{name} must be a tensor, but is None")
        return rules.reference(*args)

    return kernel


def fake_kernel(rules: type[Operator]) -> Callable[..., Any]:
    signature = Signature(rules)

    def kernel(*args: Any) -> Any:
        # One meta tensor is enough to dispatch here, and real ones would get an unwritten result.
        devices = [
            tensor.device
            for index, tensor in enumerate(signature.split(args)[0])
            if tensor is not None and not (index in rules.on_host and tensor.is_cpu)
        ]
        if any(device != devices[0] for device in devices):
            raise RuntimeError(f"the tensors must be on one device, but are on {devices}")
        return rules.fake(*args)

    return kernel


def without_leaves(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views in place of the leaves that `_wanted_gradients` will ask about.

    Asked about a leaf under `autograd.grad`, the engine answers by raising, which costs more than a
    small kernel. The originals are still what is saved, for hooks and offloaders to recognise.
    """
    trainable = [tensor is not None and tensor.requires_grad for tensor in tensors]
    if sum(trainable) < 2:
        return tensors
    return [
        t[...] if asked and t.is_leaf else t for t, asked in zip(tensors, trainable, strict=True)
    ]


def _wanted_gradients(ctx: Context) -> Sequence[bool]:
    """`needs_input_grad`, less what this pass would throw away, as in `autograd.grad(y, x)`."""
    needs: Sequence[bool] = ctx.needs_input_grad[:-1]
    if sum(needs) < 2 or torch.compiler.is_compiling():
        return needs
    edges = iter(ctx.next_functions)
    nodes = [next(edges)[0] if is_given else None for is_given in ctx.is_given]
    return [needed and internals.is_wanted(node) for needed, node in zip(needs, nodes, strict=True)]

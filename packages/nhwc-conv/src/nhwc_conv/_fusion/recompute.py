"""Keeps, for the backward pass, how to make a norm's result in place of the result itself.

The norm keeps its input anyway. Whatever then saves its result, be it one of our layers or any op
of torch's, gets a `Recipe` through autograd's hooks for saved tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals import as_kernel, saved_tensor_packer, saved_version

# A recipe's residual may be a recipe too. Such a run is made all at once, so its length is limited.
_LONGEST_RUN = 8


class Recipe:
    """It lives until the last op that saved its result has had its backward pass."""

    def __init__(self, make: Callable[..., Tensor], inputs: Sequence["Saved | None"]) -> None:
        self._make, self._inputs = make, inputs
        self._result: Tensor | None = None
        runs = [each.recipe.run for each in inputs if isinstance(each, Recomputed)]
        self.run: int = 1 + max(runs, default=0)

    def result(self) -> Tensor:
        if self._result is None:
            inputs = [each and each.unpack() for each in self._inputs]
            with as_kernel():
                self._result = self._make(*inputs)
        return self._result


class Recomputed:
    def __init__(self, recipe: Recipe, view: Tensor) -> None:
        self.recipe, self._view = recipe, (view.shape, view.stride(), view.storage_offset())

    def unpack(self) -> Tensor:
        return self.recipe.result().as_strided(*self._view)


class Kept:
    """Autograd does not check what passed through hooks for changes in place, so this does."""

    def __init__(self, tensor: Tensor) -> None:
        # A result would form a cycle with its own node. An offloader may swap a leaf's `.data`.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._version = saved_version(tensor)

    def unpack(self) -> Tensor:
        if saved_version(self._tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self._tensor.shape)}"
            )
        return self._tensor


Saved = Kept | Recomputed


class _Packer:
    def __init__(self) -> None:
        self.recipes = weakref.WeakKeyDictionary[Any, tuple[Recipe, int, torch.dtype]]()
        """By the result's storage, with its version and dtype."""

    def __call__(self, tensor: Tensor) -> Saved:
        if type(tensor) is Tensor and tensor.requires_grad and tensor.layout == torch.strided:
            recipe, *state = self.recipes.get(tensor.untyped_storage(), [None])
            if recipe is not None and state == [saved_version(tensor), tensor.dtype]:
                return Recomputed(recipe, tensor)
        return Kept(tensor)


def with_recipes(run: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object) -> object:
        if saved_tensor_packer() is not None:  # A checkpoint or an offloader has the say.
            return run(*args)
        packer = _Packer()
        try:
            with torch.autograd.graph.saved_tensors_hooks(packer, methodcaller("unpack")):
                return run(*args)
        finally:
            packer.recipes.clear()

    return call


def offer(result: Tensor, make: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> None:
    """Says that `make(*inputs)` gives the new tensor `result` again, bit for bit."""
    if result.requires_grad and isinstance(packer := saved_tensor_packer(), _Packer):
        recipe = Recipe(make, [None if each is None else packer(each) for each in inputs])
        if recipe.run <= _LONGEST_RUN:
            packer.recipes[result.untyped_storage()] = recipe, saved_version(result), result.dtype

"""Keeps, for the backward pass, how to make a norm's result in place of the result itself.

The norm keeps its input anyway. Whatever then saves its result, be it one of our layers or any op
of torch's, gets a `Recipe` through autograd's hooks for saved tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradops_utils._torch_internals import as_kernel, saved_tensor_packer, saved_version

# A recipe's residual may be a recipe too. Such a run is made all at once, so its length is limited.
_LONGEST_RUN = 8


Saved = tuple["Tensor | Recipe", Any]
"""A tensor and its version, or a recipe and the view of its result."""


class Recipe:
    """It lives until the last op that saved its result has had its backward pass."""

    def __init__(self, make: Callable[..., Tensor], inputs: Sequence[Saved | None]) -> None:
        self._make, self._inputs = make, inputs
        self._result: Tensor | None = None
        runs = [each[0].run for each in inputs if each and isinstance(each[0], Recipe)]
        self.run: int = 1 + max(runs, default=0)

    def result(self) -> Tensor:
        if self._result is None:
            inputs = [each and _unpack(each) for each in self._inputs]
            with as_kernel():
                self._result = self._make(*inputs)
        return self._result


class _Packer:
    def __init__(self) -> None:
        self.recipes = weakref.WeakKeyDictionary[Any, tuple[Recipe, int, torch.dtype]]()
        """By the result's storage, with its version and dtype."""

    def __call__(self, tensor: Tensor) -> Saved:
        version = saved_version(tensor)
        if tensor.is_leaf:  # It is kept itself, since an offloader may swap its `.data`.
            return tensor, version
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            recipe, *state = self.recipes.get(tensor.untyped_storage(), [None])
            if recipe is not None and state == [version, tensor.dtype]:
                return recipe, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach(), version  # A result would form a cycle with its own node.


def _unpack(saved: Saved) -> Tensor:
    source, state = saved
    if isinstance(source, Recipe):
        return source.result().as_strided(*state)
    # Autograd does not check what passed through hooks for changes in place.
    if saved_version(source) != state:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a tensor of shape {tuple(source.shape)}"
        )
    return source


def with_recipes(run: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object) -> object:
        if saved_tensor_packer() is not None:  # A checkpoint or an offloader has the say.
            return run(*args)
        packer = _Packer()
        try:
            with torch.autograd.graph.saved_tensors_hooks(packer, _unpack):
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

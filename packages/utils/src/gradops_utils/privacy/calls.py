"""What a forward pass leaves on the autograd graph, for the backward pass to check."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

Edge = tuple[Node, int]
"""A tensor, as the graph knows it: the node that made it, and which of its results it is."""

PerSample = dict[Tensor, Tensor]
"""For each Parameter, a tensor whose first dimension is the samples."""


class Rows(NamedTuple):
    """Where a tensor holds the samples."""

    dim: int
    samples: Tensor | None = None
    """The sample of each index along `dim`. By default, index i is sample i."""


@dataclass(eq=False)
class Call:
    """One call of a layer. Its node holds it, so it must not hold its node."""

    name: str
    parameters: Sequence[Tensor]
    size: int
    """It takes the first so many samples of the batch."""

    inputs: dict[Edge, Rows | None]
    """The differentiable ones, with None where the layout is unknown."""

    outputs: dict[int, Rows]
    """By their place among the node's results."""

    sample: Callable[[Tensor], PerSample] | None = None
    """From the output's gradient to the Parameters'. None if the layer delivers those itself."""

    norms: Callable[[Tensor], PerSample] | None = None
    """The same for their norms, if it can do without the gradients."""

    problem: str | None = None
    """Why it has no per-sample gradients. That is an error only if a backward pass reaches it."""

    number: int = 0
    """Later calls have greater ones."""

    previous_pass: int = -1
    """The last backward pass that had begun when it ran."""

    enclosing_pass: int | None = None
    """The one within which it ran, as a reentrant checkpoint does."""

    is_spent: bool = False

    def release(self) -> None:
        """Lets go of the activations, which a kept loss would otherwise keep too."""
        self.sample = self.norms = None
        self.is_spent = True


class BatchSizes(NamedTuple):
    """What the size of a batch may be, going by the arguments of the whole model."""

    first: set[int]
    """By the first argument alone. If that is a list, its items are taken for samples."""

    declared: set[int]
    """Along the dimension that Opacus's `batch_first` names."""

    leading: set[int]
    """Along either of the first two dimensions: a model may transpose its input."""

    @staticmethod
    def of(arguments: Sequence[Any], dim: int) -> "BatchSizes":
        each = [_sizes(argument, slice(dim, dim + 1)) for argument in arguments]
        leading = [_sizes(argument, slice(2)) for argument in arguments]
        is_list = bool(arguments) and isinstance(arguments[0], list)
        first = {len(arguments[0])} if is_list else next(filter(None, each), set[int]())
        return BatchSizes(first, set().union(*each), set().union(*leading))


def _sizes(argument: Any, dims: slice) -> set[int]:
    sizes = set[int]()
    for part in parts_of(argument):
        if isinstance(part, PackedSequence):
            sizes.add(int(part.batch_sizes[0]))
        elif isinstance(part, Tensor):
            sizes.update(part.shape[dims] or part.shape)
        elif isinstance(part, (list, tuple)):
            sizes.add(len(part))
    return sizes


def parts_of(value: Any, depth: int = 4) -> Iterator[Any]:
    """It and what it holds. Batches and results come in classes that no pytree knows."""
    yield value
    if depth == 0 or isinstance(value, (Tensor, PackedSequence, nn.Module, type)):
        return
    if isinstance(value, (list, tuple)):
        items: Iterable[Any] = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif is_dataclass(value):
        items = [getattr(value, field.name) for field in fields(value)]
    else:
        items = getattr(value, "__dict__", {}).values()
    for item in items:
        yield from parts_of(item, depth - 1)


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def refuse(cause: str) -> NoReturn:
    raise NotImplementedError(f"Opacus could not clip each sample's gradient: {cause}")

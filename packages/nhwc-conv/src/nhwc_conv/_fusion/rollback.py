"""Has an error in a graph leave things as the model's own code would."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx import Graph
from torch.utils.checkpoint import get_device_states, set_device_states

from gradops_utils._torch_internals.dynamo import example_of, leave_contexts, storage_of
from gradops_utils._torch_internals.exact_tracing import SWITCHES, switches_restored

from .nodes import name_of, written_storages


class RolledBack(Exception):
    """A graph raised this one's `__cause__`, and has left no trace."""


def with_modes_restored(run: Callable[..., object]) -> Callable[..., object]:
    """A graph enters and leaves `no_grad` and the like by plain calls, which an error skips."""

    def attempt(*args: object) -> object:
        is_grad_enabled = torch.is_grad_enabled()
        try:
            return run(*args)
        except BaseException as error:
            leave_contexts(error)
            torch.set_grad_enabled(is_grad_enabled)
            raise

    return attempt


def with_switches_restored(run: Callable[..., object], graph: Graph) -> Callable[..., object]:
    """Likewise for `sdpa_kernel` and `torch.func.grad`, which few graphs have."""
    has_switches = any(name_of(node) in SWITCHES for node in graph.nodes)
    return switches_restored()(run) if has_switches else run


def changed_inputs(graph: Graph) -> list[int]:
    """The inputs that the graph may change. Vectors may be statistics, which a subgraph updates."""
    written = written_storages(graph.nodes)
    return [
        k
        for k, t in enumerate(map(example_of, graph.find_nodes(op="placeholder")))
        if isinstance(t, Tensor)
        and (storage_of(t) in written or (t.dim() <= 1 and not isinstance(t, nn.Parameter)))
    ]


def with_rollback(run: Callable[..., object], changed: list[int]) -> Callable[..., object]:
    """Undoes the graph if it fails, so that the model's own code can fail in its place.

    Dynamo writes to Python's objects only after the graph's ops, so an error would lose the writes.
    """

    def attempt(*args: Tensor) -> object:
        saved = [(args[k], args[k].data, args[k].data.clone()) for k in changed]
        generator, others = torch.get_rng_state(), get_device_states(*args)
        try:
            return run(*args)
        except Exception as error:
            for tensor, data, values in saved:
                tensor.data = data if torch.equal(data, values) else data.copy_(values)
            torch.set_rng_state(generator)
            if others[0]:
                set_device_states(*others)
            raise RolledBack from error

    return attempt

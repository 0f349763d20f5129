"""Stand-ins for torch.cuda, with which the tests that need a GPU run through on the host shim.

They show that those tests have no slips. Of streams and synchronisation they show nothing.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

IDLE = "Stream", "stream", "synchronize", "set_sync_debug_mode", "_sleep"


class Graph(TorchDispatchMode):
    """Runs the same ops again, on and into the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, op(*args, **kwargs))), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@contextmanager
def stand_ins():
    with ExitStack() as stack:
        for name in IDLE:
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True))
        stack.enter_context(mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=lambda g: g))
        yield

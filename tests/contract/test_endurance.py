"""A long run holds no more memory at its end than soon after its start."""

import ctypes
import gc
import sys
from itertools import pairwise

import pytest
import torch

from support.accuracy import results

LEAST_BLOCK = 32  # Of glibc's, in bytes.


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


@pytest.fixture
def heap_bytes():
    """What glibc has handed out, tensors included.

    The collector is off, since a cycle that holds tensors is as good as a leak until it runs.
    """
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = MallocInfo
    gc.disable()
    yield lambda: (info := mallinfo()).uordblks + info.hblkhd
    gc.enable()


@pytest.mark.once
def test_calls_leak_nothing(op, heap_bytes):
    call, count = op.call("tiny"), 40
    inputs, grad_output, sizes = call.inputs(), call.grad_output(), []
    for _ in range(5):
        for _ in range(count):
            results(call, inputs, grad_output)
        sizes.append(heap_bytes())
    # A cache may grow in some rounds, but a leak does in all.
    assert min(after - before for before, after in pairwise(sizes)) < LEAST_BLOCK * count / 2


@pytest.mark.endurance
def test_training_leaks_nothing(model, heap_bytes):
    network, count = model.build(), 10_000
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)

    def train(steps):
        for step in range(steps):
            optimizer.zero_grad()
            loss = network(model.batch(1 + step % 5)).square().mean()
            if step % 8:  # A graph that is dropped unused must be freed too.
                loss.backward()
                optimizer.step()
        assert loss.isfinite()
        return sys.getallocatedblocks(), heap_bytes()

    # Python's lists of free objects take 2,000 steps to fill.
    before, after = train(3000), train(count)
    objects, size = (late - early for early, late in zip(before, after, strict=True))
    print(f"{model}: {objects:+} objects and {size:+} bytes")
    assert objects < count / 10
    assert size < LEAST_BLOCK * count / 10

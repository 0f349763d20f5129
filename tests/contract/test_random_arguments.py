"""A valid call with its arguments changed at random is either refused, or right.

They stay on the CPU: bad offsets on a GPU fail an assertion, which ends the process's use of it.
"""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.accuracy import results
from support.mutations import describe, mutate, tensors_in, widen
from support.recorder import Recorder, has_compiled_kernel

pytestmark = pytest.mark.samples("tiny", "typical", "case", "empty")

SETTINGS = "engine", "mode", "sizes"  # They choose what is tested.


def draw_call(rng, calls):
    return rng.choice([call for call in calls if sum(map(math.prod, call.sample.shapes)) < 12_000])


def draw_arguments(rng, function, valid):
    """Never those whose result would take long to fill, and might yet be allocated."""
    while True:
        arguments = mutate(rng, valid)
        try:
            on_meta = function(*(a.to("meta") if torch.is_tensor(a) else a for a in arguments))
            size = sum(tensor.numel() for tensor in tensors_in(on_meta))
        except Exception:  # A shape function may fail in any way on what the op refuses.
            size = 0
        if not 10**6 < size < 2**42:
            print(function, *describe(arguments), sep="\n  ")  # Shown on failure.
            return arguments


def unless_refused(function, arguments, in_python):
    """Any other exception is a slip, and no message for a user."""
    refusals = (RuntimeError, TypeError, ValueError) if in_python else RuntimeError
    try:
        return function(*arguments)
    except refusals:
        return None
    except IndexError as error:
        if not str(error).startswith("dim "):  # As in torch.
            raise
        return None


def assert_agree(actual, reference, arguments):
    """This looks for a misplaced term, among values near 1. Rounding has its own tests."""
    try:
        exact = reference(*widen(arguments))
    except RuntimeError:
        if all(tensor.numel() for tensor in tensors_in([arguments, actual])):
            raise
        exact = [t.nan_to_num() for t in tensors_in(actual)]  # Torch refuses some empty layers.
    for got, want in zip(tensors_in(actual), tensors_in(exact), strict=True):
        if got.is_floating_point():
            want = want.to(got.dtype)
            size = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
            eps = torch.finfo(got.dtype).eps * (4 if got.dtype.itemsize == 2 else 256)
            torch.testing.assert_close(got, want, rtol=0, atol=eps * max(size, 1), equal_nan=True)


@pytest.mark.fuzz(100)
def test_random_arguments_of_functions(calls, rng):
    call = draw_call(rng, calls)
    valid = call.arguments(call.inputs())
    names = [name for name in valid if name not in SETTINGS]

    def by_position(function):
        return lambda *values: function(**valid | dict(zip(names, values, strict=True)))

    print(call, names)
    function, reference = map(by_position, (call.op.function, call.op.reference))
    arguments = draw_arguments(rng, function, [valid[name] for name in names])
    actual = unless_refused(function, arguments, in_python=True)
    if actual is not None:
        assert_agree(actual, reference, arguments)


class WithoutKernels(TorchDispatchMode):
    """Runs each of our ops, and those that it calls, by its reference."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace in ("aten", "prims", "mkldnn"):
            return op(*args, **(kwargs or {}))
        with self:
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)


@pytest.mark.kernels
@pytest.mark.fuzz(200)
def test_random_arguments_of_registered_ops(calls, rng, monkeypatch):
    recorded = []
    while not recorded:  # Some calls reach no compiled kernel.
        call = draw_call(rng, calls)
        with Recorder(call.op.package, kernels=rng.random() < 0.6) as recorder:
            results(call, call.inputs(), call.grad_output())
        recorded = recorder.calls
    op, valid, _ = rng.choice(recorded)
    arguments = draw_arguments(rng, op, valid)
    actual = unless_refused(op, arguments, in_python=not has_compiled_kernel(op, valid))
    # A recurrence's inner ops have no reference, and its reserve is from other arguments.
    if actual is None or (call.op.recurrent and op.name() != "cudnn_rnn::recurrence"):
        return
    monkeypatch.setattr(call.op.extension, "backend", lambda device: None)

    def reference(*values):
        with WithoutKernels():
            return op(*values)

    assert_agree(actual, reference, arguments)

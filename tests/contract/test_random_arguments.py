"""A valid call with its arguments changed at random is either refused for a reason, or right.

They stay on the CPU: bad offsets on a GPU fail an assertion, which ends the process's use of it.
"""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.accuracy import results
from support.mutations import describe, is_enormous, mutate, tensors_in, widen
from support.recorder import Recorder, has_compiled_kernel
from support.refusals import is_justified, repaired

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


def attempt(function, arguments, in_python):
    """The result, or the refusal. Any other exception is a slip, and no message for a user."""
    refusals = (RuntimeError, TypeError, ValueError) if in_python else RuntimeError
    try:
        return function(*arguments)
    except refusals as error:
        return error
    except IndexError as error:
        if not str(error).startswith("dim "):  # As in torch.
            raise
        return error


def takes(reference, arguments):
    try:
        reference(*arguments)
    except Exception:  # It is unchecked, so it may fail in any way.
        return False
    return True


def assert_agree(actual, reference, arguments):
    """This looks for a misplaced term, among values near 1. Rounding has its own tests."""
    exact = reference(*widen(arguments))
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
    for _ in names:
        outcome = attempt(function, arguments, in_python=True)
        if not isinstance(outcome, Exception):
            return assert_agree(outcome, reference, arguments)
        given = dict(zip(names, arguments, strict=True))
        if (
            is_enormous(arguments)
            or not takes(reference, arguments)
            or is_justified(outcome, given, valid)
        ):
            return None
        # A reference broadcasts. So the error must ask for a shape, with which the call is right.
        given = repaired(outcome, given)
        assert given is not None, f"the reference takes this call, but: {outcome}"
        arguments = list(given.values())
    pytest.fail("the errors never led to a valid call")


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
    actual = attempt(op, arguments, in_python=not has_compiled_kernel(op, valid))
    # A recurrence's inner ops have no reference, and its reserve is from other arguments.
    if isinstance(actual, Exception) or (
        call.op.recurrent and op.name() != "cudnn_rnn::recurrence"
    ):
        return
    monkeypatch.setattr(call.op.extension, "backend", lambda device: None)

    def reference(*values):
        with WithoutKernels():
            return op(*("native" if isinstance(v, str) and v == "cudnn" else v for v in values))

    if call.op.statistics and arguments[0].dtype != torch.float64:
        actual = [t.float() if t.dtype == torch.float64 else t for t in tensors_in(actual)]
    assert_agree(actual, reference, arguments)

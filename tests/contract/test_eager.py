"""Plain eager calls skip the dispatcher. Nothing but their speed may show it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from support.accuracy import results
from support.recorder import Recorder

pytestmark = [pytest.mark.once, pytest.mark.samples("typical")]


def test_the_dispatcher_gives_the_same_bits(call, device):
    inputs, grad_output = call.inputs(device), call.grad_output(device)
    with Recorder(call.op.package) as recorder:
        dispatched = results(call, inputs, grad_output)
    assert recorder.calls
    torch.testing.assert_close(results(call, inputs, grad_output), dispatched, rtol=0, atol=0)


@pytest.mark.ops(where=lambda op: not op.yields_to_torch)
def test_a_function_mode_sees_the_public_op(call):
    names = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "namespace", None) == call.op.package:
                names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Watcher():
        call(*call.inputs())
    assert names
    assert not any(name.startswith("_") for name in names)


@pytest.mark.ops(where=lambda op: not (op.recurrent or op.yields_to_torch))
def test_a_tensor_subclass_gets_the_op(call):
    first, second = call.inputs(), call.inputs()
    both = call(*map(TwoTensor, first, second))
    # nhwc-conv hands a subclass torch's own ops, which round otherwise.
    bound = 1e-4 if call.op.package == "nhwc_conv" else 0
    torch.testing.assert_close((both.a, both.b), (call(*first), call(*second)), rtol=0, atol=bound)


def test_a_lazy_negation_is_resolved(call):
    inputs, grad_output = call.inputs(), call.grad_output()
    *lazy, lazy_grad = (torch.complex(t, -t).conj().imag for t in (*inputs, grad_output))
    assert lazy_grad.is_neg()
    torch.testing.assert_close(results(call, lazy, lazy_grad), results(call, inputs, grad_output))

"""Errors that every op raises. A package's own tests cover its shapes and geometry."""

import pytest
import torch

from support.accuracy import results
from support.recorder import Recorder

pytestmark = pytest.mark.samples("typical")


@pytest.mark.once
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: t.tolist(), TypeError, "must be a tensor, but is a list"),
        (lambda t: t.long(), TypeError, r"must be float32, .* but is torch\.int64"),
        (lambda t: t.cfloat(), TypeError, r"must be float32, .* but is torch\.complex64"),
        (lambda t: t.to_sparse(), TypeError, "must be a dense tensor"),
        (lambda t: torch.nested.as_nested_tensor(list(t)), TypeError, "must be a dense tensor"),
        (lambda t: t[0], ValueError, r"must have shape \(N, .*\), but has shape"),
    ],
    ids=["list", "integer", "complex", "sparse", "nested", "rank"],
)
def test_the_error_names_the_argument(call, spoil, error, message, device):
    for index, name in enumerate(call.op.tensor_names):
        inputs = call.inputs(device)
        inputs[index] = spoil(inputs[index])
        with pytest.raises(error, match=f"^{name} {message}"):
            call(*inputs)


@pytest.mark.once
@pytest.mark.parametrize(("target", "error"), [("meta", ValueError), (torch.float64, TypeError)])
def test_tensors_must_agree(call, target, error, device):
    for index, name in list(enumerate(call.op.tensor_names))[1:]:
        inputs = call.inputs(device)
        inputs[index] = inputs[index].to(target)
        with pytest.raises(error, match=f"^{name} must be .*{target}"):
            call(*inputs)


def spoiled(argument):
    """Values that no registered op may take in place of a valid one."""
    if torch.is_tensor(argument):
        return [argument[0], argument[None], argument.int()]
    if isinstance(argument, list):
        return [[-1] * len(argument), [2**63 - 1] * len(argument), [-(2**63)] * len(argument), []]
    if isinstance(argument, str):
        return ["", "unknown"]
    if isinstance(argument, torch.dtype):
        return [torch.int8, torch.float64]
    return [] if isinstance(argument, bool) else [-1, 2**62]


@pytest.mark.kernels
def test_registered_ops_check_for_themselves(call, device):
    with Recorder(call.op.package) as recorder:
        results(call, call.inputs(device), call.grad_output(device))
    assert recorder.calls
    for op, args, _ in recorder.calls:
        for index, argument in enumerate(args):
            for value in spoiled(argument):
                with pytest.raises(RuntimeError):
                    op(*args[:index], value, *args[index + 1 :])


@pytest.mark.once
def test_a_registered_op_refuses_a_meta_tensor_beside_real_ones(call, device):
    with Recorder(call.op.package) as recorder:
        call(*call.inputs(device))
    ((op, args, _),) = recorder.calls
    for index in range(1, len(call.op.tensor_names)):
        with pytest.raises(RuntimeError, match="on one device"):
            op(*args[:index], args[index].to("meta"), *args[index + 1 :])

"""Errors that every op raises. A package's own tests cover its shapes and geometry."""

import pytest
import torch

from support.accuracy import results
from support.recorder import Recorder, has_compiled_kernel

pytestmark = pytest.mark.samples("typical")


def assert_each_is_refused(call, device, spoil, error, message):
    for index, name in enumerate(call.op.tensor_names):
        inputs = call.inputs(device)
        inputs[index] = spoil(inputs[index])
        with pytest.raises(error, match=f"^{name} {message}"):
            call(*inputs)


@pytest.mark.once
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.tolist(), "must be a tensor( or a number)?, but is a list"),
        (lambda t: t.to_sparse(), "must be a dense tensor"),
        (lambda t: torch.nested.as_nested_tensor(list(t)), "must be a dense tensor"),
    ],
    ids=["list", "sparse", "nested"],
)
def test_not_a_dense_tensor(call, spoil, message, device):
    assert_each_is_refused(call, device, spoil, TypeError, message)


@pytest.mark.once
@pytest.mark.ops(where=lambda op: not op.takes_any_dtype)
@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=str)
def test_a_wrong_dtype(call, dtype, device):
    message = f"must be float32, .* but is {dtype}"
    assert_each_is_refused(call, device, lambda t: t.to(dtype), TypeError, message)


@pytest.mark.once
@pytest.mark.ops(where=lambda op: not op.takes_any_rank)
def test_a_wrong_rank(call, device):
    message = r"must have shape \([A-Z].*\), but has shape"
    assert_each_is_refused(call, device, lambda t: t[0], ValueError, message)


@pytest.mark.once
@pytest.mark.ops(where=lambda op: len(op.tensor_names) > 1)
@pytest.mark.parametrize(("target", "error"), [("meta", ValueError), (torch.float64, TypeError)])
def test_tensors_must_agree(call, target, error, device):
    for index, name in list(enumerate(call.op.tensor_names))[1:]:
        inputs = call.inputs(device)
        inputs[index] = inputs[index].to(target)
        if call.op.promotes and error is TypeError:
            expected = call(*(tensor.to(target) for tensor in inputs))
            torch.testing.assert_close(call(*inputs), expected, rtol=0, atol=0)
            continue
        with pytest.raises(error, match=f"^{name} must be .*{target}"):
            call(*inputs)


def spoiled(argument, any_rank):
    """Values that no registered op may take in place of a valid one."""
    if torch.is_tensor(argument):
        return [argument.short(), *([] if any_rank else [argument[0], argument[None]])]
    if isinstance(argument, list) and isinstance(argument[0], bool):
        return [[]]
    if isinstance(argument, list):
        return [[-1] * len(argument), [2**63 - 1] * len(argument), [-(2**63)] * len(argument), []]
    if isinstance(argument, str):
        return ["", "unknown"]
    if isinstance(argument, torch.dtype):
        return [torch.int8, torch.float64]
    return [] if argument is None or isinstance(argument, (bool, float)) else [-1, 2**62]


@pytest.mark.kernels
@pytest.mark.parametrize("kernels", [False, True], ids=["outermost", "compiled"])
def test_registered_ops_check_for_themselves(call, kernels, device):
    with Recorder(call.op.package, kernels=kernels) as recorder:
        results(call, call.inputs(device), call.grad_output(device))
    assert recorder.calls
    for op, args, _ in recorder.calls:
        in_python = () if has_compiled_kernel(op, args) else (TypeError, ValueError)
        for index, argument in enumerate(args):
            for value in spoiled(argument, any_rank=index == 0 and call.op.takes_any_rank):
                with pytest.raises((RuntimeError, *in_python)):
                    op(*args[:index], value, *args[index + 1 :])


@pytest.mark.once
def test_a_registered_op_refuses_a_meta_tensor_beside_real_ones(call, device):
    with Recorder(call.op.package) as recorder:
        results(call, call.inputs(device), call.grad_output(device))
    for op, args, _ in recorder.calls:
        for index in (k for k in range(1, len(args)) if torch.is_tensor(args[k])):
            with pytest.raises(RuntimeError, match="on one device"):
                op(*args[:index], args[index].to("meta"), *args[index + 1 :])


@pytest.mark.once
def test_a_registered_op_refuses_none_for_a_tensor(call, device):
    with Recorder(call.op.package) as recorder:
        results(call, call.inputs(device), call.grad_output(device))
    for op, args, _ in recorder.calls:
        for index, declared in enumerate(op._schema.arguments):
            if str(declared.type) == "Tensor":
                with pytest.raises(RuntimeError, match="must be a tensor, but is None"):
                    op(*args[:index], None, *args[index + 1 :])

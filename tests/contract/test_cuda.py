"""What is promised of CUDA tensors: with a GPU, with only a CUDA torch, and with neither."""

import importlib
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from gradops_utils import MissingKernelsWarning
from support.accuracy import assert_accurate, results
from support.layouts import channels_last
from support.recorder import Recorder

pytestmark = [pytest.mark.once, pytest.mark.samples("typical")]

needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


def build_info(call):
    return importlib.import_module(call.op.package).build_info()


def recorded_calls(call, backend="cuda"):
    """The compiled ops of a step on the CPU, when it is routed as on `backend`."""
    routing = mock.patch.dict(call.op.extension._backends, cpu=backend)
    with routing, Recorder(call.op.package, kernels=True) as recorder:
        results(call, call.inputs(), call.grad_output())
    assert recorder.calls
    return recorder.calls


def registered_by(op, key):
    """The file that registered the op's kernel for a dispatch key."""
    table = torch._C._dispatch_dump(op.name())
    return next(line for line in table.splitlines() if line.startswith(f"{key}:"))


shares_inner_ops = pytest.mark.ops(where=lambda op: not op.recurrent)


def test_cpu_tensors_reach_the_compiled_kernels(call):
    assert all("ops.cpp" in registered_by(op, "CPU") for op, *_ in recorded_calls(call, "cpu"))


@pytest.mark.gpu
@needs_cuda_torch
@shares_inner_ops
def test_the_cuda_library_loads_and_registers_every_op(call):
    info = build_info(call)
    if (info["cuda_version"] or "").split(".")[0] != torch.version.cuda.split(".")[0]:
        pytest.skip(f"no CUDA kernels for this torch: {info['cuda_problem']}")
    assert info["cuda_loaded"], info["cuda_problem"]
    assert info["cuda_archs"]
    assert all("ops.cpp" in registered_by(op, "CUDA") for op, *_ in recorded_calls(call))


@needs_cuda_torch
def test_fake_cuda_tensors_follow_layout_and_autocast(call, monkeypatch):
    inputs = list(map(channels_last, call.inputs()))
    expected, layouts = call(*inputs), [(tensor.shape, tensor.stride()) for tensor in inputs]
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cuda", torch.float16):
        output = call(*(torch.empty_strided(*layout, device="cuda") for layout in layouts))
    assert output.device.type == "cuda"
    assert output.dtype == (torch.float16 if call.op.autocast_lowers else torch.float32)
    assert (output.shape, output.stride()) == (expected.shape, expected.stride())


@shares_inner_ops
def test_without_cuda_kernels_the_reference_runs_with_one_warning(call, monkeypatch):
    if build_info(call)["cuda_loaded"]:
        pytest.skip("the CUDA kernels are loaded")
    monkeypatch.setattr(call.op.extension, "_warned", False)
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for op, args, expected in recorded_calls(call):
            with torch.no_grad():
                actual = op.redispatch(cuda, *args)
            pair = actual if len(expected) > 1 else (actual,), expected
            if call.op.statistics:
                pair = [[result.float() for result in each] for each in pair]
            torch.testing.assert_close(*pair)
    (warning,) = (w for w in caught if w.category is MissingKernelsWarning)
    remedy = "GRADOPS_CUDA=on" if torch.version.cuda else "needs a CUDA build of torch"
    assert remedy in str(warning.message)


@pytest.mark.gpu
def test_a_step_never_synchronises(call, gpu):
    inputs, grad_output = call.inputs(gpu), call.grad_output(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(call, inputs, grad_output)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(call, inputs, grad_output, actual)


@pytest.mark.gpu
def test_a_step_waits_its_turn_on_a_side_stream(call, gpu):
    """Its tensors arrive late there, so a launch on any other stream reads NaN."""
    tensors = [*call.inputs(gpu), call.grad_output(gpu)]
    late = [torch.full_like(tensor, torch.nan) for tensor in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results(call, late[:-1], late[-1])  # A first launch may wait for the whole device.
        torch.cuda._sleep(200_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        actual = results(call, late[:-1], late[-1])
    torch.cuda.synchronize()
    assert_accurate(call, tensors[:-1], tensors[-1], actual)


@pytest.mark.gpu
def test_a_step_is_captured_in_a_graph(call, gpu):
    fresh, captured = ([*call.inputs(gpu), call.grad_output(gpu)] for _ in range(2))
    *inputs, grad_output = captured
    results(call, inputs, grad_output)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = results(call, inputs, grad_output)
    for target, source in zip(captured, fresh, strict=True):
        target.copy_(source)
    graph.replay()
    assert_accurate(call, inputs, grad_output, actual)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_device_that_is_not_the_current_one(call):
    with torch.cuda.device(0):
        assert_accurate(call, call.inputs("cuda:1"), call.grad_output("cuda:1"))

"""opcheck, torch.compile and torch.export."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support.accuracy import assert_accurate, results
from support.layouts import channels_last, contiguous
from support.recorder import Recorder

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # The caches do not notice that an op's Python rules have changed.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def as_leaf(argument, is_constant=False):
    if not torch.is_tensor(argument):
        return list(map(as_leaf, argument)) if isinstance(argument, list) else argument
    is_variable = argument.is_floating_point() and not is_constant
    return argument.detach().clone().requires_grad_(is_variable)


def constants_of(raw_op):
    """For each argument, whether the op has no derivative by it. An inner op has none at all."""
    is_inner = raw_op.__name__.startswith("_")
    return [is_inner or each.name in ("mean", "variance") for each in raw_op._schema.arguments]


@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_opcheck_of_every_op_in_a_training_step(op, layout, device):
    call = op.call("tiny")
    inputs = [layout(tensor) for tensor in call.inputs(device)]
    with Recorder(op.package) as recorder:
        results(call, inputs, call.grad_output(device))
        call(inputs[0].requires_grad_(), *inputs[1:]).sum().backward()
    assert len(recorder.calls) >= 4
    for raw_op, args, _ in recorder.calls:
        torch.library.opcheck(raw_op, list(map(as_leaf, args, constants_of(raw_op))))


@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_inductor(op, layout, device):
    call = op.call("typical")
    inputs, grad_output = [layout(t) for t in call.inputs(device)], call.grad_output(device)
    compiled = torch.compile(lambda *tensors: call(*tensors), fullgraph=True)
    assert_accurate(call, inputs, grad_output, results(compiled, inputs, grad_output))


def test_dynamic_shapes_compile_once(op, device):
    model, counter = op.call("typical").module().to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    # Dynamo would trace a norm a second time to fix its eps, as it does with torch's.
    floats = torch._dynamo.config.patch(specialize_float=bool(op.statistics))
    with torch.fx.experimental._config.patch(use_duck_shape=False), floats:
        for call in op.calls("typical", "resized"):
            inputs, grad_output = call.inputs(device), call.grad_output(device)
            assert_accurate(call, inputs, grad_output, results(compiled, inputs, grad_output))
    assert counter.frame_count == 1


def test_autocast_inside_compile(op, device):
    call = op.call("typical")
    inputs = call.inputs(device)
    compiled = torch.compile(lambda *tensors: call(*tensors), fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(compiled(*inputs), call(*inputs), rtol=0, atol=0)


@pytest.mark.costly
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_resizes_and_differentiates(op, strict, device):
    typical, call = op.call("typical"), op.call("resized")
    example = tuple(typical.inputs(device))
    dynamic = torch.export.ShapesCollection()
    for tensor in example:
        dynamic[tensor] = dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO)
    module, file = typical.module().to(device), io.BytesIO()
    program = torch.export.export(module, example, dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    exported = torch.export.load(file).module()

    inputs, grad_output = tuple(call.inputs(device)), call.grad_output(device)
    assert_accurate(call, inputs, grad_output, results(exported, inputs, grad_output))
    tangents = tuple(call.inputs(device))
    torch.testing.assert_close(
        torch.func.jvp(exported, inputs, tangents), torch.func.jvp(call.reference, inputs, tangents)
    )


def test_compiled_autograd(op, device):
    call = op.call("typical")
    inputs, grad_output = (
        [t.requires_grad_() for t in call.inputs(device)],
        call.grad_output(device),
    )
    output = call(*inputs)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: output.backward(grad_output), backend="aot_eager")()
    assert_accurate(call, inputs, grad_output, [output, *(tensor.grad for tensor in inputs)])

"""What a backward pass computes and keeps."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.accuracy import results
from support.recorder import Recorder

pytestmark = pytest.mark.samples("typical")


@pytest.mark.parametrize("others", ["frozen", "leaves", "computed"])
@pytest.mark.parametrize("how", ["grad", "backward"])
def test_only_the_gradient_asked_for_is_computed(call, others, how, device):
    inputs, grad_output = call.inputs(device), call.grad_output(device)
    for index, expected in enumerate(results(call, inputs, grad_output)[1:]):
        leaves = [
            t.detach().requires_grad_(k == index or others != "frozen")
            for k, t in enumerate(inputs)
        ]
        output = call(*(leaf * 1 if others == "computed" else leaf for leaf in leaves))
        with Recorder(call.op.package) as recorder:
            if how == "grad":
                (grad,) = torch.autograd.grad(output, leaves[index], grad_output)
            else:
                output.backward(grad_output, inputs=leaves[index])
                grad = leaves[index].grad
        assert torch.equal(grad, expected)
        computed = sum(t.numel() for *_, outputs in recorder.calls for t in outputs)
        is_passed_on = grad.shape == grad_output.shape and torch.equal(grad, grad_output)
        assert call.op.composes_gradients or computed == (0 if is_passed_on else grad.numel())


def test_only_what_a_gradient_needs_is_kept(call, device):
    for index, needed in enumerate(call.op.saves):
        inputs = [t.requires_grad_(k == index) * 1 for k, t in enumerate(call.inputs(device))]
        positions = {tensor.data_ptr(): k for k, tensor in enumerate(inputs)}
        alive = [weakref.ref(tensor.untyped_storage()) for tensor in inputs]
        saved = set()

        def pack(tensor, saved=saved):
            if tensor.is_floating_point():
                saved.add(tensor.data_ptr())

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
            output = call(*inputs)
        del inputs
        assert output.grad_fn is not None
        positions[output.data_ptr()] = "output"
        if call.op.recurrent and call.op.extension.backend(output.device) == "cuda":
            # cuDNN needs its output, which the adapter hides.
            positions |= dict.fromkeys(list(saved - set(positions))[:1], 0)
        assert len(saved - set(positions)) == call.op.saves_intermediates
        kept = {positions[address] for address in saved & set(positions)}
        assert kept == needed | ({"output"} if call.op.saves_output else set())
        # `pack` kept nothing, so whatever lives on was held behind save_for_backward's back.
        assert not any(storage() is not None for storage in alive)


@pytest.mark.once
def test_overwriting_a_saved_input_is_an_error(call, device):
    for index in range(len(call.op.saves)):
        inputs = [tensor.requires_grad_() * 1 for tensor in call.inputs(device)]
        loss = call(*inputs).sum()
        inputs[index].add_(1)
        if any(index in needed for needed in call.op.saves):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        else:
            loss.backward()


@pytest.mark.once
def test_parameters_can_be_offloaded_between_the_passes(call, device):
    inputs, grad_output = call.inputs(device), call.grad_output(device)
    parameters = [torch.nn.Parameter(tensor.clone()) for tensor in inputs]
    output = call(*parameters)
    for index, (parameter, copy) in enumerate(zip(parameters, inputs, strict=True)):
        if index in call.op.reshaped or (call.op.recurrent and index not in call.op.shared):
            continue  # What is saved is a view of it.
        parameter.untyped_storage().resize_(0)
        parameter.data = copy
    grads = torch.autograd.grad(output, parameters, grad_output)
    assert all(map(torch.equal, grads, results(call, inputs, grad_output)[1:]))


@pytest.mark.once
def test_retain_graph(call, device):
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device)]
    output = call(*inputs)
    loss = (output if call.op.saves_output else output.relu_()).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, inputs)))


@pytest.mark.once
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(call, reentrant, device):
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device)]
    grad_output = call.grad_output(device)
    checkpoint(call, *inputs, use_reentrant=reentrant).backward(grad_output)
    expected = results(call, inputs, grad_output)[1:]
    assert all(map(torch.equal, (tensor.grad for tensor in inputs), expected))


@pytest.mark.once
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad(call, mode, device):
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device)]
    with mode():
        output = call(*inputs)
        assert not torch.is_grad_enabled()
    assert not output.requires_grad
    assert torch.equal(output, call(*inputs))


@pytest.mark.once
@pytest.mark.samples("typical")
def test_a_gradient_that_wraps_several_tensors(call, device):
    """Each op that it meets runs once for each of them."""
    from torch.testing._internal.two_tensor import TwoTensor

    inputs, given = call.inputs(device), [call.grad_output(device) for _ in range(2)]
    _, *both = results(call, inputs, TwoTensor(*given))
    for grad_output, part in zip(given, "ab", strict=True):
        expected = results(call, inputs, grad_output)[1:]
        torch.testing.assert_close([getattr(grad, part) for grad in both], expected)

"""Strides, memory formats, and extreme sizes."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from support.accuracy import assert_accurate, results
from support.layouts import LAYOUTS, channels_last, contiguous, cropped_channels_last
from support.recorder import Recorder
from support.spec import Call


@pytest.mark.samples("typical")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides_in_any_tensor(call, layout, dtype, device):
    tensors = [*call.inputs(device, dtype), call.grad_output(device, dtype)]
    everything = range(len(tensors))
    for chosen in [everything, *([index] for index in everything)]:
        *inputs, grad_output = (layout(t) if k in chosen else t for k, t in enumerate(tensors))
        assert_accurate(call, inputs, grad_output)


@pytest.mark.samples("threaded", "case")
def test_channels_last_throughout(call, device):
    inputs = [channels_last(tensor) for tensor in call.inputs(device)]
    assert_accurate(call, inputs, channels_last(call.grad_output(device)))


@pytest.mark.ops(where=lambda op: op.keeps_format)
@pytest.mark.samples("typical")
@pytest.mark.parametrize(
    ("layout", "memory_format"),
    [
        (contiguous, torch.contiguous_format),
        (channels_last, torch.channels_last),
        (cropped_channels_last, torch.channels_last),
    ],
)
def test_memory_format_follows_the_input(call, layout, memory_format, device):
    first, *rest = call.inputs(device)
    output, grad_first, *_ = results(call, [layout(first), *rest], call.grad_output(device))
    assert output.is_contiguous(memory_format=memory_format)
    assert grad_first.is_contiguous(memory_format=memory_format)


@pytest.mark.samples("typical")
def test_inputs_are_untouched(call, device):
    tensors = [*call.inputs(device), call.grad_output(device)]
    copies = [tensor.clone() for tensor in tensors]
    results(call, tensors[:-1], tensors[-1])
    assert all(map(torch.equal, tensors, copies))


@pytest.mark.samples("empty", "long")
def test_empty_and_long_dimensions(call, device):
    assert_accurate(call, call.inputs(device), call.grad_output(device))


@pytest.mark.on_shim
@pytest.mark.ops(where=lambda op: not op.recurrent)  # Its kernels refuse a grid that would be cut.
@pytest.mark.samples("typical", "threaded")
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_accuracy_with_more_blocks_than_a_grid_holds(call, layout, monkeypatch):
    monkeypatch.setenv("CUDA_HOST_MOST_BLOCKS", "2")
    assert_accurate(call, list(map(layout, call.inputs())), layout(call.grad_output()))


@pytest.mark.samples("tiny")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_offsets_beyond_32_bits(call, dtype, device):
    tensors = [*call.inputs(device, dtype), call.grad_output(device, dtype)]
    # Raw storage is not poisoned, so only the pages that are used become real.
    storage = torch.UntypedStorage((2**31 + 2**20) * dtype.itemsize, device=device)
    memory = torch.empty(0, dtype=dtype, device=device).set_(storage)
    for index, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape):
            strides = list(tensor.stride())
            strides[dim] = 2**31 // max(size - 1, 1) + 1
            spread = memory.as_strided(tensor.shape, strides).copy_(tensor)
            *inputs, grad_output = *tensors[:index], spread, *tensors[index + 1 :]
            assert_accurate(call, inputs, grad_output)


@pytest.mark.samples("typical")
@pytest.mark.ops(where=lambda op: not op.sums_batch)
def test_a_result_too_large_to_allocate_is_an_exception(call, device):
    """It is torch's own, since searches for a batch size look for its type and its words."""
    if {"input_size", "lengths", "offsets"} & set(call.sample.options):
        pytest.skip("its options fix the size of the batch")
    if call.sample.options.get("engine") == "cudnn":  # It refuses such sizes; "auto" goes around.
        options = call.sample.options | {"engine": "auto"}
        call = Call(call.op, replace(call.sample, options=options))
    inputs = call.inputs(device)
    vast = [
        t if k in call.op.shared else t[:1].expand(2**46, *t.shape[1:])
        for k, t in enumerate(inputs)
    ]
    kind = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    for mode in nullcontext(), Recorder(call.op.package):  # The latter takes it through the op.
        with mode, pytest.raises(kind, match=r"(?i)tried to allocate"):
            call(*vast)
    assert_accurate(call, inputs, call.grad_output(device))


@pytest.mark.huge
@pytest.mark.samples("huge")
def test_more_elements_than_32_bits_count(call, device):
    """Every sample of the batch is the same one, so each must give its results."""
    batch, dtype = call.sample.shapes[0][0], torch.bfloat16
    shared, shapes = call.op.shared, call.sample.shapes
    shapes = [shape if k in shared else (1, *shape[1:]) for k, shape in enumerate(shapes)]
    inputs = [call.sample.draw(shape).to(device, dtype) for shape in shapes]
    grad_output = torch.randn_like(call.reference(*inputs))
    *many, many_grads = (
        t if k in shared else t.expand(batch, *t.shape[1:])
        for k, t in enumerate((*inputs, grad_output))
    )
    actual = dict(enumerate(results(call, many, many_grads), -1))
    assert max(result.numel() for result in actual.values()) > 2**31
    # A shared tensor's gradient is a sum over the batch, whose size is then a power of two.
    one = [result / batch if k in shared else result[-1:] for k, result in actual.items()]
    assert_accurate(call, inputs, grad_output, one)
    batched = [result for k, result in actual.items() if k not in shared]
    assert all(torch.equal(sample, result[-1]) for result in batched for sample in result)

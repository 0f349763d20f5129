"""Dtypes, accuracy and non-finite values."""

import math

import pytest
import torch

from support.accuracy import assert_accurate, exact_results, results
from support.layouts import channels_last, contiguous
from support.spec import DTYPES


@pytest.mark.samples("tiny", "typical", "threaded", "case", "sums")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy(call, dtype, device):
    assert_accurate(call, call.inputs(device, dtype), call.grad_output(device, dtype))


@pytest.mark.revalued
@pytest.mark.ops(where=lambda op: not op.recurrent)
@pytest.mark.samples("typical", "sums")
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_accuracy_when_rounding_errors_do_not_cancel(call, layout, device):
    """All terms are equal, so they round the same way. How far depends on the value."""
    if call.convolves_in_torch(torch.device(device)) and call.name.startswith("sums"):
        pytest.skip("these sums are torch's")
    tensors = [*call.inputs(device), call.grad_output(device)]
    for _ in range(4):
        *inputs, grad_output = (layout(t.fill_(torch.rand(()).item())) for t in tensors)
        assert_accurate(call, inputs, grad_output)


@pytest.mark.samples("typical")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(call, dtype, device):
    # Values that survive the cast, so that the kernel's error alone is left.
    inputs = [tensor.float().requires_grad_() for tensor in call.inputs(device, dtype)]
    lowered = dtype if call.op.autocast_lowers else torch.float32
    grad_output = call.grad_output(device, lowered)
    with torch.autocast(device, dtype):
        output = call(*inputs)
        assert call(*call.inputs(device, torch.float64)).dtype == torch.float64
    grads = torch.autograd.grad(output, inputs, grad_output)
    assert all(grad.dtype == torch.float32 for grad in grads)
    rounded = [output, *(grad.to(lowered) for grad in grads)]
    assert_accurate(call, [tensor.to(lowered) for tensor in inputs], grad_output, rounded)


@pytest.mark.revalued
@pytest.mark.ops(where=lambda op: not op.has_own_non_finite_rule)
@pytest.mark.samples("typical", "case")
@pytest.mark.costly
@pytest.mark.parametrize("value", [math.nan, math.inf], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_non_finite_value_reaches_what_depends_on_it_and_no_more(call, value, dtype, device):
    clean = [*call.inputs(device, dtype), call.grad_output(device, dtype)]
    ones = [torch.ones_like(tensor) for tensor in clean]
    before = exact_results(call.unsigned, ones[:-1], ones[-1])
    unbatched = call.op.shared | ({len(clean) - 1} if call.op.sums_batch else set())

    for index, tensor in enumerate(clean):
        # The last element of a sample lies next to the first of the following one.
        spots = [tensor[0].numel() - 1, *torch.randint(tensor[0].numel(), (2,)).tolist()]

        def planted(tensors, value, index=index, spots=spots):
            tensors = [tensor.clone() for tensor in tensors]
            tensors[index].view(-1)[spots] = value
            return tensors[:-1], tensors[-1]

        after = exact_results(call.unsigned, *planted(ones, 2))
        exact = exact_results(call.reference, *planted(clean, value))
        actual = results(call, *planted(clean, value))
        for k, (got, want, old, new) in enumerate(zip(actual, exact, before, after, strict=True)):
            finite = got.isfinite().cpu()
            assert not finite[old != new].any()
            # In bfloat16, oneDNN's weight gradient also multiplies pixels by zeros that pad rows.
            # Its other results do so to pair up an odd number of channels, unless we pad those.
            # cuDNN joins small groups into one, with zeros for weights between them.
            is_unpadded = dtype == torch.bfloat16 and call.sample.options.get("engine") == "auto"
            may_spread = k - 1 in call.op.filters or is_unpadded or got.is_cuda
            is_torchs_sum = may_spread and call.convolves_in_torch(got.device)
            assert index in call.op.filters or is_torchs_sum or finite[want.isfinite()].all()
            is_batched = index not in unbatched and (k - 1) % len(clean) not in unbatched
            if is_batched and call.op.statistics != "batch":
                assert finite[1:].all()

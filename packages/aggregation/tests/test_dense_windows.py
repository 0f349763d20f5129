"""Windows of 3x3, 5x5 and 7x7 adjacent taps, which have CUDA kernels of their own."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.accuracy import assert_accurate, exact_results, results
from support.layouts import LAYOUTS, channels_last, contiguous, unaligned
from support.spec import Call

samples = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("samples.py"))))

# Of the features, and of the weight.
DTYPES = [
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float32),
]


def make_call(shape, groups, options):
    return Call(samples.AGGREGATION, samples.aggregation_sample(shape, groups, options))


def tensors_of(call, device, dtype=torch.float32):
    return *call.inputs(device, dtype), call.grad_output(device, dtype)


def unaligned_channels_last(tensor):
    return unaligned(tensor.movedim(1, -1)).movedim(-1, 1)


def gapped_channels_last(tensor):
    """Its first pixel is aligned, and its second is not."""
    return channels_last(torch.cat([tensor, tensor[:, :1]], 1))[:, :-1]


def random_layout(rng):
    misfit = rng.choice([unaligned_channels_last, gapped_channels_last])
    return rng.choice([contiguous, channels_last, misfit, rng.choice(LAYOUTS)])


def random_axis(rng, kernel, pad_mode, longest):
    """(size, padding). The padding is often the usual one, and sometimes exceeds the window."""
    while True:
        size = rng.choice([rng.randint(1, min(longest, 9)), rng.randint(1, longest)])
        padding = rng.choice([kernel // 2, kernel // 2 + 1, rng.randint(0, kernel + 1)])
        most = {"reflect": size - 1, "circular": size}.get(pad_mode, padding)
        if padding <= most and kernel <= size + 2 * padding:
            return size, padding


@pytest.mark.fuzz(150)
def test_random_dense_calls(rng, device):
    kernel = rng.choice([3, 5, 7])
    pad_mode = rng.choice(["zeros", "reflect", "reflect", "replicate", "circular"])
    sides = rng.choice([(12, 20), (12, 20), (70, 4), (6, 140)])
    size, padding = zip(*(random_axis(rng, kernel, pad_mode, side) for side in sides), strict=True)
    groups, group_size = rng.choice([1, 2, 3, 8, 11]), rng.choice([1, 3, 8, 8, 11, 16])
    options = samples.geometry(kernel, 1, padding, 1, pad_mode)
    options["share"] = rng.choice(["modulo", "block"])
    call = make_call((rng.randint(1, 2), groups * group_size, *size), groups, options)

    features, weights = rng.choice(DTYPES)
    tensors = zip(tensors_of(call, device), (features, weights, features), strict=True)
    layouts = [random_layout(rng) for _ in range(3)]
    *inputs, grad_output = (f(t.to(to)) for f, (t, to) in zip(layouts, tensors, strict=True))
    print(call.sample, features, weights, [f.__name__ for f in layouts])  # Shown on failure.
    assert_accurate(call, inputs, grad_output)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((9, 10), samples.geometry((3, 5), padding=1)),
        ((9, 10), samples.geometry(3, (1, 2), 1)),
        ((9, 10), samples.geometry(3, 1, 1, (2, 1))),
        ((9, 10), samples.geometry(3, pad_mode="shift")),
        ((2, 9, 10), samples.geometry((1, 3, 3), 1, (0, 1, 1))),
        ((1, 9, 10), samples.geometry(3, 1, 1, pad_mode="replicate")),
    ],
    ids=["oblong", "strided", "dilated", "shifted", "deep", "padded-depth"],
)
def test_windows_that_are_nearly_dense(size, options, device):
    call = make_call((1, 16, *size), 2, options)
    assert_accurate(call, call.inputs(device), call.grad_output(device))


@pytest.mark.parametrize("size", [(0, 5), (5, 0)])
def test_a_map_that_is_all_padding(size, device):
    call = make_call((2, 16, *size), 2, samples.geometry(3, padding=2, pad_mode="zeros"))
    assert_accurate(call, call.inputs(device), call.grad_output(device))


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("batch", [130, 260])
def test_blocks_that_take_several_chunks_of_channels(batch, layout, device):
    """Such batches give a group's three chunks to two blocks, and to one."""
    call = make_call((batch, 40, 3, 6), 2, samples.geometry(3, padding=1))
    *inputs, grad_output = map(layout, tensors_of(call, device))
    assert_accurate(call, inputs, grad_output)


@pytest.mark.parametrize("channels", [512, 40003])
def test_equal_terms_over_many_channels(channels, device):
    call = make_call((1, channels, 3, 3), 1, samples.geometry(3))
    *inputs, grad_output = (torch.full_like(t, 0.9) for t in tensors_of(call, device))
    assert_accurate(call, inputs, grad_output)


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("pad_mode", ["reflect", "replicate"])
@pytest.mark.parametrize("index", range(3), ids=["input", "weight", "grad_output"])
def test_a_nan_reaches_exactly_what_depends_on_it(index, pad_mode, layout, device):
    call = make_call((2, 33, 6, 11), 3, samples.geometry(5, padding=2, pad_mode=pad_mode))
    tensors = list(tensors_of(call, device))
    tensors[index][0].view(-1)[[0, 67, -1]] = math.nan
    *inputs, grad_output = map(layout, tensors)
    exact = exact_results(call.reference, inputs, grad_output)
    for got, want in zip(results(call, inputs, grad_output), exact, strict=True):
        assert torch.equal(got.isnan().cpu(), want.isnan())


def test_offsets_beyond_32_bits(device):
    call = make_call((2, 18, 4, 5), 2, samples.geometry(3, padding=1))
    tensors = tensors_of(call, device, torch.bfloat16)
    # Raw storage is not poisoned, so only the pages that are used become real.
    storage = torch.UntypedStorage((2**31 + 2**20) * 2, device=device)
    memory = torch.empty(0, dtype=torch.bfloat16, device=device).set_(storage)
    for index, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape):
            strides = list(tensor.stride())
            strides[dim] = 2**31 // (size - 1) + 1
            spread = memory.as_strided(tensor.shape, strides).copy_(tensor)
            *inputs, grad_output = *tensors[:index], spread, *tensors[index + 1 :]
            assert_accurate(call, inputs, grad_output)


@pytest.mark.parametrize("pad_mode", ["reflect", "replicate"])
@pytest.mark.parametrize("share", [{}, {"share": "block"}])
@pytest.mark.parametrize("kernel", [3, 7])
def test_weights_whose_sum_overflows_still_give_the_input_gradient(kernel, share, pad_mode, device):
    options = samples.geometry(kernel, padding=kernel // 2, pad_mode=pad_mode)
    call = make_call((2, 6, 9, 40), 2, options | share)
    x, weight, grad_output = tensors_of(call, device)
    inputs = x * 1e-30, (torch.rand_like(weight) + 2) * 1e38
    expected = exact_results(call.reference, inputs, grad_output.abs() * 1e-30)[1]
    actual = results(call, inputs, grad_output.abs() * 1e-30)[1]
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=0)

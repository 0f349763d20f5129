"""Layers so small that torch's own kernels, or its definitions, go wrong on them."""

import pytest
import torch
import torch.nn.functional as F

import convgrad
from support.accuracy import exact_results, results
from support.layouts import channels_last, contiguous


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("groups", [1, 3])
def test_without_input_channels_the_output_is_the_bias(groups, dtype):
    """Torch's has no channels."""
    x, w, b = (torch.ones(shape, dtype=dtype) for shape in [(2, 0, 4, 5), (6, 0, 3, 2), (6,)])
    for conv in convgrad.conv2d, convgrad.reference.conv:
        assert torch.equal(
            conv(x, w, 7 * b, groups=groups), torch.full((2, 6, 2, 4), 7, dtype=dtype)
        )


@pytest.mark.parametrize(
    ("batch", "inputs", "sets"), [(0, 4, 0), (0, 4, 1), (0, 4, 2), (2, 0, 1), (2, 0, 2)]
)
def test_a_kernels_op_and_its_stand_in_sum_no_terms_to_zero(batch, inputs, sets):
    x, dy, steps = torch.ones(batch, inputs, 5), torch.ones(batch, 3, 4), ([1], [0, 0], [1], 1)
    ops = torch.ops.convgrad
    cases = [
        (
            ops._native_grad_weight,
            (dy, x, [2], sets, *steps, "zeros", False),
            (3 * sets, inputs, 2),
        ),
        (ops._native_grad_weight_norm, (dy, x, [2], *steps, "zeros"), (batch,)),
        (ops._native_grad_bias, (dy[:0], sets), (3 * sets,)),
    ]
    for op, arguments, shape in cases:
        stand_in = op.default._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments)
        assert torch.equal(stand_in, torch.zeros(shape))
        assert torch.equal(op(*arguments), stand_in)


@pytest.mark.kernels
def test_a_kernels_op_crops_only_with_zero_padding():
    x, w = torch.ones(1, 1, 5), torch.ones(1, 1, 2)
    with pytest.raises(RuntimeError, match="padding"):
        torch.ops.convgrad._native_output(x, w, None, [1], [1, -1], [1], 1, "reflect", False)


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize(
    ("input", "weight", "geometry"),
    [
        ((3, 2, 10, 2), (1, 2, 4, 2), ((1, 3), (2, 1), 1)),
        ((3, 16, 2), (16, 16, 2), (3, 1, 1)),
        ((3, 16, 9, 2), (16, 16, 3, 3), (3, (0, 2), 1)),
        ((3, 32, 7, 1), (24, 32, 5, 2), ((3, 2), (2, 3), (1, 2))),
        ((3, 2, 9, 1), (1, 2, 3, 1), ((3, 2), (2, 3), (1, 2))),
        ((3, 2, 9, 2, 5), (16, 2, 1, 4, 3), ((2, 4, 4), (0, 1, 0), 1)),
        ((3, 32, 3, 2, 13), (24, 32, 4, 1, 3), (1, (1, 0, 0), (1, 1, 2))),
    ],
)
def test_the_torch_engine_is_right_where_onednn_is_not(input, weight, geometry, layout, dtype):
    x, w = (layout(torch.randint(-2, 3, shape).to(dtype)) for shape in (input, weight))
    conv = getattr(convgrad, f"conv{x.dim() - 2}d")
    dy = torch.randint_like(conv(x, w, None, *geometry), -2, 3)
    actual = results(lambda *t: conv(*t, None, *geometry, engine="torch"), (x, w), dy)
    exact = exact_results(lambda *t: convgrad.reference.conv(*t, None, *geometry), (x, w), dy)
    assert all(torch.equal(got, want.to(dtype)) for got, want in zip(actual, exact, strict=True))


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    ("input", "stride"),
    [((2, 2, 21, 15), (3, 1)), ((2, 7, 48, 48), 2), ((3, 1, 6, 40), 2), ((2, 15, 24, 36), (2, 3))],
)
def test_a_strided_1x1_layer_of_few_channels(input, stride, engine, dtype):
    """In channels_last, oneDNN's weight gradient is wrong, and corrupts the heap."""

    def integers(shape):
        return channels_last(torch.randint(-1, 2, shape).to(dtype))

    x, w = integers(input), integers((40, input[1], 1, 1))
    y = convgrad.conv2d(x, w, stride=stride)
    assert y.stride() == F.conv2d(x, w, stride=stride).stride()
    dy, wide = integers(y.shape), torch.promote_types(dtype, torch.float64)
    actual = results(lambda *t: convgrad.conv2d(*t, stride=stride, engine=engine), (x, w), dy)
    exact = results(lambda *t: F.conv2d(*t, stride=stride), (x.to(wide), w.to(wide)), dy.to(wide))
    assert all(torch.equal(got, want.to(dtype)) for got, want in zip(actual, exact, strict=True))


@pytest.mark.once
@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [
        ((1, 38, 2, 9), (38, 2, 1, 1), (4, 1)),
        ((5, 32, 9, 1), (32, 4, 1, 1), (1, 3)),
        ((1, 400, 8, 1), (130, 200, 1, 1), (1, 4)),
    ],
)
def test_the_reference_of_a_strided_1x1_layer_with_one_row_or_column(input, weight, stride):
    def conv(x, w):
        return convgrad.reference.conv(x, w, stride=stride, groups=input[1] // weight[1])

    def integers(shape):
        return torch.empty(shape, memory_format=torch.channels_last).random_(-2, 3)

    x, w = integers(input), integers(weight)
    dy = integers(conv(x, w).shape)
    assert all(map(torch.equal, results(conv, (x, w), dy), exact_results(conv, (x, w), dy)))

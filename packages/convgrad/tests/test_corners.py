"""Layers so small that torch's own kernels, or its definitions, go wrong on them."""

import pytest
import torch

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

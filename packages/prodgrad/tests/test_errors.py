"""Bad dimensions, flags and offsets."""

import random

import pytest
import torch

from prodgrad import cumprod, leave_one_out, prod, prod_backward, segment_cumprod, segment_prod

X = torch.ones(4, 3)
OFFSETS = torch.tensor([0, 4])


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prod(X, 2), IndexError, "dim must be from -2 to 1, but is 2"),
        (lambda: cumprod(X, -3), IndexError, "dim must be from -2 to 1, but is -3"),
        (lambda: leave_one_out(X[0, 0], 1), IndexError, "dim must be from -1 to 0, but is 1"),
        (
            lambda: prod(X, (1, -1)),
            ValueError,
            r"dim must not name a dimension twice, but is \(1, -1\)",
        ),
        (lambda: prod(X, ()), ValueError, "dim must name a dimension, or be None"),
        (lambda: prod(X, 1.0), TypeError, "dim must be an int, but is 1.0"),
        (lambda: prod(X, True), TypeError, "dim must be an int, but is True"),
        (lambda: cumprod(X, None), TypeError, "dim must be an int, but is None"),
        (lambda: cumprod(X, (0, 1)), TypeError, r"dim must be an int, but is \(0, 1\)"),
        (lambda: prod(X, 0, 1), TypeError, "keepdim must be a bool, but is 1"),
        (lambda: cumprod(X, 0, reverse="no"), TypeError, "reverse must be a bool, but is 'no'"),
        (lambda: prod(X, dtype="float32"), TypeError, "dtype"),
        (
            lambda: prod_backward(X[0], X, 1),
            ValueError,
            r"grad_output must have .* \(4,\), but .* \(3,\)",
        ),
        (lambda: prod_backward(X[0], X, 0, True), ValueError, r"grad_output must have .* \(1, 3\)"),
        (lambda: segment_prod(X[0, 0], OFFSETS), ValueError, r"input must have shape \(N, ...\)"),
        (lambda: segment_prod(X, [0, 4]), TypeError, "offsets must be a tensor, but is a list"),
        (lambda: segment_prod(X, OFFSETS.float()), TypeError, "offsets must be int32 or int64"),
        (lambda: segment_prod(X, OFFSETS[:0]), ValueError, r"offsets must have shape \(S \+ 1,\)"),
        (lambda: segment_prod(X, OFFSETS[None]), ValueError, r"offsets must .* has shape \(1, 2\)"),
        (
            lambda: segment_prod(X, OFFSETS.to("meta")),
            ValueError,
            "offsets must be on cpu like input",
        ),
    ],
)
def test_the_error_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("offsets", [[0, 3, 2, 4], [-1, 4], [0, 5], [5], [4, 0], [0, 2**62, 4]])
@pytest.mark.parametrize("features", [0, 3])
@pytest.mark.parametrize("function", [segment_prod, segment_cumprod])
def test_bad_offsets(function, features, offsets):
    with pytest.raises(RuntimeError, match="offsets must not decrease, and must lie"):
        function(torch.ones(4, features), torch.tensor(offsets))


def test_the_cpu_names_the_bad_offset(request):
    if request.config.option.kernels.startswith("cuda"):
        message = "device-side assert"
    else:
        message = r"the input's 4 rows, but offsets\[1\] is 3 and offsets\[2\] is 2"
    with pytest.raises(RuntimeError, match=message):
        segment_prod(X, torch.tensor([0, 3, 2, 4]))


@pytest.mark.kernels
def test_kernels_stay_in_bounds_on_any_offsets():
    """The CUDA kernels work before they assert, so this means most under the sanitizers."""
    rng = random.Random(0)
    for _ in range(30):
        rows = rng.choice([0, 5, 300, 5000])
        x = torch.ones(rows, rng.choice([1, 3]))
        values = [-(2**63), 2**63 - 1, 2**32, -1, rows + 1, *rng.choices(range(rows + 1), k=9)]
        offsets = [*rng.choices(values, k=rng.choice([0, 3, 40])), rng.choice(values[:5])]
        offsets = torch.tensor(rng.sample(offsets, len(offsets)))
        for readout, reverse in [("total", False), ("inclusive", False), ("exclusive", True)]:
            form = [0], readout, reverse, False
            grad = x.new_ones(len(offsets) - 1, x.shape[1]) if readout == "total" else x
            with pytest.raises(RuntimeError, match="offsets must not decrease"):
                torch.ops.prodgrad.product(x, None, offsets, *form, x.dtype)
            with pytest.raises(RuntimeError, match="offsets must not decrease"):
                torch.ops.prodgrad.product_backward(x, None, offsets, grad, None, *form)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X[:3], None, [0], "total", False, False), "direction must have shape"),
        ((X, X.double(), None, [0], "total", False, False), "direction must be Float"),
        ((X, None, OFFSETS, [1], "total", False, False), "offsets cut dimension 0"),
        ((X, None, OFFSETS, [0], "total", False, True), "keepdim is only for"),
        ((X, None, None, [0], "total", True, False), "reverse is only for"),
        ((X, None, None, [0, 1], "inclusive", False, False), "dims must name one dimension"),
        ((X, None, None, [1, 1], "total", False, False), "dims must ascend"),
        ((X[0, 0], None, None, [0], "total", False, False), "dims must ascend"),
    ],
)
def test_the_registered_op_checks_for_itself(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.prodgrad.product(*arguments, torch.float32)

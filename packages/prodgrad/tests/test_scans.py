"""`linear_scan` and `segment_linear_scan`, against exact arithmetic and on hard cases."""

import math
from fractions import Fraction
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import hessian, jvp, vmap

from prodgrad import linear_scan, reference, segment_linear_scan
from support.accuracy import results
from support.rational import assert_near
from support.spec import DTYPES

MOST_GROWTH = 256

both_ways = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
real_and_complex = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64], ids=str
)


def recur(gates, inputs, initial, upstream):
    """The states from the initial one on, and the adjoints."""
    states, adjoints, carry = [initial], [], 0
    for gate, input in zip(gates, inputs, strict=True):
        states.append(gate * states[-1] + input)
    for gate, grad in zip(gates[::-1], upstream[::-1], strict=True):
        adjoints.append(carry + grad)
        carry = gate * adjoints[-1]
    return states, adjoints[::-1]


def exact_line(gates, inputs, initial, upstream, accumulator, shared=1):
    """For the output and each gradient, the exact values and the manual's bound beyond an ulp.

    `shared` steps have one gate.
    """
    line = [list(map(Fraction, each)) for each in (gates, inputs, [initial], upstream)]
    (h, r), (big_h, big_r) = (
        recur(a, b, start, g) for a, b, (start,), g in (line, [list(map(abs, x)) for x in line])
    )
    n, gates, eps = len(gates), line[0], Fraction(torch.finfo(accumulator).eps)
    relative, floor = 2 * n * eps, 0
    if accumulator == torch.float32:
        floor = n * MOST_GROWTH * Fraction(2) ** -149

    def of_states(values, sizes):
        return [(x, relative * size + floor) for x, size in zip(values, sizes, strict=True)]

    def product(x, big_x, y, big_y, relative=relative):
        return x * y, relative * big_x * big_y + floor * (1 + big_x + big_y)

    return (
        of_states(h[1:], big_h[1:]),
        [product(r[t], big_r[t], h[t], big_h[t], relative + shared * eps) for t in range(n)],
        of_states(r, big_r),
        [product(gates[0], abs(gates[0]), r[0], big_r[0]) if n else (0, 0)],
    )


def signed(magnitudes):
    return magnitudes * (torch.randint(2, magnitudes.shape) * 2 - 1)


def any_size(count, dtype):
    """From the subnormal numbers to the largest."""
    info = torch.finfo(dtype)
    low, high = math.log2(info.tiny) - 4, math.log2(info.max) - 0.1
    return signed(torch.empty(count, dtype=torch.float64).uniform_(low, high).exp2())


def draw(kind, count, dtype):
    """Gates, and two other tensors. Most gates of a long line are ±1, so fractions stay short."""
    gates = signed(torch.rand(count, dtype=torch.float64) ** 0.1)
    others = torch.randn(2, count, dtype=torch.float64)
    if kind == "growing":
        gates = gates * 1.3
    if kind in ("tiny", "huge"):
        extremes = any_size(count, dtype)
        is_taken = (torch.rand(count) < 0.5) & ((extremes.abs() < 1) | (kind == "huge"))
        gates = extremes.where(is_taken, gates)
        others = any_size(2 * count, dtype).view(2, count).where(torch.rand(2, count) < 0.2, others)
        gates[torch.rand(count) < 0.1] = 0
        others[torch.rand(2, count) < 0.3] = 0
    if count > 1000:
        gates = gates.where(torch.rand(count) < 0.01, signed(torch.ones(count)))
    return gates.to(dtype), *others.to(dtype)


def check_exactly(kind, bounds, is_dense, reverse, dtype, device, accumulator):
    """`bounds` cut one flat tensor into segments, or into the rows of a dense one."""
    count = len(bounds) - 1
    gates, inputs, upstream = draw(kind, bounds[-1], dtype)
    initial = draw(kind, count, dtype)[1]

    def scan(gates, inputs, initial):
        if is_dense:
            rows = gates.view(count, -1), inputs.view(count, -1)
            return linear_scan(*rows, 1, initial=initial, reverse=reverse).flatten()
        offsets = torch.tensor(bounds, device=device)
        return segment_linear_scan(gates, inputs, offsets, initial=initial, reverse=reverse)

    *tensors, grad = (each.to(device) for each in (gates, inputs, initial, upstream))
    order, expected = -1 if reverse else 1, ([], [], [], [])
    for (first, end), start in zip(pairwise(bounds), initial.tolist(), strict=True):
        a, b, g = (each[first:end].tolist()[::order] for each in (gates, inputs, upstream))
        for whole, part in zip(expected, exact_line(a, b, start, g, accumulator), strict=True):
            whole += part[::order]
    names = "output", "gates", "inputs", "initial"
    for got, want, name in zip(results(scan, tensors, grad), expected, names, strict=True):
        assert got.dtype == dtype
        assert_near(got, want, name)


KINDS = ["fading", "growing", "tiny", "huge"]


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "segments"])
def test_short_lines_exactly(is_dense, kind, dtype, device, accumulator):
    bounds = list(range(0, 19 * 13, 13)) if is_dense else [0, 1, 1, 3, 40, 47, 47, 110, 119]
    for reverse in False, True:
        check_exactly(kind, bounds, is_dense, reverse, dtype, device, accumulator(dtype))


@pytest.mark.costly
@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_lines_in_chunks_exactly(kind, dtype, device, accumulator):
    """On the CPU, a line is cut from 2,048 steps on, and a segment from 8,192."""
    turn = KINDS.index(kind) + DTYPES.index(dtype)
    is_dense = turn % 4 != 0
    bounds = [0, 2311] if is_dense else [0, 5, 8300, 8303]
    check_exactly(kind, bounds, is_dense, turn % 3 == 0, dtype, device, accumulator(dtype))


@each_dtype
@pytest.mark.parametrize("shape", [(), (3,), (29, 1), (2, 1, 3), (2, 29, 1)], ids=str)
def test_broadcast_gates_exactly(shape, dtype, device, accumulator):
    gates = draw("growing", math.prod(shape), dtype)[0].view(shape)
    inputs, upstream = torch.randn(2, 2, 29, 3).to(dtype)
    owners = torch.arange(gates.numel()).view(shape).expand_as(inputs)
    states, sums = [], [(0, 0)] * gates.numel()
    tensors = gates.expand_as(inputs), inputs, upstream, owners
    for a, b, g, places in zip(*(t.mT.flatten(0, 1).tolist() for t in tensors), strict=True):
        line = exact_line(a, b, 0, g, accumulator(dtype), inputs.numel() // gates.numel())
        states += line[0]
        for place, (value, slack) in zip(places, line[1], strict=True):
            sums[place] = sums[place][0] + value, sums[place][1] + slack
    *tensors, upstream = (each.to(device) for each in (gates, inputs, upstream))
    output, of_gates, _ = results(partial(linear_scan, dim=1), tensors, upstream)
    assert of_gates.shape == shape
    assert_near(output.mT, states, "output")
    assert_near(of_gates, sums, "gates")


@each_dtype
@pytest.mark.parametrize("gate", [0, 1, -1, 0.99, -1.1, 1e-20, 1e20])
def test_a_number_as_the_gate_is_not_rounded_to_the_dtype(gate, dtype, device, accumulator):
    inputs, upstream = torch.randn(2, 60).to(device, dtype)
    line = exact_line([gate] * 60, inputs.tolist(), 0, upstream.tolist(), accumulator(dtype))
    output, of_inputs = results(lambda b: linear_scan(gate, b, 0), [inputs], upstream)
    assert output.dtype == dtype
    assert_near(output, line[0], "output")
    assert_near(of_inputs, line[2], "inputs")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_lone_float32_gate_stays_wide_beside_16_bits(dtype, device, accumulator):
    gate, ones = torch.tensor(0.998, device=device), torch.ones(200, dtype=dtype, device=device)
    line = exact_line([gate.item()] * 200, [1] * 200, 0, [1] * 200, accumulator(dtype), 200)
    output, of_gate, _ = results(partial(linear_scan, dim=0), [gate, ones], ones)
    assert (output.dtype, of_gate.dtype) == (dtype, torch.float32)
    assert_near(output, line[0], "output")
    assert_near(of_gate, [map(sum, zip(*line[1], strict=True))], "gate")


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [None, (), (256,), (4, 2048, 1), (4, 2048, 256)], ids=str)
def test_nothing_of_full_size_is_allocated_but_results(shape, set_threads):
    set_threads(2)  # Each has scratch of its own.
    inputs, upstream = torch.randn(2, 4, 2048, 256)
    tensors = [inputs] if shape is None else [inputs, torch.rand(shape)]
    with torch.profiler.profile(profile_memory=True) as profile:
        actual = results(lambda b, a=0.9: linear_scan(a, b, 1), tensors, upstream)
    events = profile.profiler.kineto_results.events()
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    large = [size for size in sizes if size >= inputs.nbytes / 4]
    assert large == [each.nbytes for each in actual if each.shape == inputs.shape]


@both_ways
def test_a_gate_of_one_gives_segmented_sums(reverse, device):
    inputs, bounds = torch.randint(-9, 10, (20_000, 2)).float(), [2, 2, 9, 10, 19_000, 19_990]
    expected, flipped = torch.zeros_like(inputs), [0] * reverse
    for first, end in pairwise(bounds):
        expected[first:end] = inputs[first:end].flip(flipped).cumsum(0).flip(flipped)
    offsets = torch.tensor(bounds, device=device, dtype=torch.int32)
    actual = segment_linear_scan(1, inputs.to(device), offsets, reverse=reverse)
    assert torch.equal(actual.cpu(), expected)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_chunks_chain_through_the_initial_state(reverse, dtype, device):
    gates, inputs, upstream = torch.rand(3, 4, 50, 3, dtype=dtype, device=device)

    def whole(gates, inputs, state):
        return linear_scan(gates, inputs, 1, initial=state, reverse=reverse)

    def chained(gates, inputs, state):
        parts, order = [], -1 if reverse else 1
        for a, b in list(zip(gates.split(16, 1), inputs.split(16, 1), strict=True))[::order]:
            parts.append(whole(a, b, state))
            state = parts[-1][:, 0 if reverse else -1]
        return torch.cat(parts[::order], 1)

    tensors = gates, inputs, torch.randn_like(inputs[:, 0])
    torch.testing.assert_close(*(results(f, tensors, upstream) for f in (chained, whole)))


@real_and_complex
@both_ways
@pytest.mark.parametrize("shape", [(30, 1), (30, 40), (5000, 1)], ids=str)
def test_a_zero_gate_resets_a_state_that_has_overflowed(shape, reverse, dtype, device):
    gates, ones = torch.ones(2, *shape, dtype=dtype, device=device)
    gates[:20], gates[20] = 1e30, 0

    def scan(gates, inputs):
        flipped = [0] * reverse
        gates, inputs = gates.flip(flipped), inputs.flip(flipped)
        return linear_scan(gates, inputs, 0, reverse=reverse).flip(flipped)

    upstream = ones.clone()
    upstream[:21] = 0
    output, of_gates, of_inputs = results(scan, [gates, ones], upstream)
    assert output[19].isinf().all()
    assert torch.equal(output[20:], ones[20:].cumsum(0))
    assert not of_gates[:20].any()
    assert not of_inputs[:20].any()
    assert of_gates[21:].isfinite().all()


@real_and_complex
def test_growing_gates_leave_zeros_as_they_are(dtype, device):
    zeros = torch.zeros(5000 if dtype.is_complex else 100_000, dtype=dtype, device=device)
    assert not linear_scan(2, zeros, 0).any()
    if dtype == torch.float32:
        actual = results(partial(linear_scan, dim=0), [zeros + 2, zeros], zeros)
        assert not any(each.any() for each in actual)


@real_and_complex
@pytest.mark.parametrize("lines", [1, 40])
def test_an_unstable_fixed_point_holds_as_in_a_loop(lines, dtype, device):
    shape = (5000 if dtype.is_complex else 100_000) // lines, lines
    ones = torch.ones(shape, dtype=dtype, device=device)
    assert torch.equal(linear_scan(2, -ones, 0, initial=ones[0]), ones)


@real_and_complex
@both_ways
def test_a_fixed_point_holds_in_a_segment_and_for_adjoints(reverse, dtype, device):
    """Each gate of 1.125 is mild, and only their product is large."""
    ones = torch.ones(9000, 2, dtype=dtype, device=device)
    offsets = torch.tensor([0, 100, 9000], device=device)
    upstream = -ones / 8
    upstream[offsets[:-1] if reverse else offsets[1:] - 1] = 1
    scan = partial(segment_linear_scan, 1.125, offsets=offsets, initial=ones[:2], reverse=reverse)
    assert all(torch.equal(each, ones) for each in results(scan, [-ones / 8], upstream))


@real_and_complex
def test_a_zero_state_stays_zero_under_any_gate(dtype, device):
    gates = torch.tensor([math.nan, 1, math.inf, 0, math.nan, 2], device=device).to(dtype)
    inputs = torch.tensor([3, -3, 5, 0, 1, 1], device=device).to(dtype)
    assert linear_scan(gates, inputs, 0).tolist() == [3, 0, 5, 0, 1, 3]


@real_and_complex
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("length", [7, 2500])
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "segments"])
def test_a_non_finite_value_stays_in_its_line(is_dense, length, value, dtype, device):
    offsets = torch.arange(4, device=device) * length

    def scan(gates, inputs, initial):
        if is_dense:
            return linear_scan(gates, inputs, 1, initial=initial)
        flat = segment_linear_scan(gates.flatten(), inputs.flatten(), offsets, initial=initial)
        return flat.view(3, length)

    gates, inputs, upstream = torch.rand(3, 3, length, dtype=dtype, device=device) / 2 + 0.1
    clean = [gates, inputs, inputs[:, 0], upstream]
    expected = results(scan, clean[:3], upstream)
    for index in range(4):
        tensors = [each.clone() for each in clean]
        tensors[index][1] = value
        actual = results(scan, tensors[:3], tensors[3])
        assert not actual[1 if index == 3 else 0][1].isfinite().any()
        torch.testing.assert_close(*([t[::2] for t in each] for each in (actual, expected)))


@real_and_complex
@both_ways
def test_rows_and_states_of_no_segment_are_ignored(reverse, dtype, device):
    gates, inputs, upstream = torch.ones(3, 6, dtype=dtype, device=device)
    gates[[0, 5]] = inputs[[0, 5]] = upstream[[0, 5]] = math.nan
    offsets = torch.tensor([1, 3, 3, 5], device=device)
    initial = torch.tensor([1, math.nan, 1], device=device).to(dtype)

    def scan(gates, inputs, initial):
        return segment_linear_scan(gates, inputs, offsets, initial=initial, reverse=reverse)

    actual = results(scan, [gates, inputs, initial], upstream)
    expected = [[0, 2, 3, 2, 3, 0], [0, 2, 2, 2, 2, 0], [0, 2, 1, 2, 1, 0], [2, 0, 2]]
    assert [each.flip([0] * reverse).tolist() for each in actual] == expected


@pytest.mark.once
def test_the_output_may_be_changed_in_place():
    gates, inputs, upstream = torch.randn(3, 4, 5)
    actual = results(lambda a, b: linear_scan(a, b, 1).relu_(), [gates, inputs], upstream)
    expected = results(lambda a, b: linear_scan(a, b, 1).relu(), [gates, inputs], upstream)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.once
def test_inputs_and_the_initial_state_broadcast_too():
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 5, 3), (5, 1), (3,))]
    torch.testing.assert_close(
        *(
            results(lambda a, b, h, f=f: f(a, b, -2, initial=h), tensors, tensors[0])
            for f in (linear_scan, reference.linear_scan)
        )
    )


@pytest.mark.once
def test_a_compiled_scan_follows_its_number():
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b: linear_scan(a, b, 0), fullgraph=True, backend="aot_eager")
    for gate in 0.5, 0.25, -0.75, 2, 0.5j:
        inputs = torch.randn(5)
        assert torch.equal(compiled(gate, inputs), linear_scan(gate, inputs, 0))


@pytest.mark.once
@pytest.mark.parametrize(
    ("gates", "inputs", "expected"),
    [
        (torch.ones(3, dtype=torch.bool), torch.ones(3), torch.float32),
        (torch.ones(3), torch.ones(3, dtype=torch.int64), torch.float32),
        (torch.ones(3), torch.ones(3).bfloat16(), torch.float32),
        (torch.ones(()).double(), torch.ones(3), torch.float32),
        (torch.ones(3, dtype=torch.complex64), torch.ones(3).double(), torch.complex128),
        (1 + 0j, torch.ones(3), torch.complex64),
        (1, torch.ones(3, dtype=torch.complex128), torch.complex128),
    ],
)
def test_dtypes_promote_as_in_torch(gates, inputs, expected):
    torch.testing.assert_close(linear_scan(gates, inputs, 0), torch.arange(1, 4).to(expected))


def complex_call(module, is_dense, reverse):
    offsets = torch.tensor([1, 3, 3, 5])

    def scan(gates, inputs, initial):
        if is_dense:
            return module(gates, inputs, 0, initial=initial[0], reverse=reverse)
        return module(gates, inputs, offsets, initial=initial, reverse=reverse)

    return scan


def complex_pair(is_dense, reverse=False):
    ours = linear_scan if is_dense else segment_linear_scan
    defined = getattr(reference, ours.__name__)
    return complex_call(ours, is_dense, reverse), complex_call(defined, is_dense, reverse)


def complex_inputs(*shapes, dtype=torch.complex128):
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes or ((6, 1), (6, 2), (3, 2)))


@pytest.mark.once
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "segments"])
class TestComplex:
    @both_ways
    @pytest.mark.parametrize(
        ("gates", "shape"),
        [((37, 3), (37, 3)), ((6, 40), (6, 40)), ((1, 3), (64, 3)), ((), (5, 1)), ((0,), (5, 0))],
    )
    def test_values_and_gradients(self, is_dense, reverse, gates, shape):
        *tensors, upstream = complex_inputs(gates, shape, (3, shape[1]), shape)
        tensors[0] = (tensors[0].sgn() * torch.rand(gates)).conj()
        pair = complex_pair(is_dense, reverse)
        torch.testing.assert_close(*(results(f, tensors, upstream.conj()) for f in pair))

    def test_higher_derivatives(self, is_dense):
        scan, _ = complex_pair(is_dense, reverse=is_dense)
        tensors = [each.requires_grad_() for each in complex_inputs()]
        tensors[0].detach()[2] = 0
        assert gradcheck(scan, tensors, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(scan, tensors, check_fwd_over_rev=True, fast_mode=True)

    def test_transforms(self, is_dense):
        tensors, others = complex_inputs(), complex_inputs()

        def transformed(scan):
            def loss(angles):
                return scan(torch.polar(angles.cos(), angles), *tensors[1:]).abs().square().sum()

            batches = [torch.stack(pair, -1) for pair in zip(tensors, others, strict=True)]
            return [
                jvp(scan, tensors, others),
                vmap(scan, -1)(*batches),
                vmap(scan, (-1, None, None))(batches[0], *tensors[1:]),
                hessian(loss)(tensors[0].real.clone()),
            ]

        torch.testing.assert_close(*map(transformed, complex_pair(is_dense)))

    @pytest.mark.costly
    def test_compilation(self, is_dense):
        torch.compiler.reset()
        scan, defined = complex_pair(is_dense)
        compiled = torch.compile(scan, fullgraph=True, dynamic=not is_dense, backend="aot_eager")
        tensors = complex_inputs()
        with torch.compiler.config.patch(force_disable_caches=True):
            actual = results(compiled, tensors, tensors[1])
        torch.testing.assert_close(actual, results(defined, tensors, tensors[1]))


@pytest.mark.once
def test_a_long_complex_line_is_as_accurate_as_a_real_one():
    gates = torch.polar(torch.rand(20_000) ** 0.01, torch.randn(20_000))
    (inputs,) = complex_inputs((20_000,), dtype=torch.complex64)
    exact = reference.linear_scan(gates.cdouble(), inputs.cdouble(), 0)
    sizes = reference.linear_scan(gates.abs().double(), inputs.abs().double(), 0)
    assert ((linear_scan(gates, inputs, 0) - exact).abs() <= 16 * torch.finfo().eps * sizes).all()


@pytest.mark.once
def test_the_complex_op_passes_opcheck():
    tensors = [torch.view_as_real(each).clone().requires_grad_() for each in complex_inputs()]
    arguments = tensors[1], tensors[0], tensors[2], torch.tensor([1, 3, 3, 5]), 0, True
    torch.library.opcheck(torch.ops.prodgrad.complex_recurrence.default, arguments)


X, OFFSETS = torch.ones(4, 3), torch.tensor([0, 1, 4])


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linear_scan(None, X, 0), TypeError, "gates must be a tensor or a number"),
        (lambda: linear_scan("1", X, 0), TypeError, "gates must be a tensor or a number"),
        (lambda: linear_scan(X, 1.0, 0), TypeError, "inputs must be a tensor"),
        (lambda: linear_scan(1j, None, 0), TypeError, "inputs must be a tensor"),
        (lambda: linear_scan(X.T, X, 0), ValueError, r"gates must broadcast .* \(3, 4\)"),
        (lambda: linear_scan(1, X[0, 0], 0), ValueError, "inputs must have a dimension"),
        (lambda: linear_scan(1, X.long(), 0), TypeError, "inputs must be float32, .* torch.int64"),
        (lambda: linear_scan(X.to(torch.float8_e5m2), X, 0), TypeError, "gates must be float32"),
        (lambda: linear_scan(1, X.chalf(), 0), TypeError, "inputs must be .* torch.complex32"),
        (lambda: linear_scan(X, X, 2), IndexError, "dim must be from -2 to 1"),
        (lambda: linear_scan(X, X, (0,)), TypeError, "dim must be an int"),
        (lambda: linear_scan(X, X, 0, reverse=1), TypeError, "reverse must be a bool"),
        (lambda: linear_scan(X, X, 0, initial=0.0), TypeError, "initial must be a tensor"),
        (lambda: linear_scan(X, X, 0, initial=X[:1]), ValueError, r"initial must .* \(3,\)"),
        (lambda: segment_linear_scan(X, X, [0, 4]), TypeError, "offsets must be a tensor"),
        (lambda: segment_linear_scan(X, X, OFFSETS / 1), TypeError, "offsets must be int32"),
        (lambda: segment_linear_scan(X, X, OFFSETS[:0]), ValueError, "offsets must have shape"),
        (lambda: segment_linear_scan(X, X, OFFSETS, initial=X), ValueError, r"initial .* \(2, 3\)"),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize("gates", [1, 1j])
@pytest.mark.parametrize("offsets", [[0, 3, 2], [-1, 4], [0, 5]], ids=str)
@pytest.mark.parametrize("width", [0, 3])
def test_bad_offsets(gates, offsets, width):
    with pytest.raises(RuntimeError, match="offsets must not decrease"):
        segment_linear_scan(gates, X[:, :width], torch.tensor(offsets))


@pytest.mark.kernels
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize(
    ("gates", "initial", "offsets", "dim", "name"),
    [
        (X[:2], None, None, 0, "gates"),
        (X[0], None, None, 0, "gates"),
        (X.double(), None, None, 0, "gates"),
        (X, X, None, 0, "initial"),
        (X, X[:1], OFFSETS, 0, "initial"),
        (X, X[:1].double(), None, 0, "initial"),
        (X, None, OFFSETS, 1, "offsets"),
        (X, None, None, 2, "dim"),
        (X, None, None, -1, "dim"),
    ],
)
def test_bad_arguments_of_the_ops(gates, initial, offsets, dim, name, is_complex):
    tensors, ops = (X, gates, initial), torch.ops.prodgrad
    if is_complex:
        pairs = (t if t is None else torch.stack([t, t], -1) for t in tensors)
        calls = [partial(ops.complex_recurrence, *pairs, offsets, dim, False)]
    else:
        rest = offsets, 1.0, dim, False
        calls = [
            partial(ops.recurrence, *tensors, *rest),
            partial(ops.recurrence_backward, X, *tensors, *rest, True, True, True),
        ]
    for call in calls:
        with pytest.raises(RuntimeError, match=f"{name} must"):
            call()

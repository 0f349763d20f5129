"""`composite`, `composite_densities` and `offsets_from_indices`."""

import decimal
import math
from decimal import Decimal
from itertools import combinations, pairwise

import pytest
import torch
from torch.func import jvp, vmap

from prodgrad import _offsets, composite, composite_densities, offsets_from_indices, reference
from support.rational import assert_near
from support.recorder import Recorder
from support.spec import DTYPES

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def step(function, tensors, grads, *offsets):
    """The three results, then each tensor's gradient. A gradient of None leaves a result unused."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*leaves, *offsets)
    used = [(y, g.to(y).expand_as(y)) for y, g in zip(outputs, grads, strict=True) if g is not None]
    outputs_used, grads = zip(*used, strict=True)
    return [*outputs, *torch.autograd.grad(outputs_used, leaves, grads, materialize_grads=True)]


def render(values, alphas, kept, of_colour, of_opacity, of_weights, sign):
    """One ray by csrc/render.h. With a `sign` of +1, and magnitudes, no term is subtracted."""
    through = [Decimal(1)]
    for each in kept:
        through.append(through[-1] * each)
    weights = [alpha * light for alpha, light in zip(alphas, through, strict=False)]
    colour = [
        sum(w * value[c] for w, value in zip(weights, values, strict=True))
        for c in range(len(of_colour))
    ]
    adjoint, of_alphas = of_opacity, []
    for i in reversed(range(len(alphas))):
        upstream = of_weights[i] + sum(g * v for g, v in zip(of_colour, values[i], strict=True))
        of_alphas.append(through[i] * (upstream + adjoint))
        adjoint = kept[i] * adjoint + sign * alphas[i] * upstream
    of_values = [w * g for w in weights for g in of_colour]
    return [colour, [sum(weights)], weights, of_values, of_alphas[::-1]]


def mapped(function, numbers):
    return (
        [mapped(function, x) for x in numbers] if isinstance(numbers, list) else function(numbers)
    )


def exact_ray(tensors, grads, accumulator):
    """Each of `step`'s results to 80 digits, and the manual's bound beyond an ulp."""
    largest = [max([1, *t.abs().flatten().tolist()]) for t in (*tensors, *grads)]
    (values, *factors), grads = (mapped(Decimal, [t.tolist() for t in x]) for x in (tensors, grads))
    samples, channels = tensors[0].shape
    alphas, roundings = factors[0], 2 * samples * len(factors) + channels + 4
    kept = [1 - alpha for alpha in alphas]
    if len(factors) == 2:
        depths = [density * delta for density, delta in zip(*factors, strict=True)]
        kept, roundings = [(-depth).exp() for depth in depths], roundings + sum(depths)
        alphas = [1 - each for each in kept]

    def outcome(arguments, sign):
        *results, of_alphas = render(*arguments, sign)
        if len(factors) == 1:
            return [*results, of_alphas]
        triples = (zip(of_alphas, kept, other, strict=True) for other in factors[::-1])
        return [*results, *([g * k * x for g, k, x in each] for each in triples)]

    arguments, info = [values, alphas, kept, *grads], torch.finfo(accumulator)
    # Light that underflows is lost, whatever it would have been multiplied by.
    floor = samples * (channels + 2) * Decimal(info.tiny) * math.prod(map(Decimal, largest))
    return [
        [(x, roundings * Decimal(info.eps) * size + floor) for x, size in zip(*pair, strict=True)]
        for pair in zip(outcome(arguments, -1), outcome(mapped(abs, arguments), 1), strict=True)
    ]


def draw_alphas(kind, count, dtype):
    alphas = torch.rand(count, dtype=torch.float64)
    if kind == "faint":
        return alphas * (1e-5 if dtype == torch.float16 else 1e-12)
    if kind == "opaque":
        alphas = 1 - alphas**8
        alphas[torch.rand(count) < 0.1] = 1
        alphas[torch.rand(count) < 0.3] = 0
        return alphas
    return alphas * 2.1 - 0.3 if kind == "beyond" else alphas / 20


@each_dtype
@pytest.mark.parametrize(
    ("function", "kind"),
    [(f, k) for f in (composite, composite_densities) for k in ("hazy", "faint", "opaque")]
    + [(composite, "beyond")],
)
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "ragged"])
def test_the_bound(is_dense, function, kind, dtype, device, accumulator):
    bounds = list(range(0, 100, 11)) if is_dense else [0, 1, 1, 9, 280 if kind == "hazy" else 50]
    count, rays, channels = bounds[-1], len(bounds) - 1, 7 if is_dense else 3
    tensors = [torch.randn(count, channels), draw_alphas(kind, count, dtype)]
    if function is composite_densities:
        tensors = [tensors[0], tensors[1] * 30, torch.rand(count) ** 2]
    tensors = [each.to(device, dtype) for each in tensors]
    grads = [torch.randn(shape).to(dtype) for shape in ((rays, channels), (rays,), (count,))]

    if is_dense:
        rows = [each.unflatten(0, (rays, -1)) for each in (*tensors, grads[2])]
        actual = step(function, rows[:-1], [*grads[:2], rows[-1]])
    else:
        actual = step(function, tensors, grads, torch.tensor(bounds, device=device))
    with decimal.localcontext(decimal.Context(prec=80)):
        expected = [
            exact_ray(
                [each[first:end] for each in tensors],
                [grads[0][ray], grads[1][ray], grads[2][first:end]],
                accumulator(dtype),
            )
            for ray, (first, end) in enumerate(pairwise(bounds))
        ]
    for index, got in enumerate(actual):
        assert got.dtype == dtype
        assert_near(got, [pair for ray in expected for pair in ray[index]], f"result {index}")


ONE = torch.ones(())


@each_dtype
def test_gradients_pass_through_an_alpha_of_one(dtype, device):
    tensors = torch.tensor([[1], [2], [8]]), torch.tensor([0.5, 1, 0.25])
    actual = step(composite, [t.to(device, dtype) for t in tensors], [ONE, None, None])
    expected = [[1.5], 1, [0.5, 0.5, 0], [[0.5], [0.5], [0]], [-1, 0, 0]]
    assert [each.tolist() for each in actual] == expected
    tensors = tensors[0], torch.tensor([0.5, 1, 0.5])
    actual = step(composite, [t.to(device, dtype) for t in tensors], [ONE, ONE, None])
    assert actual[-1].tolist() == [-1, -0.75, 0]


def test_faint_rays_keep_their_opacity(device):
    values, faint = torch.ones(50, 1, device=device), torch.full((50,), 1e-9, device=device)
    assert 1 - (1 - faint).prod() == 0
    for colour, opacity, _ in (
        composite(values, faint),
        composite_densities(values, faint, values[0]),
    ):
        assert [colour.item(), opacity.item()] == pytest.approx([5e-8] * 2, rel=1e-6, abs=0)


@pytest.mark.parametrize("function", [composite, composite_densities])
def test_empty_rays_and_samples_in_no_ray_give_zeros(function, device):
    values, alphas = torch.full((4, 2), math.nan), torch.full((4,), math.nan)
    values[1:3], alphas[1:3] = 1, 0.5
    tensors = [each.to(device) for each in (values, alphas, alphas)][: 2 + (function != composite)]
    grads = [torch.tensor([math.nan, 1, math.nan])[:, None], ONE, alphas]
    colour, opacity, *others = step(function, tensors, grads, torch.tensor([1, 1, 3, 3]).to(device))
    assert not colour[::2].any()
    assert not opacity[::2].any()
    assert all(not each[::3].any() and each[1:3].isfinite().all() for each in others)
    colour, opacity, weights = function(*(each[:0].expand(3, *each[:0].shape) for each in tensors))
    assert (colour.tolist(), opacity.tolist(), weights.shape) == ([[0, 0]] * 3, [0] * 3, (3, 0))


@each_dtype
@pytest.mark.parametrize("which", [0, 1], ids=["density", "delta"])
def test_an_infinite_density_or_delta_is_opaque(which, dtype, device):
    values, factors = torch.randn(4, 3).to(device, dtype), torch.rand(2, 4).to(device, dtype) + 0.5
    large = factors.clone()
    factors[which, 2], large[which, 2] = math.inf, 60_000
    grads = torch.randn(3), ONE, torch.randn(4)
    actual, expected = (step(composite_densities, [values, *x], grads) for x in (factors, large))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ones = tuple(map(torch.ones_like, (values, *factors)))
    actual, expected = (jvp(composite_densities, (values, *x), ones) for x in (factors, large))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("which", [0, 1], ids=["density", "delta"])
def test_second_derivatives_through_an_infinite_density_or_delta(which, device):
    values, factors = torch.randn(4, 3, device=device), torch.rand(2, 4, device=device) + 0.5

    def curvature(size):
        leaves = factors.clone()
        leaves[which, 2] = size
        colour, *_ = composite_densities(values, *leaves.requires_grad_())
        (slopes,) = torch.autograd.grad(colour.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(slopes.sum(), leaves)

    torch.testing.assert_close(curvature(math.inf), curvature(1e5))


def test_an_empty_sample_with_an_infinite_delta_is_nan_as_in_torch(device):
    tensors = torch.ones(2, 1), torch.tensor([1.0, 0]), torch.tensor([1, math.inf])
    _, opacity, weights = composite_densities(*(each.to(device) for each in tensors))
    assert opacity.isnan()
    assert weights.isnan().tolist() == [False, True]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "ragged"])
def test_a_non_finite_value_stays_in_its_ray(is_dense, value, device):
    def function(*tensors):
        if is_dense:
            return composite_densities(*tensors)
        offsets = torch.arange(4, device=device) * 5
        *sums, weights = composite_densities(*(t.flatten(0, 1) for t in tensors), offsets)
        return *sums, weights.view(3, 5)

    shapes = (3, 5, 2), (3, 5), (3, 5), (3, 2), (3,), (3, 5)
    clean = [torch.rand(shape, device=device) for shape in shapes]
    expected = step(function, clean[:3], clean[3:])
    for index in range(len(clean)):
        tensors = [each.clone() for each in clean]
        tensors[index][1] = value
        actual = step(function, tensors[:3], tensors[3:])
        assert not actual[0 if index < 3 else 4][1].isfinite().any()
        torch.testing.assert_close(*([t[::2] for t in each] for each in (actual, expected)))


@pytest.mark.parametrize("used", [*combinations(range(3), 1), *combinations(range(3), 2)], ids=str)
def test_unused_results_cost_no_gradient_work(used, device):
    tensors = [torch.rand(s, dtype=torch.float64, device=device) for s in ((4, 5, 3), (4, 5), (5,))]
    grads = [torch.randn(s) if k in used else None for k, s in enumerate([(4, 3), (4,), (4, 5)])]
    with Recorder("prodgrad") as recorder:
        actual = step(composite_densities, tensors, grads)
    _, (_, args, (of_values, *_)) = recorder.calls
    assert [k for k in range(3) if args[4 + k] is not None] == list(used)
    assert (of_values.numel() > 0) == (0 in used)
    torch.testing.assert_close(actual, step(reference.composite_densities, tensors, grads))


@pytest.mark.once
def test_the_results_may_be_changed_in_place():
    def over_white(values, alphas):
        colour, opacity, weights = reference.composite(values, alphas)
        return colour + (1 - opacity[:, None]), opacity, weights

    def in_place(values, alphas):
        colour, opacity, weights = composite(values, alphas)
        return colour.add_(1 - opacity[:, None]), opacity.mul_(1), weights.mul_(1)

    tensors = torch.rand(4, 5, 3), torch.rand(4, 5)
    pair = in_place, over_white
    torch.testing.assert_close(*(step(f, tensors, [ONE] * 3) for f in pair))


@pytest.mark.once
def test_vmap_over_offsets():
    values, alphas, offsets = torch.rand(6, 2), torch.rand(6), torch.tensor([[0, 2, 6], [1, 5, 5]])
    members = [composite(values, alphas, each) for each in offsets]
    expected = tuple(map(torch.stack, zip(*members, strict=True)))
    torch.testing.assert_close(vmap(composite, (None, None, 0))(values, alphas, offsets), expected)


V, A, OFFSETS = torch.ones(4, 3), torch.ones(4), torch.tensor([0, 1, 4])


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: composite(A, A), ValueError, r"values must have shape \(..., S, C\)"),
        (lambda: composite(V, A[:, None]), ValueError, r"alphas must have shape \(4,\)"),
        (lambda: composite(V[None], A[None], OFFSETS), ValueError, r"values .* \(N, C\)"),
        (lambda: composite(V, A, A), TypeError, "offsets must be int32"),
        (lambda: composite(V, A, OFFSETS[None]), ValueError, "offsets must have shape"),
        (lambda: composite_densities(V, A[:3], A), ValueError, "densities must have shape"),
        (lambda: composite_densities(V, A, A[:3]), ValueError, "deltas must have shape"),
        (lambda: composite_densities(V, A, None), TypeError, "deltas must be a tensor"),
        (lambda: offsets_from_indices([0], 1), TypeError, "indices must be a tensor"),
        (lambda: offsets_from_indices(A, 2), TypeError, "indices must be int32"),
        (lambda: offsets_from_indices(OFFSETS[None], 5), ValueError, "indices must have shape"),
        (lambda: offsets_from_indices(OFFSETS, -1), ValueError, "count must be at least 0"),
        (lambda: offsets_from_indices(OFFSETS, 5.0), TypeError, "count must be an int, but"),
        (lambda: offsets_from_indices(OFFSETS, None), TypeError, "count must be an int, but"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize("offsets", [[0, 3, 2], [-1, 4], [0, 5]], ids=str)
def test_bad_offsets(offsets):
    for call in (
        lambda offsets: composite(V, A, offsets),
        lambda offsets: torch.ops.prodgrad.render(V[None], A[None], A[None], offsets),
    ):
        with pytest.raises(RuntimeError, match="offsets must not decrease"):
            call(torch.tensor(offsets))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("values", "deltas", "name"),
    [(V[None, :3], None, "values"), (V, None, "values"), (V[None], A[None, :1], "deltas")],
)
def test_bad_arguments_of_the_op(values, deltas, name):
    with pytest.raises(RuntimeError, match=f"{name} must"):
        torch.ops.prodgrad.render(values, A[None], deltas, None)


@pytest.mark.once
class TestOffsetsFromIndices:
    @pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
    @pytest.mark.parametrize(
        ("indices", "count", "expected"),
        [
            ([0, 0, 2], 4, [0, 2, 2, 3, 3]),
            ([2, 2], 3, [0, 0, 0, 2]),
            ([], 2, [0, 0, 0]),
            ([], 0, [0]),
        ],
    )
    def test_values(self, indices, count, expected, dtype, device):
        strided = torch.tensor(indices, dtype=dtype, device=device).repeat_interleave(2)[::2]
        offsets = offsets_from_indices(strided, count)
        assert (offsets.tolist(), offsets.dtype) == (expected, torch.int64)
        assert reference.offsets_from_indices(strided, count).tolist() == expected

    @pytest.mark.parametrize("backend", [None, "aot_eager"])
    def test_bad_indices_are_errors(self, backend):
        torch.compiler.reset()
        function = offsets_from_indices
        function = torch.compile(function, fullgraph=True, backend=backend) if backend else function
        assert function(torch.tensor([0, 1, 1]), 3).tolist() == [0, 1, 3, 3]
        for indices in [0, 2, 1], [-1, 0, 1], [0, 1, 3]:
            with pytest.raises(RuntimeError, match="indices must not decrease"):
                function(torch.tensor(indices), 3)

    def test_opcheck(self):
        torch.library.opcheck(torch.ops.prodgrad.index_offsets.default, (OFFSETS, 6))

    def test_it_compiles_once_for_any_sizes(self):
        torch.compiler.reset()
        graphs = []

        @torch.compile(fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
        def compiled(indices, rays):
            return offsets_from_indices(indices, rays.shape[0])

        for samples, count in (9, 4), (20, 7):
            indices = torch.randint(count, (samples,)).sort().values
            expected = reference.offsets_from_indices(indices, count)
            assert torch.equal(compiled(indices, torch.empty(count)), expected)
        assert len(graphs) == 1

    def test_it_reads_no_value_on_the_host(self):
        """A meta tensor has none to read."""
        assert _offsets.Offsets.fallback(OFFSETS.to("meta"), 7).shape == (8,)

    def test_vmap(self):
        indices = torch.tensor([[0, 0, 2], [1, 2, 2]])
        offsets = vmap(lambda each: offsets_from_indices(each, 3))(indices)
        assert offsets.tolist() == [[0, 2, 2, 3], [0, 0, 1, 3]]

    @pytest.mark.gpu
    def test_it_never_synchronises(self, gpu):
        indices = OFFSETS.to(gpu)
        torch.cuda.set_sync_debug_mode("error")
        try:
            offsets = offsets_from_indices(indices, 5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert offsets.tolist() == [0, 1, 2, 2, 2, 3]

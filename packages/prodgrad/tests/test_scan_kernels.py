"""The shapes and values that reach each path of the recurrence's and compositing's kernels. Most
values make every result exact, so a step that is dropped, repeated or misplaced shows."""

import math
from functools import partial

import pytest
import torch

import prodgrad
from prodgrad import reference
from support.accuracy import results
from support.layouts import contiguous, cropped, stepped, unaligned

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def in_any_layout(rng, tensor):
    order = list(range(tensor.dim()))
    if rng.random() < 0.3:
        rng.shuffle(order)
    layout = rng.choice([contiguous, contiguous, contiguous, cropped, stepped, unaligned])
    return layout(tensor.permute(order)).movedim(list(range(tensor.dim())), order)


def small(shape):
    return torch.randint(-2, 3, shape, dtype=torch.float64)


def signs(shape, resets=0.0):
    return (torch.randint(2, shape) * 2 - 1).double() * (torch.rand(shape) >= resets)


def scan(module, where, reverse):
    """`where` is a dimension, or offsets."""

    def call(gates, inputs, initial=None):
        if isinstance(where, int):
            return module.linear_scan(gates, inputs, where, initial=initial, reverse=reverse)
        offsets = where.to(inputs.device)
        return module.segment_linear_scan(gates, inputs, offsets, initial=initial, reverse=reverse)

    return call


def initial_shape(shape, where):
    if isinstance(where, int):
        return (*shape[:where], *shape[where + 1 :])
    return (len(where) - 1, *shape[1:])


def assert_scan_is_exact(tensors, grad, where, reverse, dtypes, device, layout=contiguous):
    """The tensors are float64, and the gates take the first of the dtypes."""
    expected = results(scan(reference, where, reverse), tensors, grad)
    gates = layout(tensors[0].to(device, dtypes[0]))
    *others, grad = (layout(tensor.to(device, dtypes[-1])) for tensor in (*tensors[1:], grad))
    actual = results(scan(prodgrad, where, reverse), [gates, *others], grad)
    for k, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(ours.cpu(), theirs.to(ours.dtype)), (k, gates.shape, grad.stride())


@pytest.mark.fuzz(60)
def test_random_scans(rng, device):
    shape = rng.choices([1, 2, 3, 8, 17, 40], k=rng.randint(0, 2))
    steps = rng.choice([1, 7, 16, 64, 100, 520, 3000, 24000])
    # One gate for all the steps has a gradient that grows as their square, and must stay exact.
    is_broadcast = rng.random() < 0.5
    is_constant = is_broadcast and rng.random() < 0.5
    steps = min(steps, 520 if is_constant else 24000, 24000 // math.prod(shape))
    where = rng.randint(0, len(shape))
    if rng.random() < 0.4:
        cuts = sorted(rng.choices(range(steps + 1), k=rng.choice([1, 2, 5, 30])))
        where = torch.tensor([0, *cuts, steps] if rng.random() < 0.5 else cuts)
    gate_shape = [rng.choice([size, 1]) if is_broadcast else size for size in shape]
    dim = where if isinstance(where, int) else 0
    shape.insert(dim, steps)
    gate_shape.insert(dim, 1 if is_constant else steps)

    tensors = [signs(gate_shape, rng.choice([0, 0.01])), small(shape)]
    if rng.random() < 0.6:
        tensors.append(small(initial_shape(shape, where)))
    dtypes = [rng.choice(DTYPES)]
    if dtypes[0].itemsize == 2 and rng.random() < 0.3:
        dtypes.insert(0, torch.float32)
    grad, layout = small(shape), partial(in_any_layout, rng)
    # Large gradients send lines to extended range on CUDA, and change no mantissa.
    if dtypes[-1] != torch.float16 and rng.random() < 0.3:
        grad *= 2.0 ** (400 if dtypes[0] == torch.float64 else 60)
    assert_scan_is_exact(tensors, grad, where, rng.random() < 0.5, dtypes, device, layout)


PATHS = {
    "a thread for each line": ((70, 11), None, 1),
    "a thread for each line, with two tiles": ((16, 70), None, 0),
    "groups within a warp": ((9, 64), None, 1),
    "groups that span warps": ((2, 9000), None, 1),
    "groups across lines": ((2, 600, 20), None, 1),
    "chunks": ((30001,), None, 0),
    "chunks across lines": ((5000, 5), None, 0),
    "chunks that sum their gates": ((5000, 5), (1, 5), 0),
    "chunks in rounds": ((21000, 3), (21000, 1), 0),
    "rounds that run out of lines": ((3, 50, 19), (3, 50, 1), 1),
    "rounds of vectors": ((19, 72), (1, 72), 1),
    "one gate, summed in splits": ((300, 9), (1, 1), 1),
    "one long segment among short ones": ((3000,), None, [5, *range(9, 400, 13), 2990]),
    "segments that span warps": ((4000, 2), (1, 2), [3, 3, 100, 3990]),
    "chunks of segments": ((45000,), None, [1, 40003, 44990]),
    "no segments": ((9, 2), (1, 2), [4]),
}


@pytest.mark.parametrize(
    ("dtype", "reverse", "scale"),
    [(torch.float32, False, 1), (torch.bfloat16, True, 1), (torch.float32, True, 2.0**60)],
    ids=["float32", "bfloat16", "extended range"],
)
@pytest.mark.parametrize("path", PATHS)
def test_each_way_to_divide_a_scan(path, dtype, reverse, scale, device):
    shape, gate_shape, where = PATHS[path]
    where = where if isinstance(where, int) else torch.tensor(where)
    # Sparse terms keep the sums for broadcast gates below 2^24, where they are exact.
    density = 100 / max(shape) if gate_shape else 1
    inputs, grad = (small(shape) * (torch.rand(shape) < density) for _ in range(2))
    tensors = [signs(gate_shape or shape), inputs, small(initial_shape(shape, where))]
    assert_scan_is_exact(tensors, scale * grad, where, reverse, [dtype], device)


@pytest.mark.parametrize("steps", [100, 3000, 30000])
@pytest.mark.parametrize("spacing", [1, 64])
def test_growing_gates_are_not_composed(steps, spacing, device):
    """The state stays where it is, but the parts of a composition grow until they lose it. With
    spaces between them, the gates grow only over many runs."""
    gates, inputs = torch.ones(steps, device=device), torch.zeros(steps, device=device)
    growing = slice(steps // 4, steps // 4 + 18 * spacing, spacing)
    gates[growing], inputs[growing] = 3, -2
    states = prodgrad.linear_scan(gates, inputs, 0, initial=gates.new_ones(()))
    assert torch.equal(states, torch.ones_like(states))

    upstream = inputs.roll(-1)
    upstream[-1] = 1
    _, adjoints = results(lambda x: prodgrad.linear_scan(gates, x, 0), [inputs], upstream)
    assert torch.equal(adjoints, torch.ones_like(states))


@pytest.mark.parametrize(
    ("initial", "gate", "last_upstream"),
    [(30, -10, 0), (80, -14, 0), (120, -16, 0), (0, -11, 30), (0, -14, 80), (-140, 16, 0)],
)
def test_underflow_does_not_show(initial, gate, last_upstream, device):
    """The parameters are powers of two. Sixteen gates take a product or a state out of range."""
    gates = torch.ones(200, dtype=torch.float64)
    gates[8:24] = 2.0**gate
    inputs, grad = torch.zeros_like(gates), torch.zeros_like(gates)
    grad[-1] = 2.0**last_upstream
    tensors = [gates, inputs, torch.tensor(2.0**initial, dtype=torch.float64)]
    assert_scan_is_exact(tensors, grad, 0, False, [torch.float32], device)


@pytest.mark.parametrize(("gate", "initial"), [(2.0**-160, 2.0**30), (2.0**160, 2.0**-100)])
def test_a_number_for_a_gate_may_be_out_of_range(gate, initial, device):
    start = torch.tensor(initial, device=device)
    states = prodgrad.linear_scan(gate, start.new_zeros(1), 0, initial=start)
    assert states.item() == gate * initial


@pytest.mark.parametrize("steps", [6, 300, 30000])
def test_zeros_stop_what_is_not_finite(steps, device):
    gates, inputs = torch.ones(2, steps, device=device), torch.zeros(2, steps, device=device)
    gates[0, 0], gates[1, 2], inputs[:, 3] = math.nan, math.inf, 1
    actual = results(scan(prodgrad, 1, False), [gates, inputs, inputs[:, 0]], 0 * inputs)
    assert torch.equal(actual[0], inputs.cumsum(1))
    assert not any(grad.any() for grad in actual[1:])


@pytest.mark.fuzz(40)
def test_random_rays(rng, device):
    samples, channels = rng.choice([0, 1, 31, 32, 33, 200]), rng.choice([0, 1, 2, 3, 5, 17, 70])
    shape, offsets = [*rng.choices([1, 2, 5], k=rng.randint(0, 2)), samples], None
    if rng.random() < 0.5:
        shape = [3 * samples]
        offsets = torch.tensor(sorted(rng.choices(range(shape[0] + 1), k=rng.choice([1, 2, 9]))))
    # Alphas of 0 and 2 keep all of the light, up to its sign.
    tensors = [small([*shape, channels]), 1 - signs(shape, rng.choice([0, 0.01]))]
    name, dtype, tolerance = "composite", rng.choice(DTYPES), 0.0
    if rng.random() < 0.3:
        tensors[1:] = torch.rand(shape).double(), torch.rand(shape).double() / 16
        name, dtype = "composite_densities", rng.choice(DTYPES[:2])
        tolerance = (shape[-1] + channels) * torch.finfo(dtype).eps
    used = rng.sample(range(3), rng.randint(1, 3))

    def composite(module, offsets):
        def call(*leaves):
            outputs = getattr(module, name)(*leaves, offsets)
            return [outputs[k] for k in used]

        return call

    grads = [small(each.shape) for each in composite(reference, offsets)(*tensors)]

    def evaluate(function, tensors, grads):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        outputs = function(*leaves)
        return [*outputs, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)]

    expected = evaluate(composite(reference, offsets), tensors, grads)
    given = ([in_any_layout(rng, t.to(device, dtype)) for t in each] for each in (tensors, grads))
    actual = evaluate(composite(prodgrad, None if offsets is None else offsets.to(device)), *given)
    for ours, theirs in zip(actual, expected, strict=True):
        scale = 1 + theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype), rtol=0, atol=tolerance * scale)


@pytest.mark.kernels
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("decay", [0.0, 0.02, 0.029, 0.5])
def test_a_long_line_remembers_across_its_chunks(decay, reverse, device, set_threads):
    """The CPU reads only as much of a chunk as can reach its ends."""
    set_threads(3)
    gates, inputs, grad = torch.full((60_000,), 1 - decay), torch.zeros(60_000), torch.zeros(60_000)
    gates[::7] = 1
    # One stretch does not decay, so its first inputs reach the end of a chunk from far away.
    gates[35_000:45_000] = 1
    inputs[::2999], grad[::3001] = 1e15, 1e15
    actual = results(
        scan(prodgrad, 0, reverse), [gates.to(device), inputs.to(device)], grad.to(device)
    )
    expected = results(
        scan(reference, 0, reverse), [gates.double(), inputs.double()], grad.double()
    )
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.float(), rtol=3000 * 2**-23, atol=1e-20)


@pytest.mark.kernels
def test_a_ray_of_one_expanded_alpha_ends_with_its_samples(device):
    alpha = torch.tensor(0.5, device=device, requires_grad=True)
    opacity = prodgrad.composite(torch.ones(3, 1, device=device), alpha.expand(3))[1]
    assert (opacity.item(), torch.autograd.grad(opacity, alpha)[0].item()) == (0.875, 0.75)

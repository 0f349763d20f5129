"""Double backward, forward mode, and torch.func, alone, nested and compiled."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

pytestmark = [pytest.mark.once, pytest.mark.samples("tiny")]


def test_gradcheck(call, device):
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device, torch.float64)]
    assert gradcheck(
        call,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


def test_gradgradcheck(call, device):
    inputs = [tensor.requires_grad_() for tensor in call.inputs(device, torch.float64)]
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, check_batched_grad=True)


def batch_of(v):
    return torch.stack([v, v.cos(), v * v])


def dual(f, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(v, v.cos()))).tangent


def total(f):
    return lambda v: f(v).sum()


def tangent(f):
    return lambda v: jvp(f, (v,), (v.cos(),))[1]


TRANSFORMS = {
    "grad": lambda f, v: grad(total(f))(v),
    "vjp": lambda f, v: vjp(f, v)[1](f(v))[0],
    "jvp": lambda f, v: tangent(f)(v),
    "dual": dual,
    "vmap": lambda f, v: vmap(f)(batch_of(v)),
    "vmap-vmap": lambda f, v: vmap(vmap(f))(batch_of(batch_of(v))),
    "vmap-grad": lambda f, v: vmap(grad(total(f)))(batch_of(v)),
    "grad-vmap": lambda f, v: grad(total(vmap(f)))(batch_of(v)),
    "grad-grad": lambda f, v: grad(total(grad(total(f))))(v),
    "grad-jvp": lambda f, v: grad(total(tangent(f)))(v),
    "jvp-jvp": lambda f, v: tangent(tangent(f))(v),
    "jacrev": lambda f, v: jacrev(f)(v),
    "jacfwd": lambda f, v: jacfwd(f)(v),
    "hessian": lambda f, v: hessian(total(f))(v),
    "jacrev-jacrev": lambda f, v: jacrev(jacrev(total(f)))(v),
    "jacfwd-jacfwd": lambda f, v: jacfwd(jacfwd(total(f)))(v),
    "jacrev-jacfwd-jacrev": lambda f, v: jacrev(jacfwd(jacrev(total(f))))(v),
    "jacfwd-jacfwd-jacrev": lambda f, v: jacfwd(jacfwd(jacrev(total(f))))(v),
    "jacrev-jacrev-jacrev": lambda f, v: jacrev(jacrev(jacrev(total(f))))(v),
}


def curved(function, inputs, varying):
    """A function of one short vector that goes through `function`, with no derivative zero."""

    def f(v):
        # The sum comes first: torch 2.16 cannot compile nested tangents of constant * variable.
        moved = [((t + v[k]) * v[-1]).sin() if k in varying else t for k, t in enumerate(inputs)]
        return function(*moved).sin().unsqueeze(-1).flatten(1).sum(1)

    return f


def point(inputs):
    return (torch.rand(len(inputs) + 1) + 0.5).to(inputs[0])


@pytest.mark.costly
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(call, name, device):
    transform, inputs = TRANSFORMS[name], call.inputs(device, torch.float64)
    v, everything = point(inputs), range(len(inputs))
    for varying in [everything, *([index] for index in everything)]:
        torch.testing.assert_close(
            transform(curved(call, inputs, varying), v),
            transform(curved(call.reference, inputs, varying), v),
        )


# Dynamo cannot trace jvp-jvp of this function even through torch's own ops.
@pytest.mark.costly
@pytest.mark.parametrize(
    "name", ["grad", "jvp", "dual", "vmap", "vmap-grad", "grad-jvp", "hessian", "jacfwd-jacfwd"]
)
def test_transform_inside_compile(call, name, device):
    transform, inputs = TRANSFORMS[name], call.inputs(device, torch.float64)
    v, everything = point(inputs), range(len(inputs))
    f = curved(call, inputs, everything)
    torch.compiler.reset()
    compiled = torch.compile(lambda v: transform(f, v), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(v), transform(curved(call.reference, inputs, everything), v)
    )


def test_tangents_cross_a_backward_pass_that_builds_no_graph(call, device):
    tensors = [*call.inputs(device, torch.float64), call.grad_output(device, torch.float64)]

    def tangents(function, index):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with forward_ad.dual_level():
            leaves[index] = forward_ad.make_dual(leaves[index], tensors[index].cos())
            grads = torch.autograd.grad(function(*leaves[:-1]), leaves[:-1], leaves[-1])
            duals = map(forward_ad.unpack_dual, grads)
            return [torch.zeros_like(p) if t is None else t for p, t in duals]

    for index in range(len(tensors)):
        torch.testing.assert_close(tangents(call, index), tangents(call.reference, index))


def test_vmap_over_an_inner_dimension(call, device):
    batches = [call.inputs(device) for _ in range(3)]
    dims = tuple(min(tensor.dim(), 2) for tensor in batches[0])
    stacked = [torch.stack(tensors, dim) for dim, *tensors in zip(dims, *batches, strict=True)]
    expected = torch.stack([call(*inputs) for inputs in batches])
    torch.testing.assert_close(vmap(call, in_dims=dims)(*stacked), expected)

"""`train.py NAME` trains a small model on the package of that import name.

`train.py --every-order` imports all the packages in each order, and takes a step on each.
"""

import importlib
import itertools
import os
import sys

import torch
import torch._dynamo  # Once, before the forks.

# Each gives a function of one weight, and that weight's shape.
MODELS = {
    "aggregation": (lambda ops, x, w: ops.aggregation(x, w, 3, padding=1), (2, 2, 9, 16)),
    "convgrad": (lambda ops, x, w: ops.conv2d(x, w, groups=4, engine="native"), (4, 1, 3, 3)),
    "cudnn_rnn": (lambda ops, x, w: ops.GRU(4, 3, engine="native")(x[0] * w)[0], (4, 4)),
    "nhwc_conv": (lambda ops, x, w: ops.conv2d(x, w, engine="native"), (3, 3, 3, 4)),
    "prodgrad": (lambda ops, x, w: ops.cumprod(1 + x * w / 4, 3), (4, 4)),
}


def losses(name, steps):
    """Of a weight that learns to give what another gives."""
    (model, shape), ops = MODELS[name], importlib.import_module(name)
    torch.manual_seed(0)
    x, teacher, weight = torch.randn(2, 4, 4, 4), torch.randn(shape), torch.randn(shape)

    def predict(weight):
        torch.manual_seed(0)  # For a model that makes a module.
        return model(ops, x, weight)

    target, optimizer = predict(teacher).detach(), torch.optim.Adam([weight.requires_grad_()], 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (predict(weight) - target).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train(name):
    first, *_, last = losses(name, 60)
    assert last < first / 10, (first, last)
    assert not (set(MODELS) - {name}) & {m for m in MODELS if importlib.util.find_spec(m)}
    print(sys.modules[name].__file__)


def in_every_order():
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    for order in itertools.permutations(MODELS):
        if os.fork() == 0:
            for name in order:
                importlib.import_module(name)
            print([list(losses(name, 2)) for name in MODELS], flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, order


if __name__ == "__main__":
    in_every_order() if sys.argv[1] == "--every-order" else train(sys.argv[1])

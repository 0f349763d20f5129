"""A layer's place in a graph, which at its first run binds the cheapest way to run the layer.

That is as one Function, as the model's own ops, or else through `layers.py` and our registered ops.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradops_utils import Plan, Tensors, routes
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.ops import is_recorded
from gradops_utils.plans import cached

from .. import _direct
from .._activations import Epilogue, activate
from .._folding import fold_steps
from .._norm import direct, kernels
from .._plan import Steps
from .._transposes import is_planar
from . import costs, layers, recompute
from .layers import Image, Nhwc, NormSteps, as_image, nchw_of, nhwc_of, norm_operands

Run = Callable[..., Image]

_RELU, _NO_ACTIVATION = ("relu", 0.0), (None, 0.0)


class Site:
    def __init__(self, run: Run) -> None:
        self.run = run

    @staticmethod
    def unbound(layer: "Layer") -> "Site":
        def bind_and_run(*args: Any) -> Image:
            site.run = layer.bind(*args)
            return site.run(*args)

        site = Site(bind_and_run)
        return site


class Conv(NamedTuple):
    """The options of a `Chain`. It runs on its input, weight, bias, norm and residual."""

    steps: Any
    relu: bool
    engine: Any
    stays_nhwc: bool

    has_own_format: bool
    """Whether the model's own tensors were channels_last here."""

    def bind(self, *args: Any) -> Run:
        tensors, eps = _conv_operands(*args)
        options = self.steps, eps, self.relu, self.engine, self.has_own_format
        layer, steps, is_apart = _plan_conv(tensors, _recorded(tensors), *options).options
        if layer is None:
            return self.on_ops
        if steps and (eps is not None or not args[3]):
            is_flat = costs.is_one_pixel(layer.problem) and not self.has_own_format
            run = partial(_conv_on_torch, steps, _RELU if self.relu else _NO_ACTIVATION, is_flat)
        elif is_apart:
            # Our ReLU would keep the residual, which the model may go on to change.
            epilogue = _RELU if self.relu and args[4] is None else _NO_ACTIVATION
            conv = self._replace(relu=False, stays_nhwc=True)
            norm = Norm("batch_norm", epilogue, self.engine, True, self.has_own_format)
            return partial(self._apart, Site.unbound(conv), Site.unbound(norm))
        else:
            run = partial(self._direct, layer)
        return partial(self._shown_to_tuning, run) if routes.is_tuning() else run

    def on_ops(
        self, input: Image, weight: Tensor, bias: Any, norm: NormSteps, residual: Image | None
    ) -> Image:
        weight = layers.with_contiguous_gradient(weight) if is_planar(weight) else weight
        options = {"relu": self.relu, "engine": self.engine, "stays_nhwc": self.stays_nhwc}
        return layers.conv2d(
            input, weight, bias, *self.steps, norm=norm, residual=residual, **options
        )

    def _direct(self, layer: _direct.Layer, *args: Any) -> Image:
        return as_image(_direct.run(layer, _conv_operands(*args)[0]), self.stays_nhwc)

    def _shown_to_tuning(self, run: Run, *args: Any) -> Image:
        """Tuning hears only of ops, and must leave the step's results as they would have been."""
        self.on_ops(*args)
        return run(*args)

    def _apart(self, conv: Site, norm: Site, *args: Any) -> Image:
        *operands, ((_, *state, eps),), residual = args
        y = norm.run(residual, conv.run(*operands, (), None), *state, False, 0.0, eps)
        if self.relu and residual is not None:
            (y.tensor if isinstance(y, Nhwc) else y).relu_()
        return as_image(y.tensor, self.stays_nhwc) if isinstance(y, Nhwc) else y


class Norm(NamedTuple):
    """The options of a `NormChain`. It runs on its residual, and then its arguments."""

    kind: str
    epilogue: Epilogue
    engine: str
    stays_nhwc: bool
    has_own_format: bool

    def bind(self, residual: Image | None, input: Image, *arguments: Any) -> Run:
        layer, is_on_torch = self.plan(residual, input, arguments, (None, None))
        if layer is None:
            return self.on_ops
        return self._on_torch if is_on_torch else partial(self._direct, layer)

    def plan(
        self, residual: Image | None, input: Image, arguments: Any, conv: Tensors, *options: Any
    ) -> Sequence[Any]:
        """`conv` and `options` are those of a convolution that follows, as for `direct.plan`."""
        tensors, momentum, own = _norm_operands(residual, input, arguments, self.kind, conv)
        if type(momentum) is not float:
            return None, False
        choice = _recorded(tensors), self.engine, self.has_own_format
        return _plan_norm(tensors, *choice, self.kind, own, self.epilogue, *options).options

    def on_ops(self, residual: Image | None, *args: Any) -> Image:
        options: Any = {"kind": self.kind, "epilogue": self.epilogue, "stays_nhwc": self.stays_nhwc}
        return layers.norm(*args, residual=residual, **options)

    def _direct(
        self, layer: direct.Layer, residual: Image | None, input: Image, *arguments: Any
    ) -> Image:
        tensors, momentum, _ = _norm_operands(residual, input, arguments, self.kind, (None, None))
        y, snapshot = direct.run(layer, tensors, momentum)
        if layers.is_worth_a_recipe(residual, self.epilogue):
            recompute.offer(
                y,
                lambda *inputs: kernels.output(snapshot.operands(*inputs), layer.norm),
                (tensors[0], tensors[3]),
            )
        return as_image(y, self.stays_nhwc)

    def _on_torch(self, residual: Image | None, input: Image, *arguments: Any) -> Image:
        x = nchw_of(input)
        if self.kind == "activation":
            return activate(x, *self.epilogue)
        if self.kind == "group_norm":
            return _finished(torch.group_norm(x, *arguments), residual, self.epilogue)
        mean, variance, weight, bias, training, momentum, eps = arguments
        y = torch.batch_norm(x, weight, bias, mean, variance, training, momentum, eps, False)
        return _finished(y, residual, self.epilogue)


class Pair(NamedTuple):
    """It runs on a batch norm's arguments, and the weight and the bias of the next convolution."""

    norm: Norm
    conv: Conv

    def bind(self, first: Any, *second: Any) -> Run:
        options = self.conv.steps, self.conv.engine
        layer, _ = self.norm.plan(None, first[0], first[1:], second, *options)
        if layer is None:
            return partial(_in_turn, Site.unbound(self.norm), Site.unbound(self.conv))
        run = partial(self._direct, layer)
        return partial(self._shown_to_tuning, run) if routes.is_tuning() else run

    def on_ops(self, first: Any, weight: Tensor, bias: Tensor | None) -> Image:
        return self.conv.on_ops(self.norm.on_ops(None, *first), weight, bias, (), None)

    def _direct(self, layer: direct.Layer, first: Any, *second: Any) -> Image:
        tensors, momentum, _ = _norm_operands(None, first[0], first[1:], "batch_norm", second)
        return as_image(direct.run(layer, tensors, momentum)[0], self.conv.stays_nhwc)

    def _shown_to_tuning(self, run: Run, first: Any, weight: Tensor, bias: Tensor | None) -> Image:
        """The norm must update its statistics only once, so its input stands for its result."""
        self.conv.on_ops(first[0], weight, bias, (), None)
        return run(first, weight, bias)


Layer = Conv | Norm | Pair


@cached
def _plan_conv(
    tensors: Tensors,
    recorded: object,
    steps: Steps,
    eps: float | None,
    relu: bool,
    engine: str,
    has_own_format: bool,
) -> Plan:
    """Gives a direct layer, the options of `torch.conv2d` if that is faster, and whether to unfold.

    The planners read which tensors are `recorded`, so that must be in the key.
    """
    layer = _direct.plan(tensors, steps, eps, relu, engine)
    if layer is None or engine != "auto":
        return Plan(layer, None, False)
    on_torch = costs.steps_on_torch(layer, tensors, has_own_format)
    return Plan(layer, on_torch, costs.keeps_norm_apart(layer, tensors))


@cached
def _plan_norm(
    tensors: Tensors, recorded: object, engine: str, has_own_format: bool, *options: Any
) -> Plan:
    """Gives a direct layer, and whether torch's ops are faster."""
    layer = direct.plan(tensors, *options)
    if layer is None or engine != "auto":
        return Plan(layer, False)
    return Plan(layer, costs.is_norm_on_torch(layer, tensors, has_own_format))


def _recorded(tensors: Tensors) -> list[bool]:
    return list(map(is_recorded, tensors))


def _conv_operands(
    input: Image, weight: Tensor, bias: Tensor | None, norm: NormSteps, residual: Image | None
) -> tuple[Tensors, float | None]:
    """The tensors of `_direct.plan`, and the epsilon of a norm that is left for it to fold."""
    x, added = nhwc_of(input), nhwc_of(residual)
    if len(norm) == 1 and norm[0][0] == "norm":
        _, mean, variance, gain, offset, eps = norm[0]
        return (x, weight, added, bias, gain, offset, mean, variance), eps
    scale, shift = fold_steps(norm, bias, accumulator_dtype(x)) if norm else (None, bias)
    return (x, weight, added, shift, scale, None, None, None), None


def _norm_operands(
    residual: Image | None, input: Image, arguments: Any, kind: str, conv: Tensors
) -> tuple[Tensors, Any, Any]:
    """The tensors of `direct.plan`, the momentum, and the options of the norm's planner."""
    weight, bias, mean, variance, momentum, options = norm_operands(arguments, kind)
    tensors = nhwc_of(input), weight, bias, nhwc_of(residual), mean, variance, *conv
    return tensors, momentum, options


def _conv_on_torch(
    steps: Any,
    epilogue: Epilogue,
    is_flat: bool,
    input: Image,
    weight: Tensor,
    bias: Tensor | None,
    norm: NormSteps,
    residual: Image | None,
) -> Image:
    x = nchw_of(input)
    x = x.reshape(-1).view(x.shape) if is_flat else x  # These are the contiguous format's strides.
    y = torch.conv2d(x, weight, bias, *steps)
    for _, mean, variance, gain, offset, eps in norm:
        y = torch.batch_norm(y, gain, offset, mean, variance, False, 0.0, eps, False)
    return _finished(y, residual, epilogue)


def _finished(y: Tensor, residual: Image | None, epilogue: Epilogue) -> Tensor:
    """Adds to and activates a result that is new, and that no op has saved."""
    if residual is not None:
        y += nchw_of(residual)
    return y.relu_() if epilogue[0] == "relu" else activate(y, *epilogue)


def _in_turn(norm: Site, conv: Site, first: Any, weight: Tensor, bias: Tensor | None) -> Image:
    return conv.run(norm.run(None, *first), weight, bias, (), None)

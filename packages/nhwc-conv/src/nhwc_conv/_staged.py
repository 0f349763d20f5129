"""A layer in stages: ATen's convolution on channels_last views, and one pass each way for the rest.

Its arguments have been checked, and none is empty. `_native.py` has the same three functions.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from gradops_utils import Needs
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv import aten

from . import _passes
from ._layer import Layer, as_nchw, as_nhwc
from ._passes import resize_groups


@dataclass(frozen=True)
class Staged:
    finish: Callable[..., Tensor]
    gate: Callable[..., tuple[Tensor, Tensor, Tensor]]

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        layer: Layer,
    ) -> Tensor:
        x, weight = _padded(x, layer), _padded_weight(weight, layer)
        early = None
        # oneDNN adds a bias as it goes, where torch follows cuDNN with a pass of its own.
        if (
            x.is_cpu
            and layer.multiple == 1
            and not relu
            and scale is residual is None
            and bias is not None
        ):
            early, bias = bias.to(x.dtype), None
        sums = aten.output(as_nchw(x), as_nchw(weight), early, layer.geometry, True)
        return self._finished(sums, layer.y[3], layer, bias, scale, residual, relu)

    def conv_transpose2d(
        self, y: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer
    ) -> Tensor:
        return self._transposed(_padded(y, layer), weight, bias, layer)

    def conv2d_backward(
        self,
        grad_output: Tensor,
        x: Tensor | None,
        weight: Tensor | None,
        scale: Tensor | None,
        y: Tensor | None,
        needs: Needs,
        layer: Layer,
    ) -> list[Tensor | None]:
        needs_x, needs_weight, needs_bias, needs_scale, needs_residual = needs
        # A scale's own gradient comes from the weight's (see csrc/cpu/scaling.h), which a small
        # scale would erase. So then its part below 1 multiplies the weights, where it cannot
        # overflow, and only the rest the features.
        early, late = scale, None
        if needs_scale and scale is not None:
            early = scale.abs().clamp(min=1).nan_to_num(1, 1)
            late = scale / early
        padded = _padded_size(layer.y[3], layer)

        # Where the sums' gradient is only the gated one, it is the residual's, or even grad_output.
        is_plain = early is None and padded == layer.y[3] and (needs_residual or y is None)
        needs_sums = (needs_x or needs_weight or needs_scale) and not is_plain
        grad_x = grad_weight = grad_scale = grad_bias = grad_residual = None
        grad = grad_output
        if needs_sums or needs_bias or needs_residual:
            flags = needs_sums, needs_bias, needs_residual
            grad_sums, grad_bias, grad_residual = self.gate(
                grad_output, y, early, padded, layer.geometry.groups, *flags
            )
            grad = grad_sums if needs_sums else grad_residual if needs_residual else grad

        if needs_x and weight is not None:
            grad_x = self._transposed(grad, _scaled(weight, late, grad), None, layer, lender=x)
        if (needs_weight or needs_scale) and x is not None:
            unscaled = _grad_weight(grad, x, layer)
            if needs_weight:
                grad_weight = _scaled(unscaled, late, grad).contiguous().detach()
            if needs_scale and weight is not None:
                wide = accumulator_dtype(grad)
                grad_scale = (unscaled.to(wide) * weight).sum((1, 2, 3))
                grad_scale = grad_scale if early is None else grad_scale / early
        return [grad_x, grad_weight, grad_bias, grad_scale, grad_residual]

    def _transposed(
        self,
        padded_y: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Layer,
        lender: Tensor | None = None,
    ) -> Tensor:
        operands = as_nchw(padded_y), as_nchw(_padded_weight(weight, layer)), None
        sums = aten.grad_input(*operands, layer.x[1:3], layer.geometry, True, lender)
        return self._finished(sums, layer.x[3], layer, bias)

    def _finished(
        self,
        sums: Tensor,
        channels: int,
        layer: Layer,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        sums = as_nhwc(sums)
        if sums.shape[3] == channels and not relu and bias is scale is residual is None:
            return sums.detach()  # Autograd would forbid changing a view in place.
        return self.finish(sums, bias, scale, residual, channels, layer.geometry.groups, relu)


TORCH = Staged(_passes.finish, _passes.gate)


def _padded_size(channels: int, layer: Layer) -> int:
    return -(-channels // (step := layer.multiple * layer.geometry.groups)) * step


def _padded(features: Tensor, layer: Layer) -> Tensor:
    return resize_groups(features, _padded_size(features.shape[3], layer), layer.geometry.groups)


def _padded_weight(weight: Tensor, layer: Layer) -> Tensor:
    groups = layer.geometry.groups
    weight = resize_groups(weight, _padded_size(layer.x[3], layer) // groups, 1)
    return resize_groups(weight, _padded_size(layer.y[3], layer), groups, dim=0)


def _grad_weight(padded_grad: Tensor, x: Tensor, layer: Layer) -> Tensor:
    features = as_nchw(padded_grad), as_nchw(_padded(x, layer))
    grad = as_nhwc(aten.grad_weight(*features, layer.weight[1:3], layer.geometry, True))
    return resize_groups(grad[..., : layer.weight[3]], layer.y[3], layer.geometry.groups, dim=0)


def _scaled(weight: Tensor, scale: Tensor | None, like: Tensor) -> Tensor:
    return (weight if scale is None else weight * scale.view(-1, 1, 1, 1)).to(like.dtype)

"""Shapes with the channels last, and their checks, which recognise a tensor in torch's order."""

from torch import Tensor

from gradops_utils.conv.geometry import Geometry, Shape, output_shape


def channels_last(shape: Shape) -> tuple[int, int, int, int]:
    return shape[0], shape[2], shape[3], shape[1]


def channels_second(shape: Shape) -> tuple[int, int, int, int]:
    return shape[0], shape[3], shape[1], shape[2]


def as_nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def as_nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def for_torch(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    # Given channels_last views with a dimension of size 1, torch can misread their strides.
    return as_nchw(x).contiguous(), as_nchw(weight).contiguous()


def y_shape(x: Shape, weight: Shape, geometry: Geometry) -> tuple[int, int, int, int]:
    """The output's shape. Raises if the arguments do not make a convolution."""
    check_weight(weight, geometry.groups)
    if x[3] != weight[3] * geometry.groups and x[3] == weight[1] * geometry.groups != x[1]:
        raise ValueError(
            f"weight must have shape (K, R, S, {weight[1]}), but has shape {tuple(weight)}, which "
            "looks like torch's (K, C, R, S). Pass nhwc_conv.to_nhwc(weight)."
        )
    check_channels(x, weight[3] * geometry.groups, weight, geometry.groups)
    return channels_last(output_shape(channels_second(x), channels_second(weight), geometry))


def check_weight(weight: Shape, groups: int) -> None:
    if weight[0] % groups:
        raise ValueError(
            f"groups must divide the weight's first dimension, but is {groups} for a weight of "
            f"shape {tuple(weight)}"
        )
    if weight[1] < 1 or weight[2] < 1:
        raise ValueError(f"weight must have at least one tap, but has shape {tuple(weight)}")


def check_channels(
    x: Shape, channels: int, weight: Shape, groups: int = 1, name: str = "weight"
) -> None:
    if x[3] == channels:
        return
    # A weight in torch's order has the channels second too.
    is_nchw = x[1] == channels or (len(weight) == 4 and x[1] == weight[1] * groups)
    raise ValueError(
        f"x must have shape (N, H, W, {channels}) for a {name} of shape {tuple(weight)}"
        f"{f' and groups={groups}' if groups > 1 else ''}, but has shape {tuple(x)}"
        f"{_nchw_hint('x') if is_nchw else ''}"
    )


def check_shape(tensor: Tensor | None, name: str, shape: Shape) -> None:
    if tensor is None or tuple(tensor.shape) == tuple(shape):
        return
    is_nchw = len(shape) == 4 and tuple(tensor.shape) == channels_second(shape)
    raise ValueError(
        f"{name} must have shape {tuple(shape)}, but has shape {tuple(tensor.shape)}"
        f"{_nchw_hint(name) if is_nchw else ''}"
    )


def _nchw_hint(name: str) -> str:
    return f", which looks like NCHW. Pass nhwc_conv.to_nhwc({name})."

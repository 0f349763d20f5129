"""Converts between (N, C, H, W) and (N, H, W, C). Weights convert the same way."""

from torch import Tensor, fx

from gradops_utils.arguments import check_dense

from ._shapes import as_nchw, as_nhwc

__all__ = ["to_nchw", "to_nhwc"]


def to_nhwc(x: Tensor) -> Tensor:
    """A contiguous (N, H, W, C) tensor: a view if `x` is channels_last, and otherwise a copy."""
    check_rank(x, "(N, C, H, W)")
    return as_nhwc(x).contiguous()


def to_nchw(x: Tensor) -> Tensor:
    """An (N, C, H, W) view, which is channels_last if `x` is contiguous."""
    check_rank(x, "(N, H, W, C)")
    return as_nchw(x)


def check_rank(x: Tensor, shape: str) -> None:
    if isinstance(x, fx.Proxy):
        return
    check_dense(x, "x")
    if x.dim() != 4:
        raise ValueError(f"x must have shape {shape}, but has shape {tuple(x.shape)}")

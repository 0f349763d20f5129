"""Functions that return a tensor of the same shape with other strides. Gaps hold NaN.

A bias has too few dimensions for some of them, and stays as it is.
"""

import torch


def _surrounded(tensor, shape):
    return tensor.new_full(shape, torch.nan)


def contiguous(tensor):
    return tensor.contiguous()


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def cropped(tensor):
    whole = _surrounded(tensor, [size + 3 for size in tensor.shape])
    return whole[tuple(slice(1, 1 + size) for size in tensor.shape)].copy_(tensor)


def stepped(tensor):
    whole = _surrounded(tensor, [2 * size for size in tensor.shape])
    return whole[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def cropped_channels_last(tensor):
    return cropped(tensor.movedim(1, -1)).movedim(-1, 1) if tensor.dim() > 1 else tensor


def stepped_channels_last(tensor):
    return stepped(tensor.movedim(1, -1)).movedim(-1, 1) if tensor.dim() > 1 else tensor


def split_channels_last(tensor):
    """Dimensions 1 and 2 last, as when a channels_last tensor's channels are viewed as two."""
    if tensor.dim() < 3:
        return tensor
    return tensor.movedim((1, 2), (-2, -1)).contiguous().movedim((-2, -1), (1, 2))


def unaligned(tensor):
    return _surrounded(tensor, [tensor.numel() + 1])[1:].view(tensor.shape).copy_(tensor)


def expanded(tensor):
    """As the gradient of `y.sum()` is. It changes the values, like the next."""
    return tensor[(slice(0, 1),) * tensor.dim()].expand(tensor.shape)


def expanded_channels(tensor):
    return tensor[:, :1].expand(tensor.shape) if tensor.dim() > 1 else tensor


LAYOUTS = [
    contiguous,
    channels_last,
    transposed,
    cropped,
    stepped,
    cropped_channels_last,
    stepped_channels_last,
    split_channels_last,
    unaligned,
    expanded,
    expanded_channels,
]

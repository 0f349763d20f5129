"""NHWC convolutions and norms, with residuals and activations fused into both passes."""

from gradops_utils.conversion import revert

from . import reference
from ._ops import build_info
from .freezing import freeze_norms
from .functional import batch_norm, conv2d, conv_transpose2d, group_norm
from .fusion import FusionReport, FusionWarning, fuse
from .layout import to_nchw, to_nhwc
from .modules import (
    Conv2d,
    Conv2d_NHWC,
    ConvTranspose2d,
    ConvTranspose2d_NHWC,
    MaxPool2d,
    MaxPool2d_NHWC,
)
from .norm_layers import BatchNorm2d, GroupNorm, SyncBatchNorm
from .norms import FrozenBatchNorm2d, FrozenBatchNorm2d_NHWC
from .resampling import interpolate, max_pool2d

__version__ = build_info()["version"]

__all__ = [
    "BatchNorm2d",
    "Conv2d",
    "Conv2d_NHWC",
    "ConvTranspose2d",
    "ConvTranspose2d_NHWC",
    "FrozenBatchNorm2d",
    "FrozenBatchNorm2d_NHWC",
    "FusionReport",
    "FusionWarning",
    "GroupNorm",
    "MaxPool2d",
    "MaxPool2d_NHWC",
    "SyncBatchNorm",
    "batch_norm",
    "build_info",
    "conv2d",
    "conv_transpose2d",
    "freeze_norms",
    "fuse",
    "group_norm",
    "interpolate",
    "max_pool2d",
    "reference",
    "revert",
    "to_nchw",
    "to_nhwc",
]

"""NHWC convolution for any channel count, with scale, bias, residual and ReLU fused both ways."""

from gradops_utils.conversion import revert

from . import reference
from ._ops import build_info
from .freezing import freeze_norms
from .functional import conv2d, conv_transpose2d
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
from .norms import FrozenBatchNorm2d, FrozenBatchNorm2d_NHWC
from .resampling import interpolate, max_pool2d

__version__ = build_info()["version"]

__all__ = [
    "Conv2d",
    "Conv2d_NHWC",
    "ConvTranspose2d",
    "ConvTranspose2d_NHWC",
    "FrozenBatchNorm2d",
    "FrozenBatchNorm2d_NHWC",
    "FusionReport",
    "FusionWarning",
    "MaxPool2d",
    "MaxPool2d_NHWC",
    "build_info",
    "conv2d",
    "conv_transpose2d",
    "freeze_norms",
    "fuse",
    "interpolate",
    "max_pool2d",
    "reference",
    "revert",
    "to_nchw",
    "to_nhwc",
]

"""Drop-in LSTM, GRU and RNN, whose backward pass comes as a data pass and a weight pass."""

from . import opacus, reference
from ._cudnn_library import build_info
from .conversion import convert
from .modules import GRU, LSTM, RNN
from .staged import Tape, backward_data, backward_weight, forward

__version__ = build_info()["version"]

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Tape",
    "backward_data",
    "backward_weight",
    "build_info",
    "convert",
    "forward",
    "opacus",
    "reference",
]

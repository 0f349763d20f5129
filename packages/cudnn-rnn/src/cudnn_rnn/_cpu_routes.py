"""Which eager calls on the CPU "auto" leaves to torch's op, because that is faster.

Our kernels multiply in float32, where oneDNN may multiply bfloat16 at twice the rate or more.
"""

import math
from functools import cache

import torch
from torch import Tensor

from gradops_utils import Tensors
from gradops_utils._torch_internals import is_onednn_enabled, onednn_takes_bfloat16

from ._extension import extension
from ._stack import Stack

_takes_bfloat16 = cache(onednn_takes_bfloat16)

# Torch's ops train through so many steps in less time than a layer's Function takes in Python.
_BRIEF_STEPS = {"RNN_TANH": 2, "RNN_RELU": 2, "GRU": 1, "LSTM": 1}

_LEAST_CELL_BATCH, _LEAST_CELL_WEIGHTS, _LEAST_CELL_PRODUCTS = 2, 2**17, 2**20


def prefers_torch(stack: Stack, trains: bool) -> bool:
    input = stack.input
    if extension.backend(input.device) != "cpu" or input.is_complex() or not input.numel():
        return False
    if stack.lengths is not None or stack.resets is not None or stack.projects:
        return False
    steps, rows, size = stack.steps, math.prod(input.shape[:-1]), _size_of(stack.weights)
    # Torch takes packed sequences of one length for dense ones.
    batch, is_dense = rows // steps, rows == steps * stack.batch
    is_fused = stack.cell == "LSTM" and is_dense and input.dtype != torch.float64
    if trains and not is_dense:
        return False

    is_brief = steps * stack.directions <= _BRIEF_STEPS[stack.cell] and not is_fused
    if trains and is_brief and _is_mostly_python(stack, batch, size):
        return True
    if not _is_bfloat16_on_onednn(input):
        return False

    if is_fused:  # oneDNN runs the whole LSTM, once it has reordered the weights.
        if trains:
            return batch >= 8 and rows >= 128 and batch * size >= 2**18 and rows * size >= 2**24
        return (batch >= 4 or steps >= 200) and rows >= 64 and rows * size >= 2**26
    if not trains:
        return stack.batch >= 16 and batch * size >= 2**25
    # Torch writes each step's weight gradients in 16 bits. Ours are written once, but in float32.
    if steps <= 3:
        return size >= steps * 2**19 or batch * size >= steps * 2**22
    return batch >= min(3 * steps, 32) and batch * size >= 2**24


def has_large_bfloat16_products(input: Tensor, weights: Tensors) -> bool:
    """Whether torch infers a cell faster. Unless this holds, it does not infer a stack faster."""
    if not _is_bfloat16_on_onednn(input):
        return False
    rows = math.prod(input.shape[:-1])
    return rows >= 16 and rows * _size_of(weights) >= 2**25


def prefers_torch_to_train_cell(input: Tensor, weights: Tensors) -> bool:
    """Torch is as fast on one sample, and few products take less time than a Function in Python."""
    batch, size = input.shape[0] if input.dim() == 2 else 0, _size_of(weights)
    is_small = size < _LEAST_CELL_WEIGHTS or batch * size < _LEAST_CELL_PRODUCTS
    return batch < _LEAST_CELL_BATCH or is_small or _is_bfloat16_on_onednn(input)


def _is_mostly_python(stack: Stack, batch: int, size: int) -> bool:
    """Whether our Functions outweigh their kernels. Without gates, those have little to fuse."""
    has_gates = stack.cell in ("GRU", "LSTM")
    if stack.layers == 1 and (has_gates or size < 2**17):
        return False
    if stack.input.itemsize == 2:  # Torch is slow in 16 bits.
        return batch * size < (2**14 if has_gates else 2**16)
    return batch * size < 2**19 or (size < 2**16 and not has_gates)


def _size_of(weights: Tensors) -> int:
    """The multiplications in one step of one sample, in the first layer."""
    return weights[0].numel() + weights[1].numel()


def _is_bfloat16_on_onednn(input: Tensor) -> bool:
    return input.dtype is torch.bfloat16 and is_onednn_enabled() and _takes_bfloat16()

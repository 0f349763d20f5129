"""Dense calls without gradients on the CPU, as one call into C++.

A step of a small layer takes less time than looking its plan up would. So the kernel alone checks
these calls, and only once it has refused one is the usual path asked for a better message.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from gradops_utils import Tensors
from gradops_utils._torch_internals import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_plain_eager,
)
from gradops_utils.arguments import KERNEL_DTYPES

from . import _cpu_routes, _cudnn
from ._call import Call
from ._extension import extension

_CPU = torch.device("cpu")
_PLAIN = frozenset([Tensor, nn.Parameter, NoneType])
_OPERANDS = "Tensor input, Tensor? h, Tensor? c, Tensor[] weights, str cell"

_layers = extension.define_unrecorded(
    f"_cpu_inference({_OPERANDS}, int inputs, int hidden, int projection, int layers, "
    "bool bidirectional, bool has_bias, bool batch_first) -> Tensor[]"
)
cell = extension.define_unrecorded(f"_cpu_cell({_OPERANDS}) -> Tensor[]")


def operands(input: Any, hx: Any, weights: Tensors, kind: str) -> Tensors | None:
    """(input, h, c, *weights), if this is a plain eager call on the CPU."""
    h, c = hx, None
    if kind == "LSTM" and hx is not None:
        if type(hx) not in (tuple, list) or len(hx) != 2 or hx[0] is None or hx[1] is None:
            return None
        h, c = hx
    tensors = input, h, c, *weights
    is_plain = (
        type(input) is Tensor
        and _PLAIN.issuperset(map(type, tensors))
        and input.is_cpu
        and input.dtype in KERNEL_DTYPES
        and is_plain_eager((input,))  # The dispatcher sees to the others.
        and not is_any_autocast_enabled()
    )
    return tensors if is_plain and extension.backend(_CPU) == "cpu" else None


def layers(module: Any, weights: Tensors, input: Any, hx: Any) -> tuple[Tensor, Any] | None:
    """What the layer's `forward` returns, or None if this is not such a call."""
    engine, cell = module.engine, module.mode
    if (
        not (engine == "native" or (engine == "auto" and "cpu" not in _cudnn.DEVICES))
        or (module.dropout and module.training)
        or (tensors := operands(input, hx, weights, cell)) is None
        or (is_grad_enabled() and any_requires_grad(*tensors))
        or (engine == "auto" and _cpu_routes.has_large_bfloat16_products(input, weights))
    ):
        return None
    is_turned = bool(module.batch_first) and input.dim() == 3
    sizes = module.input_size, module.hidden_size, module.proj_size, module.num_layers
    flags = bool(module.bidirectional), bool(module.bias), is_turned
    try:
        *state, output = _layers(*tensors[:3], weights, cell, *sizes, *flags)
    except NotImplementedError:  # A weight or a state is sparse, or on another device.
        return None
    except RuntimeError as error:
        refusal = error
    else:
        output = output.transpose(0, 1) if is_turned else output
        return output, tuple(state) if cell == "LSTM" else state[0]
    Call(module, weights, input, hx, None, None).run()
    raise refusal

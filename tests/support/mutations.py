"""Random small changes to the arguments of a valid call. Most make it invalid, and some do not."""

import torch

from .layouts import LAYOUTS
from .spec import DTYPES

_ENORMOUS = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63)]
_WORDS = [
    ["zeros", "reflect", "replicate", "circular", "shift"],
    ["modulo", "block"],
    ["valid", "same"],
    ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    ["total", "inclusive", "exclusive"],
    ["relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish"],
]


def mutate(rng, arguments):
    """One to three changes. Tensors keep their kind of values, and the originals are not shared."""
    arguments = _map_tensors(torch.clone, list(arguments))
    for turn in range(rng.choice([1, 1, 2, 3])):
        kind = rng.random()
        if kind < 0.2:
            arguments = _resize_everywhere(rng, arguments)
        elif kind < 0.3:
            dtype = rng.choice(DTYPES)
            arguments = _map_tensors(lambda t, dtype=dtype: _cast(t, dtype), arguments)
        else:
            # A padding and a stride that are both enormous are valid, but no reference could pad.
            arguments = _change_an_item(rng, arguments, may_be_enormous=turn == 0)
    return arguments


def alternatives(value):
    """Other values of an option that are often valid too."""
    if isinstance(value, int):
        return [not value] if isinstance(value, bool) else [value + 1]
    return [word for words in _WORDS if isinstance(value, str) and value in words for word in words]


def is_enormous(value):
    """Whether any number is beyond the ops' limits, where a reference could exhaust memory."""
    if isinstance(value, (list, tuple)):
        return any(map(is_enormous, value))
    return isinstance(value, int) and abs(value) > 2**30


def describe(arguments):
    return _map_tensors(lambda t: f"{t.dtype} {tuple(t.shape)} by {t.stride()}", list(arguments))


def widen(arguments):
    """The same call in float64."""
    arguments = [torch.float64 if isinstance(each, torch.dtype) else each for each in arguments]
    return _map_tensors(lambda t: _cast(t, torch.float64), arguments)


def tensors_in(arguments):
    found = []
    _map_tensors(found.append, arguments)
    return found


def _map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return [_map_tensors(function, item) for item in value]
    return function(value) if torch.is_tensor(value) else value


def _cast(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _change_an_item(rng, items, may_be_enormous):
    index = rng.randrange(len(items))
    return [*items[:index], _change(rng, items[index], may_be_enormous), *items[index + 1 :]]


def _change(rng, value, may_be_enormous):
    if torch.is_tensor(value):
        return _change_tensor(rng, value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        if may_be_enormous and rng.random() < 0.3:
            return rng.choice(_ENORMOUS)
        return _near(rng, value) if abs(value) < 2**30 else value
    if isinstance(value, list):
        if value and rng.random() < 0.8:
            return _change_an_item(rng, value, may_be_enormous)
        return rng.choice([value[1:], value + value[-1:], value[::-1]])
    if isinstance(value, str):
        return rng.choice(["", *(word for words in _WORDS if value in words for word in words)])
    return rng.choice([*DTYPES, torch.int32]) if isinstance(value, torch.dtype) else value


def _near(rng, value):
    return rng.choice([value - 1, value + 1, value + 1, 2 * value, value // 2, 0, 1, -1, 17])


def _change_tensor(rng, tensor):
    kind = rng.choice(["layout", "layout", "size", "size", "rank", "dtype", "other"])
    if kind == "layout" and tensor.is_floating_point() and tensor.numel() and tensor.dim():
        return rng.choice(LAYOUTS)(tensor)
    if kind == "layout":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if kind == "size" and tensor.dim():
        dim = rng.randrange(tensor.dim())
        return _resize(tensor, dim, max(_near(rng, tensor.shape[dim]), 0))
    if kind == "dtype":
        return tensor.to(rng.choice([*DTYPES, torch.int32, torch.int64, torch.bool]))
    if kind != "other":
        return tensor[0] if tensor.dim() and len(tensor) and rng.random() < 0.5 else tensor[None]
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return None
    indices = tensor.flatten().clone()
    at = rng.randrange(len(indices))
    indices[at] = rng.choice([_near(rng, int(indices[at]) % 2**20), 2**31 - 1, -(2**31)])
    return indices.view(tensor.shape)


def _resize_everywhere(rng, arguments):
    """One size changes in every tensor and list that has it, which keeps most of them agreeing."""
    old = rng.choice([size for tensor in tensors_in(arguments) for size in tensor.shape] or [1])
    new = max(_near(rng, old), 0) if old > 1 else rng.choice([0, 2])

    def resize(value):
        if isinstance(value, list):
            return [new if type(item) is int and item == old else resize(item) for item in value]
        for dim, size in enumerate(value.shape if torch.is_tensor(value) else ()):
            value = _resize(value, dim, new) if size == old else value
        return value

    return list(map(resize, arguments))


def _resize(tensor, dim, size):
    if tensor.shape[dim] == 0:
        return tensor
    return tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])

"""Whether a function was right to refuse a call that its unchecked reference takes."""

import re

import torch

# What the manuals rule out. A reference broadcasts over these, or returns something empty.
_LIMITS = re.compile(
    "|".join(
        [
            r"\w+ must (be from \d+ to|be at least|not be negative|not decrease)",
            r'.*device-side assert triggered: .*"(offsets must not decrease|lengths must be from)',
            r"activation must be None or",
            r"(groups|group_size|weight's (Cw|G)|\w+'s heads) must divide",
            r"\w+ must have \d dimensions like grad_output",
            r"x must have shape \(N, H, W, \d+\) for a \w+ of shape",
            r"Expected more than 1 value per channel",
            r"hx must hold tensors",
            r"input must have (\d+ channels|pixels if transposed|shape \(B, T, \d+\))",
            r"offsets must have shape \(S \+ 1,\), but has shape \(0,\)",
            r".* (must fit the padded map|needs a \w+ of at least|is empty and has no window)",
            r".* (is too small for a kernel|leaves an output of size)",
        ]
    )
)
_WANTED_SHAPE = re.compile(r"must have (?:the product's )?shape (?:\(.*?\) = )?\(([\d, ]*)\)")


def is_justified(error, given, valid):
    """By a limit in the manual, or a tensor's kind, rank or dtype. Both are dicts of arguments."""
    name = str(error).split()[0]
    if _LIMITS.match(str(error)):
        return True
    if not torch.is_tensor(valid.get(name)):
        return False
    pairs = [(given[key], each) for key, each in valid.items() if torch.is_tensor(each)]
    if isinstance(error, ValueError) and not isinstance(error, TypeError):
        return any(ours is not None and ours.dim() != each.dim() for ours, each in pairs)
    if any(ours is None or ours.is_floating_point() != e.is_floating_point() for ours, e in pairs):
        return True
    floats = {ours.dtype for ours, _ in pairs if ours.is_floating_point()}
    return len(floats) > 1 or (
        not given[name].is_floating_point() and given[name].dtype != valid[name].dtype
    )


def repaired(error, given):
    """The arguments with the shape that the error asks for. None if it asks for no other shape."""
    name, wanted = str(error).split()[0], _WANTED_SHAPE.search(str(error))
    if wanted is None or not torch.is_tensor(tensor := given.get(name)):
        return None
    shape = [int(size) for size in wanted[1].split(",") if size]
    if name in ("h_0", "c_0"):  # The suite's recurrences take their states batch first.
        shape[:2] = shape[1::-1]
    if shape == list(tensor.shape):
        return None
    return given | {name: (torch.rand(shape) + 0.5).to(tensor.dtype)}

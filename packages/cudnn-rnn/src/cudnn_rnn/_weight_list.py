"""Torch's layers cache their weights in a list, `_flat_weights`, which goes stale."""

import weakref
from typing import Any


def weights_of(module: Any) -> list[Any]:
    """The weights that torch's `forward` would use, which flattens them too, as ours need not.

    An entry of the list counts while its reference is to the module's Parameter. So one that was
    replaced by hand, as with a hypernetwork's output, is used.
    """
    weights, stored, sources = [], module._parameters, module._flat_weight_refs
    for index, name in enumerate(module._flat_weights_names):
        if name not in stored or name in module.__dict__:
            weights.append(getattr(module, name))
            continue
        weight, listed, source = stored[name], module._flat_weights[index], sources[index]
        is_current = source is not None and source() is weight
        if not is_current and listed is weight and weight is not None:  # It has been assigned.
            sources[index] = weakref.ref(weight)
        weights.append(listed if is_current else weight)
    return weights


def apply(module: Any, *args: Any, **kwargs: Any) -> Any:
    """`Module._apply` for a converted layer."""
    result = type(module)._apply(module, *args, **kwargs)
    forget_derived(module)
    return result


def forget_derived(module: Any) -> None:
    """Detaches a parametrization's results, which cannot be copied, and marks them stale."""
    for index, weight in enumerate(module._flat_weights):
        if weight is not None and not weight.is_leaf:
            module._flat_weights[index] = weight.detach()
            module._flat_weight_refs[index] = weakref.ref(module._flat_weights[index])

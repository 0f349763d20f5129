"""Reads what a subclass of one of torch's layers overrides."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from torch import nn


def has_own(module: nn.Module, stock: type, *methods: str) -> bool:
    """Whether the module, or its class, overrides any of these methods of `stock`."""
    return any(
        name in vars(module) or getattr(type(module), name) is not getattr(stock, name)
        for name in methods
    )


def replacer_of(module: nn.Module, stock: type, method: str) -> type | None:
    """A class of the module whose override of `method` never names torch's, if there is one."""
    kinds = type(module).__mro__
    own = kinds[: kinds.index(stock)]
    members = {name: value for kind in reversed(own) for name, value in vars(kind).items()}
    for kind in own:
        override = vars(kind).get(method)
        if override and not {"forward", "_conv_forward"} & _names_reached(override, members):
            return kind
    return None


def _names_reached(method: object, members: dict[str, object]) -> set[str]:
    """The names in a method's code, in what it decorates, and in the members that those name."""
    names, pending, seen = set[str](), [method], set[FunctionType]()
    for each in pending:
        if isinstance(each, FunctionType) and each not in seen:
            seen.add(each)
            names.update(_names_in(each.__code__))
            pending += [members[name] for name in names & members.keys()]
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    pending.append(cell.cell_contents)
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)

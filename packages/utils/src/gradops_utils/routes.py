"""Which engine runs a call: a package's default, unless tuned routes have been loaded."""

import logging
import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _machine, _routes_file
from ._routes_file import Entries, Key
from ._torch_internals import constant_under_dynamo, is_onednn_enabled

__all__ = ["Decision", "Policy", "Route", "RoutesWarning", "choose", "load_routes", "stamp_graph"]

_log = logging.getLogger("gradops")


class RoutesWarning(UserWarning):
    """Routes were tuned for another device, other libraries or other flags, and are ignored."""


class Route(NamedTuple):
    engine: str
    reason: str


class Decision(NamedTuple):
    """The choice of an engine for one result of a call."""

    package: str
    version: str
    device: torch.device

    call: str
    """All that the engines' times depend on: shapes, options, dtype and layout."""

    result: str
    default: Route

    engines: tuple[str, ...]
    """Those that are right for the call, among them the default."""

    def key(self) -> Key:
        libraries = f"{self.package} {self.version}, {_machine.libraries(self.device)}"
        setting = _machine.name(self.device), libraries, _machine.flags(self.device.type)
        return Key(self.package, self.call, self.result, *setting)


class Policy:
    """Overrides the defaults. The loaded routes are one policy, and tuning has its own."""

    def route(self, decision: Decision) -> Route:
        return decision.default

    def state(self) -> Hashable:
        """All that its routes depend on besides the call, for the key of a cached plan."""
        return self, _machine.flag_values()

    def observe(
        self,
        identity: Hashable,
        function: Callable[..., object],
        *tensors: torch.Tensor | None,
        gradients: Sequence[str] = (),
    ) -> None:
        """Hears of a call `function(*tensors)` that may have a choice of engines.

        `gradients` names, for the first tensors, the result that only computes that one's gradient.
        """


policy: Policy | None = None

digest: str | None = None
"""The hash of the loaded routes."""


def choose(default: Route, describe: Callable[[Route], Decision]) -> str:
    """The engine to run. Describing a call takes time, so that is done only if it is needed."""
    if policy is None and not _log.isEnabledFor(logging.DEBUG):
        return default.engine
    decision = describe(default)
    route = default if policy is None else policy.route(decision)
    _log.debug("%s %s of %s: %s (%s)", decision.package, decision.result, decision.call, *route)
    return route.engine


def load_routes(path: str | os.PathLike[str] | None) -> None:
    """Makes "auto" follow a file that `tune` wrote, in place of any other. None unloads it."""
    global policy, digest
    if is_tuning():
        raise RuntimeError("routes cannot be loaded within tune(): load them before it, or after")
    if path is None:
        policy = digest = None
    else:
        entries = _routes_file.read(Path(path))
        policy, digest = _Loaded(Path(path), entries), _routes_file.digest(entries)


def is_tuning() -> bool:
    return policy is not None and not isinstance(policy, _Loaded)


def stamp_graph() -> None:
    """Ties a graph that Dynamo is tracing to the routes, for an op that a compiler may lower.

    Lowering builds a route in, after torch has looked the graph up in its disk cache. So the graph
    gets an unused constant that differs with the routes. Reading `digest` also guards on them.
    """
    if is_dynamo_compiling() and (stamp := _stamp(digest)):
        torch.full((), stamp, device="meta")


@constant_under_dynamo
def _stamp(digest: str | None) -> int:
    """Zero for an export, which lowers nothing, and for the defaults under the usual flags."""
    # Torch 2.10's Dynamo would take any compilation for an export, so this is not traced.
    if is_exporting() or (digest is None and is_onednn_enabled()):
        return 0
    return zlib.crc32(repr((digest, _machine.flag_values())).encode()) + 1


class _Loaded(Policy):
    def __init__(self, path: Path, entries: Entries) -> None:
        self._path, self._entries, self._has_warned = path, entries, False
        self._devices = sorted({key.device for key in entries})
        self._keys_of_call = defaultdict[tuple[str, ...], list[Key]](list)
        for key in entries:
            self._keys_of_call[key.package, key.call, key.result].append(key)

    def route(self, decision: Decision) -> Route:
        key = decision.key()
        if not self._has_warned and (ignored := self._ignored(key, decision.device)):
            self._has_warned = True
            message = f"Ignoring the routes in {self._path} that are for {ignored}"
            warnings.warn(message, RoutesWarning, stacklevel=1)
        if key not in self._entries:
            return decision.default
        route = Route(*self._entries[key])
        if route.engine not in decision.engines:
            raise ValueError(
                f"{self._path} routes {key.package}'s {key.result} of {key.call} to "
                f"{route.engine!r}, but that takes one of {decision.engines}. Tune it again."
            )
        return route

    def _ignored(self, key: Key, device: torch.device) -> str | None:
        """Describes routes that cannot apply here, if there are any."""
        # Asking for a GPU's name would start CUDA, so a GPU's routes wait for a call on it.
        kind = device.type if torch.cuda.device_count() else ""
        if others := [d for d in self._devices if d.startswith(kind) and d != key.device]:
            return f"{' and '.join(others)}: this is {key.device}"
        alike = self._keys_of_call.get((key.package, key.call, key.result), [key])
        if key in alike:
            return None
        theirs, ours = next(pair for pair in zip(alike[0], key, strict=True) if pair[0] != pair[1])
        return f"{theirs}: this call has {ours}"


def load_from_environment() -> None:
    if path := os.environ.get("GRADOPS_ROUTES"):
        try:
            load_routes(path)
        except (OSError, ValueError) as error:
            raise type(error)(f"GRADOPS_ROUTES cannot be loaded: {error}") from None

"""The lists and dicts in which a user's forward hooks collect tensors, as for a loss on inner features."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection
from typing import Any

from torch import nn

from autoprec.core.references import is_library, references
from autoprec.core.tensors import floats

_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict)
_LINKS = (tuple, functools.partial, types.MethodType, types.BuiltinMethodType)
# From a hook to its object, to that one's dict, to a list in there, and a little further.
_DEPTH = 6


class Collected:
    """What the containers that the hooks of `modules` can reach hold now."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._saved = [(container, container.copy()) for container in _containers(modules)]

    @property
    def containers(self) -> list[list[Any]]:
        return [list(items.values() if isinstance(items, dict) else items) for _, items in self._saved]

    def restore(self) -> bool:
        """Put back those that have gained a tensor, and say whether any has. Counts and logs are left alone."""
        gained = [(now, before) for now, before in self._saved if _has_gained(now, before)]
        for now, before in gained:
            now.clear()
            (now.update if isinstance(now, dict) else now.extend)(before)
        return bool(gained)


def _containers(modules: Collection[nn.Module]) -> list[Any]:
    nearest = [hook for one in modules for hook in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())]
    seen: dict[int, Any] = {id(module): module for module in modules} if nearest else {}
    for _ in range(_DEPTH):
        new = {id(value): value for value in nearest if id(value) not in seen and _is_followed(value)}
        seen |= new
        nearest = [further for value in new.values() for further in references(value)]
    return [value for value in seen.values() if type(value) in _CONTAINERS]


def _is_followed(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return not is_library(value)
    return kind in (*_CONTAINERS, *_LINKS, types.SimpleNamespace) or not (is_library(kind) or issubclass(kind, type))


def _has_gained(now: Any, before: Any) -> bool:
    items, old = (list(one.values() if isinstance(one, dict) else one) for one in (now, before))
    known = set(map(id, old))
    return next(floats([item for item in items if id(item) not in known]), None) is not None

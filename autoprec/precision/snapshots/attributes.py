"""A module's attributes as they are at one moment, to be put back later. No tensor's values are copied here."""

from __future__ import annotations

import copy
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autoprec.core.wrapper import Wrapper
from autoprec.precision.snapshots.generators import MODULE_FIELDS
from autoprec.precision.snapshots.writes import storage_id

Slot = tuple[str, Any]
"""Where a module holds a tensor: an attribute's name, and the key if that is a dict, such as `_buffers`."""

_MAPPINGS = (dict, OrderedDict, defaultdict)
_CONTAINERS = {*_MAPPINGS, list, deque, set}
_PLAIN = {*_CONTAINERS, int, float, bool, type(None)}
_ABSENT = object()


class Attributes:
    """What each of the attributes `names` is, what is in it if it is a container, and where its tensors point."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        self.module, fields = module, vars(module)
        self._values = {name: fields.get(name, _ABSENT) for name in names}
        self._contents = {name: value.copy() for name, value in self._values.items() if type(value) in _CONTAINERS}
        self.tensors = list(held_tensors(self._values))
        # A subclass, such as a quantized weight, has further state that must match its data.
        plain = (pair for pair in self.tensors if type(pair[1]) in (torch.Tensor, nn.Parameter))
        self._data = [(slot, tensor, tensor.data) for slot, tensor in plain if storage_id(tensor) is not None]

    def rebound(self) -> set[str]:
        """The names of the attributes that now are another object, or a container with other items."""
        fields = vars(self.module)
        filled = {name for name, items in self._contents.items() if not _same_items(self._values[name], items)}
        others = {name for name, value in self._values.items() if fields.get(name, _ABSENT) is not value}
        # Regions and guards come and go with the plan.
        return filled | {name for name in others if not _is_wrapper(fields.get(name), self._values[name])}

    @property
    def names(self) -> set[str]:
        return set(self._values)

    def only(self, names: set[str]) -> Attributes | None:
        """The part of this that is about `names`, if there are any."""
        if not names:
            return None
        part = copy.copy(self)
        part._values = {name: self._values[name] for name in names}
        part._contents = {name: items for name, items in self._contents.items() if name in names}
        part.tensors, part._data = [], []
        return part

    def restore(self, also_remove: Iterable[str] = ()) -> set[str]:
        """Put everything back, and return the names of the attributes that had changed."""
        fields, changed = vars(self.module), set()
        for name, value in (*self._values.items(), *((name, _ABSENT) for name in also_remove)):
            now = fields.get(name, _ABSENT)
            if now is not value and not _is_wrapper(now, value):
                changed.add(name)
                fields[name] = value
                if value is _ABSENT:
                    del fields[name]
        for name, contents in self._contents.items():
            # Most are a module's empty dicts of hooks.
            if ((container := self._values[name]) or contents) and not _same_items(container, contents):
                changed.add(name)
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(contents)
        for (name, _), tensor, data in self._data:
            if (tensor.data_ptr(), tensor.shape, tensor.dtype) != (data.data_ptr(), data.shape, data.dtype):
                changed.add(name)
                tensor.data = data
        return changed


def plain_names(module: nn.Module) -> list[str]:
    """The attributes of the module's own in which it could keep count: numbers, containers and those still None."""
    return [name for name, value in vars(module).items() if name not in MODULE_FIELDS and type(value) in _PLAIN]


def held_tensors(attributes: dict[str, Any]) -> Iterator[tuple[Slot, torch.Tensor]]:
    """The tensors among a module's `attributes`, and in those that are lists or dicts."""
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            yield (name, None), value
        elif type(value) in _MAPPINGS and value:
            yield from (((name, key), item) for key, item in value.items() if isinstance(item, torch.Tensor))
        elif type(value) in (list, tuple, deque):
            yield from (((name, None), item) for item in value if isinstance(item, torch.Tensor))


def _is_wrapper(now: Any, before: Any) -> bool:
    return isinstance(now, Wrapper) or isinstance(before, Wrapper)


def _same_items(one: Any, other: Any) -> bool:
    if len(one) != len(other) or not one:
        return len(one) == len(other)
    if isinstance(one, dict):
        return all(other.get(key, _ABSENT) is item for key, item in one.items())
    return bool(one == other) if isinstance(one, set) else all(map(operator.is_, one, other))

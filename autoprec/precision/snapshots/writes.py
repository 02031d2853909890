"""Seeing what a pass writes into tensors that are older than it, so that this can be undone."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch

from autoprec._compat.torch_private import in_backward, is_wrapped
from autoprec.backends.shards import LocalMode
from autoprec.precision.snapshots import generators

# Batch norm's operators update these, and their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


def storage_id(tensor: torch.Tensor) -> int | None:
    """The same for tensors that share their memory. None for one that has no plain memory of its own."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    if hasattr(tensor, "__tensor_flatten__") or is_wrapped(tensor):
        return None
    identity: int = tensor.untyped_storage()._cdata
    return identity


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Through `data`, as a graph that is still to run backward may have saved `tensor`."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data.copy_(values)


class Writes(LocalMode):
    """Copies each part of a tensor just before it is first written, and so nothing that stays as it is.

    With `only`, it looks after the tensors with these storage ids alone.
    """

    def __init__(self, only: Collection[int | None] | None = None) -> None:
        super().__init__()
        # By storage id.
        self.written: dict[int, torch.Tensor] = {}
        # By identity: each of torch's generators that was passed to an operation, and its state before.
        self.drawn_from: dict[int, tuple[Any, Any]] = {}
        self.drew_in_backward = False
        self._only = only
        self._new: set[int | None] = set()
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watched, makes_tensors = _read_schema(func)
        for position, name in watched:
            value = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(value, torch.Generator):
                self._before_draw(value)
            for tensor in _tensors(value):
                self._before_write(tensor)
        output = func(*args, **kwargs)
        # Below autograd, `to` arrives whole, and only may give an alias.
        if makes_tensors or (func.overloadpacket is torch.ops.aten.to and storage_id(output) != storage_id(args[0])):
            self._new.update(map(storage_id, _tensors(output)))
        return output

    def undo(self) -> None:
        for part, values in reversed(self._copies.values()):
            overwrite(part, values)
        for generator, state in self.drawn_from.values():
            generators.set_state(generator, state)
        self._copies.clear()

    def _before_draw(self, generator: torch.Generator) -> None:
        self.drew_in_backward |= in_backward()
        if (key := generators.identity(generator)) not in self.drawn_from:
            self.drawn_from[key] = generator, generators.state_of(generator)

    def _before_write(self, tensor: torch.Tensor) -> None:
        storage = storage_id(tensor)
        if storage is None or storage in self._new or (self._only is not None and storage not in self._only):
            return
        part = storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if part not in self._copies:
            self.written[storage] = alias = tensor.data
            self._copies[part] = alias, alias.clone()


@functools.cache
def _read_schema(func: Any) -> tuple[list[tuple[int, str]], bool]:
    """The arguments that an operator may write or draw from, and whether its results have new memory."""
    schema, name = func._schema, func.overloadpacket.__name__
    reshapes = torch.Tag.inplace_view in func.tags or name == "record_stream"
    watched = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.name in ("generator", *(_STATISTICS if "backward" not in name else ()))
        or (argument.alias_info is not None and argument.alias_info.is_write and not reshapes)
    ]
    aliases = name == "_unsafe_view" or any(result.alias_info is not None for result in schema.returns)
    return watched, name == "lift_fresh" or not (aliases or func.namespace in ("c10d", "_c10d_functional"))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.Tensor):
            yield item

"""Making a call repeatable that adds to one of transformers' key-value caches."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from autoprec._compat.patching import intercepted
from autoprec.core.tensors import is_cache, tensors_in
from autoprec.precision.snapshots.writes import overwrite


def saved_cache(cache: Any) -> Callable[[], None]:
    """Undoes what calls add to `cache` from now on. It runs before every token, so it copies as little as it can."""
    containers: list[tuple[Any, Any]] = []
    written: list[tuple[torch.Tensor, torch.Tensor]] = []
    lengths: list[tuple[dict[str, Any], str, int, torch.dtype]] = []
    for part in _parts(cache):
        fields = vars(part)
        kept = dict(fields)
        containers.append((fields, kept))
        for name, value in fields.items():
            if isinstance(value, list | dict):
                containers.append((value, copy.copy(value)))
            elif not isinstance(value, torch.Tensor):
                continue
            # Keys and values are mostly replaced, or written behind their end.
            if not ("key" in name or "value" in name) or _needs_its_contents(part):
                written += [(tensor, tensor.detach().clone()) for tensor in tensors_in(value)]
            elif type(part).__name__ == "DynamicLayer" and value.ndim > 1 and not value.requires_grad:
                # Holding on to the old tensors would double the cache's memory.
                lengths.append((fields, name, kept[name].shape[-2], kept.pop(name).dtype))

    def restore() -> None:
        cropped = [(own, name, own[name].detach()[..., :end, :].to(dtype)) for own, name, end, dtype in lengths]
        for container, contents in containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for own, name, tensor in cropped:
            own[name] = tensor
        for tensor, values in written:
            overwrite(tensor, values)

    return restore


def forked(value: Any) -> Any:
    """A cache, or a part of one, for a measuring pass to fill. `deepcopy` refuses tensors that have a graph."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [forked(item) for item in value]
    if not (isinstance(value, dict) or _is_part(value)):
        return value
    result = copy.copy(value)
    fields = result if isinstance(result, dict) else vars(result)
    fields.update({name: forked(item) for name, item in fields.items()})
    return result


@contextlib.contextmanager
def following_the_plan(caches: Iterable[Any]) -> Iterator[None]:
    """A static cache keeps the dtype of its first keys, and would refuse those of a layer that has been widened."""

    def update(layer: Any, stock: Callable[..., Any], keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys.to(keys.dtype), layer.values.to(values.dtype)
        return stock(keys, values, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in (part for cache in caches for part in _parts(cache) if _is_static(part)):
            stack.enter_context(intercepted(layer, "update", functools.partial(update, layer)))
        yield


def _parts(cache: Any) -> Iterator[Any]:
    """The cache, its layers, and any caches that it is made of."""
    yield cache
    for value in vars(cache).values():
        for item in value if isinstance(value, list) else (value,):
            if _is_part(item):
                yield from _parts(item)


def _is_part(value: Any) -> bool:
    return is_cache(value) or hasattr(type(value), "lazy_initialization")


def _needs_its_contents(part: Any) -> bool:
    """A fixed window moves them. In transformers 4, a static layer's length is the number of keys that are not zero."""
    return _is_static(part) and (getattr(part, "is_sliding", False) or "cumulative_length" not in vars(part))


def _is_static(part: Any) -> bool:
    return "max_cache_len" in vars(part) and "keys" in vars(part)

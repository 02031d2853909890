"""The sizes of a batch's inputs, which the host knows without asking the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from autoprec.core.guard import CallGuard, GuardedCall, Inputs
from autoprec.core.tensors import is_cache, tensors_in
from autoprec.core.trees import unwrap

Sizes = dict[str, int]
"""The largest length of each axis of each argument, and its largest number of elements."""

# An input is much longer from this multiple on, of a size that counts as at least the second.
_MUCH, _LEAST = 3, 8


def sizes_of(module: nn.Module | None, inputs: Inputs) -> Sizes:
    """No model says which axis is its length, so all count. The elements do for an image, which grows along two."""
    sizes: Sizes = {}
    owner = "" if module is None else kind_of(module)
    for name, value in (*enumerate(inputs[0]), *inputs[1].items()):
        if is_cache(value):
            # One that has only recurrent layers has no length.
            with contextlib.suppress(ValueError):
                sizes[f"{owner} {name} cached"] = int(value.get_seq_length())
        for tensor in tensors_in(value, deep=True):
            for axis, size in enumerate(() if tensor.is_nested else (*tensor.shape, tensor.numel())):
                key = f"{owner} {name} {axis}/{tensor.ndim}"
                sizes[key] = max(sizes.get(key, 0), size)
    return sizes


def kind_of(module: nn.Module) -> str:
    """The first word of the keys for its calls."""
    return type(unwrap(module)).__name__


def largest(several: Iterable[Mapping[str, int]]) -> Sizes:
    merged: Sizes = {}
    for sizes in several:
        merged.update({key: size for key, size in sizes.items() if size >= merged.get(key, 0)})
    return merged


def is_much_longer(sizes: Mapping[str, int], known: Mapping[str, int]) -> bool:
    return any(size >= _MUCH * max(known.get(key, size), _LEAST) for key, size in sizes.items())


@contextlib.contextmanager
def noting_sizes(modules: Iterable[nn.Module], sizes: Sizes) -> Iterator[None]:
    """Adds to `sizes` those of the outermost calls of `modules`."""
    depth = 0

    def handle(call: GuardedCall) -> Any:
        nonlocal depth
        if not depth:
            sizes.update(largest([sizes, sizes_of(call.module, call.inputs)]))
        depth += 1
        try:
            return call.run()
        finally:
            depth -= 1

    with contextlib.ExitStack() as guards:
        for module in modules:
            guards.enter_context(CallGuard(module, handle))
        yield

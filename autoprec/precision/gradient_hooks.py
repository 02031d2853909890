"""The user's hooks on the gradients of weights, which should see each batch once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from autoprec._compat.torch_private import gradient_hooks, version

Hook = Callable[[torch.Tensor], Any]


def without_hooks(
    weights: Iterable[torch.Tensor], which: Callable[[Hook], bool] = lambda hook: True
) -> contextlib.AbstractContextManager[None]:
    """For a pass whose gradients are not the script's to see."""
    return _wrapped(weights, lambda hook: (lambda tensor: None) if which(hook) else hook)


def noting_changes(weights: Iterable[torch.Tensor], changing: set[Hook]) -> contextlib.AbstractContextManager[None]:
    """Adds to `changing` the hooks that change a gradient in the block, as opposed to those that only look."""

    def noting(hook: Hook) -> Hook:
        def call(tensor: torch.Tensor) -> Any:
            before, result = _state(tensor), hook(tensor)
            if result is not None or _state(tensor) != before:
                changing.add(hook)
            return result

        return call

    return _wrapped(weights, noting)


def _state(tensor: torch.Tensor) -> object:
    gradient = tensor.grad if tensor.is_leaf else None
    return version(tensor), gradient is not None and (id(gradient), version(gradient))


@contextlib.contextmanager
def _wrapped(weights: Iterable[torch.Tensor], wrap: Callable[[Hook], Hook]) -> Iterator[None]:
    saved = [(hooks, dict(hooks)) for weight in weights for hooks in gradient_hooks(weight) if hooks]
    for hooks, originals in saved:
        hooks.update({key: wrap(hook) for key, hook in originals.items()})
    try:
        yield
    finally:
        for hooks, originals in saved:
            hooks.update({key: hook for key, hook in originals.items() if key in hooks})

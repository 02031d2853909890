"""Seeing the backward passes that the user's code starts by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from autoprec._compat.patching import intercepted
from autoprec._compat.torch_private import in_backward, never_compiled

Route = Callable[[torch.Tensor, dict[str, Any]], bool]
"""Gets a loss and the keywords for its backward pass. It runs that pass, or returns False to leave it to torch."""


def routing_backward(route: Route) -> contextlib.ExitStack:
    """Until the result is closed, `Tensor.backward` and `torch.autograd.backward` go to `route`."""

    def function(stock: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        options = {**dict(zip(("grad_tensors", "retain_graph", "create_graph"), args, strict=False)), **kwargs}
        with torch.enable_grad():
            # A backward pass inside another is reentrant checkpointing's.
            loss = None if in_backward() else _one_loss(_listed(tensors), _listed(options.pop("grad_tensors", None)))
            if loss is not None and route(loss, options):
                return None
        return stock(tensors, *args, **kwargs)

    def method(stock: Callable[..., None], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        # The method would go through the recorder's function mode, which then could not come off.
        if type(tensor) is not torch.Tensor:
            return stock(tensor, *args, **kwargs)
        options = {**dict(zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False)), **kwargs}
        return torch.autograd.backward(tensor, options.pop("gradient", None), **options)

    patches = contextlib.ExitStack()
    patches.enter_context(intercepted(torch.autograd, "backward", never_compiled(function)))
    patches.enter_context(intercepted(torch.Tensor, "backward", never_compiled(method)))
    return patches


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [] if values is None else [values]


def _one_loss(roots: list[Any], seeds: list[Any]) -> torch.Tensor | None:
    """A loss with the gradients that `roots` have from `seeds`. None for a call that is torch's to answer."""
    terms = []
    for root, seed in zip(roots, seeds or [None] * len(roots), strict=False):
        if not (isinstance(root, torch.Tensor) and root.is_floating_point()) or (seed is None and root.numel() != 1):
            return None
        terms.append(root if seed is None else (root.float() * seed).sum())
    return sum(terms[1:], terms[0]) if terms else None

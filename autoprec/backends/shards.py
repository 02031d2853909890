"""Tensors of which each rank may hold only a part."""

from __future__ import annotations

from typing import Any

import torch

from autoprec._compat.torch_private import TorchDispatchMode


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values: this rank's shard of a sharded tensor, or a sparse tensor's nonzeros."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def can_replace(weight: torch.Tensor) -> bool:
    """Whether `weight` may be given another dtype, or a plain copy may stand in for it. A backend's may not."""
    return not hasattr(weight, "to_local")


def laid_out_like(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """For a checkpoint: `values`, which have a last dimension beyond those of `local(weight)`, sharded as it is."""
    if can_replace(weight):
        return values
    whole = torch.stack([torch.zeros_like(weight, dtype=values.dtype)] * values.shape[-1], -1)
    local(whole).copy_(values)
    return whole


class LocalMode(TorchDispatchMode):
    """A dispatch mode that sees an operation on sharded tensors only once it has become local ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

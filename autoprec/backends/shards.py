"""Tensors of which each rank may hold only a part."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from autoprec._compat.torch_private import TorchDispatchMode

_PLAIN, _IS_PLAIN = "_autoprec_plain", "_autoprec_is_gathered"


class _Link(NamedTuple):
    """A table with weak keys would keep torch from converting the weight. A copy of the weight gets None."""

    plain: torch.Tensor

    def __reduce__(self) -> Any:
        return type(None), ()


class _Thread(threading.local):
    is_unwatched = False


_this_thread = _Thread()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values: this rank's shard of a sharded tensor, or a sparse tensor's nonzeros."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)


def is_partitioned(weight: torch.Tensor) -> bool:
    """Whether it is ZeRO-3's, and so is empty except while a module that uses it runs."""
    return hasattr(weight, "ds_tensor")


def mark_as_gathered(copy: Any, weight: Any) -> None:
    """Code that knows of ZeRO-3, as TRL's fused loss does, asks a weight whether it has to gather it."""
    if is_partitioned(weight):
        copy.ds_status = weight.ds_status


def gathered(weight: torch.Tensor) -> torch.Tensor:
    """The tensor that a pass computes with in the place of `weight`, and that its gradient first arrives in."""
    link: _Link | None = getattr(weight, _PLAIN, None)
    return weight if link is None else link.plain


def note_gathered(weight: torch.Tensor, plain: torch.Tensor) -> None:
    vars(weight)[_PLAIN], vars(plain)[_IS_PLAIN] = _Link(plain), True


def is_gathered(weight: Any) -> bool:
    """Whether its memory is freed between the forward and the backward pass. A copy that is kept would undo that."""
    return hasattr(weight, _IS_PLAIN) or is_partitioned(weight)


def shape_of(weight: torch.Tensor) -> torch.Size:
    """That of the whole weight."""
    return getattr(weight, "ds_shape", weight.shape)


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


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For work in the middle of a pass that is no part of it, such as gathering a weight."""
    before, _this_thread.is_unwatched = _this_thread.is_unwatched, True
    try:
        yield
    finally:
        _this_thread.is_unwatched = before


def is_unwatched() -> bool:
    return _this_thread.is_unwatched


class LocalMode(TorchDispatchMode):
    """A dispatch mode that sees an operation on sharded tensors only once it has become local ones."""

    # Whether it also sees what is `unwatched`.
    sees_all = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        if _this_thread.is_unwatched and not self.sees_all:
            return func(*args, **(kwargs or {}))
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

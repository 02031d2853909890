"""Showing a module its 16-bit weights in fp32 for the length of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import can_hook_saved_tensors, is_transformed
from autoprec.backends.deepspeed import stand_ins
from autoprec.backends.shards import can_replace, is_partitioned, mark_as_gathered
from autoprec.core.tensors import HALVES, with_values

Slot = tuple[nn.Module, str]
"""A module and the name of one of its parameters."""

Swapped = list[tuple[nn.Module, str, Any]]
"""What `swap_back` puts back."""

_SOURCE = "_autoprec_source"


def expose_in_fp32(slots: Sequence[Slot]) -> Swapped:
    """Put an fp32 copy in the place of each 16-bit weight. Gradients still reach the weight itself."""
    swapped = []
    for module, name in slots:
        if (lazy := stand_ins(module)) is not None:
            swapped.append((module, name, lazy.get(name)))
            lazy[name] = _exposed
        elif (copy := _exposed(weight := _weight(module, name))) is not weight:
            swapped.append((module, name, weight))
            module._parameters[name] = copy
    return swapped


def expose_originals(slots: Sequence[Slot]) -> Swapped:
    """Give a 16-bit module its own weights back, where its fp32 caller has put copies in their place.

    A compiler drops the round trip by itself.
    """
    swapped = []
    for module, name in () if torch.compiler.is_compiling() else slots:
        if (lazy := stand_ins(module)) is not None:
            swapped.append((module, name, lazy.pop(name, None)))
        elif (weight := getattr(copy := _weight(module, name), _SOURCE, None)) is not None:
            swapped.append((module, name, copy))
            module._parameters[name] = weight
    return swapped


def is_copy(weight: torch.Tensor) -> bool:
    """Whether `expose_in_fp32` has put `weight` in its place."""
    return hasattr(weight, _SOURCE)


def swap_back(swapped: Swapped) -> None:
    """Undo `expose_in_fp32` or `expose_originals`."""
    for module, name, weight in swapped:
        table: Any = stand_ins(module)
        (module._parameters if table is None else table)[name] = weight


def saving_originals() -> Any:
    """Has autograd save the 16-bit weight in place of its copy. The copies would add up to an fp32 model."""
    # Only the innermost hooks run, and those of checkpointing or offloading already free the copy.
    if torch.compiler.is_compiling() or not can_hook_saved_tensors():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@contextlib.contextmanager
def statistics_in_fp32(norm: Any) -> Iterator[None]:
    """Batch norm wants its weights and running statistics in one dtype, and updates the latter in place."""
    originals = {name: getattr(norm, name) for name in ("running_mean", "running_var")}
    norm._buffers.update({name: values.float() for name, values in originals.items()})
    try:
        yield
    finally:
        for name, values in originals.items():
            if norm.training:
                # Through `data`, since torch's own update does not count as a write either.
                values.data.copy_(getattr(norm, name))
            norm._buffers[name] = values


def has_half_statistics(module: nn.Module) -> bool:
    return getattr(getattr(module, "running_var", None), "dtype", None) in HALVES


def upcast_statistics(model: nn.Module) -> None:
    """For good: in fp16, which cannot hold the variance of values over 256, and beside weights that are in fp32."""
    for norm in filter(has_half_statistics, model.modules()):
        is_needed = norm.running_var.dtype is torch.float16 or any(w.dtype is torch.float32 for w in norm.parameters())
        if is_needed and not any(map(is_partitioned, norm.parameters())):
            norm.float()


def _exposed(weight: Any) -> Any:
    # A sharded or offloaded weight only arrives when its own module is called.
    if weight is None or weight.dtype not in HALVES or not can_replace(weight) or weight.is_meta:
        return weight
    copy = _in_fp32(weight)
    if not torch.compiler.is_compiling():
        setattr(copy, _SOURCE, weight)
        mark_as_gathered(copy, weight)
    return copy


def _in_fp32(weight: torch.Tensor) -> torch.Tensor:
    """The gradient of an fp16 weight does not go through fp16 on its way back."""
    if torch.compiler.is_compiling() or not (weight.requires_grad and weight.is_leaf) or is_transformed():
        return weight.float()
    return with_values(weight, weight.detach().float())


def _pack(tensor: torch.Tensor) -> Any:
    source = getattr(tensor if tensor._base is None else tensor._base, _SOURCE, None)
    return tensor.detach() if source is None else (source, tensor.shape, tensor.stride(), tensor.storage_offset())


def _unpack(packed: Any) -> torch.Tensor:
    result: torch.Tensor = packed[0].detach().float().as_strided(*packed[1:]) if type(packed) is tuple else packed
    return result


def _weight(module: nn.Module, name: str) -> Any:
    # A TorchScript module's mapping has no `get`.
    return module._parameters[name] if name in module._parameters else None  # noqa: SIM401

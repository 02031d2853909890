"""Showing a module its 16-bit weights in fp32 for the length of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from autoprec.runtime.tensors import HALVES

Slot = tuple[nn.Module, str]
"""A module and the name of one of its parameters."""

_SOURCE = "_autoprec_source"


def show_in_fp32(slots: Sequence[Slot]) -> list[Slot]:
    """Put an fp32 copy in front of each parameter, and return the slots for `hide`.

    The copy is an instance attribute, which Python finds first: parameters and state dict are untouched.
    """
    shown = []
    for module, name in slots:
        weight = getattr(module, name)
        if weight.dtype in HALVES:
            copy = weight.float()
            if not torch.compiler.is_compiling():
                setattr(copy, _SOURCE, weight)
            module.__dict__[name] = copy
            shown.append((module, name))
    return shown


def hide(slots: Sequence[Slot]) -> list[tuple[Slot, torch.Tensor]]:
    """Take away the copies in front of these parameters, and return them for `show_again`."""
    hidden = []
    for module, name in slots:
        if name in module.__dict__:
            hidden.append(((module, name), module.__dict__[name]))
            del module.__dict__[name]
    return hidden


def show_again(hidden: Sequence[tuple[Slot, torch.Tensor]]) -> None:
    for (module, name), copy in hidden:
        module.__dict__[name] = copy


def saving_originals() -> Any:
    """Has autograd save the 16-bit weight in place of its copy. The copies would add up to an fp32 model."""
    # Only the innermost hooks run, and those of checkpointing or offloading already free the copy.
    if torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    source = getattr(tensor if tensor._base is None else tensor._base, _SOURCE, None)
    return tensor.detach() if source is None else (source, tensor.shape, tensor.stride(), tensor.storage_offset())


def _unpack(packed: Any) -> torch.Tensor:
    result: torch.Tensor = packed[0].detach().float().as_strided(*packed[1:]) if type(packed) is tuple else packed
    return result

"""Looking at tensors from inside `torch.vmap`, `jacrev` and their kin, whose own tensors must not get out."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from autoprec._compat.torch_private import in_functorch, is_wrapped, unwrapped_once, without_functorch
from autoprec.core.tensors import map_tensors


def untransformed(value: Any) -> Any:
    """`value` with the ordinary tensors behind those of a transform: under `vmap`, the whole batch."""
    return map_tensors(unwrapped, value) if in_functorch() else value


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Operations in this block give ordinary tensors."""
    return without_functorch() if in_functorch() else contextlib.nullcontext()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while is_wrapped(tensor):
        tensor = unwrapped_once(tensor)
    return tensor

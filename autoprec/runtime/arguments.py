"""Handing a wide module its 16-bit arguments in fp32, without losing what it writes into them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from autoprec.runtime.tensors import HALVES, map_tensors


class WideArguments:
    """The arguments of one call, with an fp32 copy in place of each 16-bit tensor."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.args = tuple(self._widen(value) for value in args)
        self.kwargs = {key: self._widen(value) for key, value in kwargs.items()}

    def changed(self) -> tuple[int, ...]:
        """The positions of the copies that were written into. Not for a compiler, which has no version counters."""
        return tuple(index for index, (_, copy) in enumerate(self._copies) if not copy.is_inference() and copy._version)

    def write_back(self, positions: Collection[int]) -> None:
        """Give the caller's tensors the values of these copies."""
        for index, (original, copy) in enumerate(self._copies):
            if index in positions:
                original.copy_(copy)

    def _widen(self, value: Any) -> Any:
        # Lists and dicts stay as they are: a module may be meant to change them.
        return map_tensors(self._copy_of, value) if isinstance(value, (torch.Tensor, tuple)) else value

    def _copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in HALVES:
            return tensor
        for original, copy in self._copies:
            if original is tensor:
                return copy
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # A tensor that is made in inference mode does not count its changes.
            with torch.inference_mode(False), torch.no_grad():
                copy = _in_fp32(tensor)
        else:
            copy = _in_fp32(tensor)
        self._copies.append((tensor, copy))
        return copy


def _in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float16 and tensor.ndim == 4 and not tensor.requires_grad:
        # An attention mask must still outweigh the scores, which may now exceed fp16's range.
        lowest = torch.finfo(torch.float32).min
        return torch.where(tensor == torch.finfo(torch.float16).min, lowest, tensor.float())
    return tensor.float()

"""Handing a wide module its 16-bit arguments in fp32, without losing what it writes into them."""

from __future__ import annotations

from typing import Any

import torch

from autoprec.core.tensors import HALVES, map_tensors


class WideArguments:
    """The arguments of one call, with an fp32 copy in place of each 16-bit tensor."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.args = tuple(self._widen(value) for value in args)
        self.kwargs = {key: self._widen(value) for key, value in kwargs.items()}

    def write_back(self) -> None:
        """After the call: give the caller's tensors what the module has written into their copies."""
        for original, copy in self._copies:
            _write_back(original, copy)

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


# Dynamo cannot branch on a version counter. The compiler's next stage, which traces this, can.
@torch.compiler.allow_in_graph
def _write_back(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    written = not copy.is_inference() and copy._version and copy.shape == original.shape
    return original.copy_(copy) if written else original


def _in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float16 and tensor.ndim == 4 and not tensor.requires_grad:
        # An attention mask must still outweigh the scores, which may now exceed fp16's range.
        lowest = torch.finfo(torch.float32).min
        return torch.where(tensor == torch.finfo(torch.float16).min, lowest, tensor.float())
    return tensor.float()

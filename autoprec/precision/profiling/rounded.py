"""Buffers that were rounded to 16 bits before the run. The fp32 reference has the same values, and cannot tell."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from autoprec.core.tensors import HALVES

# Frequencies and schedules are this short. A larger table holds values that are used as they are.
_LONGEST = 4096
# In an fp32 buffer, fewer values that end at a 16-bit format's last bits may do so by chance.
_FEWEST_POSITIONS = 3


def rounded_buffers(modules: Mapping[str, nn.Module]) -> dict[str, torch.dtype]:
    """By name, with the format that each was rounded to."""
    return {
        f"{name}.{key}".lstrip("."): dtype
        for name, module in modules.items()
        for key, buffer in module._buffers.items()
        if buffer is not None and not _derives_its_buffers(module) and (dtype := _rounded_to(buffer))
    }


def _derives_its_buffers(module: nn.Module) -> bool:
    """A batch norm takes them from activations, and an adapter from the loaded weights, so they were never exact."""
    return hasattr(module, "running_var") or type(module).__module__.startswith("peft.")


def _rounded_to(buffer: torch.Tensor) -> torch.dtype | None:
    if type(buffer) is not torch.Tensor or buffer.is_meta or buffer.layout is not torch.strided:
        return None
    if buffer.dtype not in (torch.float32, *HALVES) or not 1 < buffer.numel() <= _LONGEST:
        return None
    values = buffer.detach().to("cpu", torch.float32)
    # A cast back to fp32 hides the rounding, and does not undo it.
    for dtype in (torch.bfloat16, torch.float16):
        enough = 1 if buffer.dtype is dtype else _FEWEST_POSITIONS
        if torch.equal(values.to(dtype).float(), values) and _inexact(values, dtype).sum() >= enough:
            return dtype
    return None


def _inexact(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Which values use the last bits of `dtype`. Masks, powers of two and whole numbers that fit have lost nothing."""
    spacing = torch.exp2(values.abs().clamp(min=torch.finfo(dtype).tiny).log2().floor()) * torch.finfo(dtype).eps
    counts = (values == values.round()) & (spacing <= 1)
    return (values % (4 * spacing) != 0) & ~counts & (values.abs() < torch.finfo(dtype).max)

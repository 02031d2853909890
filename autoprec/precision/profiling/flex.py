"""flex_attention in a measuring pass, which can neither compile its kernel nor see into it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.nn.attention import flex_attention

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import plain_flex_attention
from autoprec.core.tensors import cast


def dense_flex_attention() -> contextlib.AbstractContextManager[None]:
    """Calls of flex_attention compute the same function, with its masks and score changes, in plain operations."""
    return patched(flex_attention, "flex_attention_hop", _attend)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any) -> Any:
    device, operands = query.device.type, (query, key, value)
    if torch.is_autocast_enabled(device):
        operands = tuple(operand.to(torch.get_autocast_dtype(device)) for operand in operands)  # type: ignore[assignment]
    # The kernel keeps its scores and sums in fp32.
    with torch.autocast(device, enabled=False):
        output, *statistics = plain_flex_attention(*cast(operands, torch.float32), *args)
    return output.to(operands[0].dtype), *statistics

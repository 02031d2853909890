"""Moves a Hugging Face model off an attention kernel that cannot run in fp32."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn


class AttentionSwap:
    """FlashAttention has no fp32 kernel, and its own dropout. SDPA stands in, for the masks' sake in all layers."""

    def __init__(self) -> None:
        # Configs that were taken off their kernel, with what they had.
        self._swapped: list[tuple[Any, str]] = []

    def put_on(self, modules: Iterable[nn.Module]) -> None:
        """Swap the kernel of these modules, and of no others."""
        config: Any
        while self._swapped:
            config, kernel = self._swapped.pop()
            config._attn_implementation_internal = kernel
        for module in modules:
            config = vars(module).get("config")
            if "flash" in (kernel := str(getattr(config, "_attn_implementation_internal", ""))):
                self._swapped.append((config, kernel))
                config._attn_implementation_internal = "sdpa"

"""What a plan says of its fusions, and when one is kept."""

from __future__ import annotations

import dataclasses

# For each kind, what it is called in a summary: one, and several.
FUSIONS = {
    "lora": ("LoRA layer", "LoRA layers"),
    "norm": ("RMS norm", "RMS norms"),
    "gated": ("gated product", "gated products"),
    "rotary": ("rotary embedding", "rotary embeddings"),
    "cross-entropy": ("cross-entropy", "cross-entropies"),
}
# The speed-ups that are about a whole stack of layers. A plan lists them with its fusions.
PADDING, UNLABELLED, COMPILED = "padding", "unlabelled", "compiled"
SHORTCUTS = {
    PADDING: ("layer that skips padding", "layers that skip padding"),
    UNLABELLED: ("head that skips tokens without a label", "heads that skip tokens without a label"),
    COMPILED: ("compiled layer", "compiled layers"),
}
SPEEDUPS = FUSIONS | SHORTCUTS
# Two 16-bit passes that round at other places differ in their error by up to this factor, or by this much.
_NOISE_FACTOR, _NOISE = 1.5, 0.003


@dataclasses.dataclass(frozen=True)
class Fusion:
    """One kind, on all the modules that it suits."""

    kind: str
    modules: int
    # Why it is off, if it is.
    dropped: str | None = None

    def __str__(self) -> str:
        return f"{self.modules:,} {SPEEDUPS[self.kind][self.modules != 1]}"


def is_as_exact(error: float, unfused: float, limit: float) -> bool:
    """A fusion may not be further off beyond noise, nor take a run over its `limit`."""
    return error <= max(unfused * _NOISE_FACTOR, unfused + _NOISE) and (error <= limit or unfused > limit)

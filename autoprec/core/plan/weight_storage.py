"""How trainable weights that were loaded in 16 bits are stored."""

from __future__ import annotations

import dataclasses

from autoprec.core.config import AutoPrecConfig
from autoprec.core.plan.names import is_adapter
from autoprec.core.plan.policy import Policy

ADAPTERS, ASKED_FOR = "they are adapters", "the settings ask for fp32"
# A bf16 sum of so many gradients is about 1% off, and from twice as many on it begins to drop them.
MOST_SUMMED = 128


@dataclasses.dataclass(frozen=True)
class Storage:
    """The formats of one trainable tensor that was loaded in 16 bits. Any other is fp32 throughout."""

    name: str
    elements: int
    weight: Policy
    # Further bits of the mantissa: 8 or 16. A weight in fp32 has none, and nor has one that is rounded stochastically.
    extra_bits: int
    gradient: Policy
    # Of the optimizer's moments, or "own" where the optimizer has its formats.
    state: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Updates:
    """About the trainable weights that were loaded in 16 bits, which stock would have updated in that format."""

    dtype: Policy
    weights: int
    # The share of one update that would have reached them in stock. None until it is measured.
    kept: float | None = None


def reason_for_fp32(name: str, config: AutoPrecConfig) -> str | None:
    """Why the trainable weight `name` is upcast in any run with these settings, if it is."""
    if config.storage == "fp32" or config.dtype == "fp32":
        return ASKED_FOR
    return ADAPTERS if is_adapter(name) else None

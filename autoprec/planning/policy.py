"""The precisions that a module can run in."""

from __future__ import annotations

import enum

FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
FP16_MIN_SUBNORMAL = 2.0**-24


class Policy(str, enum.Enum):
    """How a module computes. Members stand in order of range and cost."""

    FP16 = "fp16"
    RESCALED = "fp16-rescaled"
    """For linear layers: an fp16 product of operands scaled by powers of two, with an fp32 result."""
    BF16 = "bf16"
    FP32 = "fp32"

    def __str__(self) -> str:
        return self.value


def width(policy: Policy, fast: Policy) -> int:
    """Orders policies as remedies in a run whose fast format is `fast`: a plan only moves up."""
    return 0 if policy is fast else 1 + list(Policy).index(policy)

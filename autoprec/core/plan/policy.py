"""The precisions that a module can run in."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from autoprec._compat.pickles import reduced

FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
# GradScaler's first loss scale.
STOCK_SCALE = 2.0**16
# Where the user sets no tolerance: a gradient error beyond the first figure is cured at any price. bf16 as it comes
# may be off by the second times the default tolerance, as healthy models are on some batches.
GROSS_ERROR, HEALTHY_BF16 = 0.2, 2
FP16_MIN_SUBNORMAL = 2.0**-24

# Stands in a plan where a module's name would. Its policy replaces the format that the run asked for.
EVERYWHERE = "*"


class Policy(str, enum.Enum):
    """How a module computes. Members stand in order of range and cost. `remedies` has the details of each."""

    FP16 = "fp16"
    FP32_RESULT = "fp32-result"
    """For linear layers: a product in the fast format whose result is not rounded to it."""
    CENTRED = "centred-keys"
    """For attention: the fused kernel in the fast format, on keys from which their mean was taken in fp32.
    In long rows, queries and keys are reflected too."""
    RESCALED = "fp16-rescaled"
    """For linear layers: an fp16 product of operands that were scaled to fit, with an fp32 result."""
    BF16 = "bf16"
    FP32 = "fp32"

    def __str__(self) -> str:
        return self.value

    def __reduce_ex__(self, protocol: object) -> Any:
        return reduced(Policy, None, self.value)


FORMATS = (Policy.FP16, Policy.BF16, Policy.FP32)


def width(policy: Policy, fast: Policy) -> int:
    """Orders policies as remedies in a run whose fast format is `fast`: a plan only moves up."""
    return 0 if policy is fast else 1 + list(Policy).index(policy)


def fast_format(policies: Mapping[str, Policy], requested: Policy) -> Policy:
    """The format of the modules that `policies` does not name."""
    return policies.get(EVERYWHERE, requested)

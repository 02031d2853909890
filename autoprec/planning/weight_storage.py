"""How trainable weights that were loaded in 16 bits are stored, and when that is looked at again."""

from __future__ import annotations

import dataclasses
import math

from autoprec.planning.policy import Policy

# A tensor with fewer elements costs more in launches than it saves in memory.
LEAST_LARGE = 2**14
# Reasons for fp32.
SMALL = "they are small, or adapters"
ASKED_FOR = "the settings ask for fp32"
LOADED = "fp32 values were loaded into them"

# A bf16 sum of so many gradients is about 1% off, and from twice as many on it begins to drop them.
MOST_SUMMED = 128
# The share of the tolerance that the rounding of 8 extra bits may take.
NOISE_MARGIN = 0.8
# Of one rounding of a packed moment, against its size. It is 0.004 in a fine-tune of SmolLM2-135M, and this where a
# few columns have a much steadier gradient than the rest.
_PACKING_NOISE = 0.008
# The steps of the second look, and the most between two later ones.
_SECOND_LOOK, _LONGEST_GAP = 32, 1024


@dataclasses.dataclass(frozen=True)
class Storage:
    """The formats of one trainable tensor that was loaded in 16 bits. Any other is fp32 throughout."""

    name: str
    elements: int
    weight: Policy
    # Further bits of the mantissa, which the optimizer's state holds: 8 or 16, or 0 beside fp32.
    extra_bits: int
    gradient: Policy
    # Of the optimizer's moments. "int8, bf16" with a packed first one, and "own" where the optimizer has its formats.
    state: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Updates:
    """About the trainable weights that were loaded in 16 bits, which stock would have updated in that format."""

    dtype: Policy
    weights: int
    # The share of one update that would have reached them in stock. None until it is measured.
    kept: float | None = None


def is_looked_at(steps: int) -> bool:
    """Whether a tensor's update is measured after it has had `steps`: at first, and then ever less often."""
    return steps % _LONGEST_GAP == 0 or (steps >= _SECOND_LOOK and steps & (steps - 1) == 0)


def judged_rate(now: float, last: float, full: float) -> float:
    """The learning rate at which to measure. `last` is that of the last look, and `full` the schedule's highest.

    A rising rate counts as the full one. A falling one counts only once it has lasted from one look to the next, so
    the end of a schedule, which adds little to the run's update, does not cost memory.
    """
    return max(now, full) if now > last or not last else last


def rounding_error(noise: float, update: float, momentum: float, steps: int) -> float:
    """The error that rounding leaves in many updates, from the mean squares of one step's `noise` and `update`.

    Each step's noise is independent. The updates are taken to be so too, but for what `momentum` carries over.
    """
    faded = momentum ** (steps + 1)
    carried = (1 + momentum) * (1 - faded) / ((1 - momentum) * (1 + faded)) if momentum < 1 else 1.0
    return math.sqrt(noise / (update * carried)) if update else 0.0


def packing_error(first: float, second: float) -> float:
    """What a first moment in 8 bits adds, from Adam's betas. Each rounding of it acts as long as the momentum lasts."""
    # Otherwise it outlasts the second's root, and the ratio of one weight whose gradient has stopped drowns its block.
    return _PACKING_NOISE / math.sqrt(1 - first) if first**2 < second else math.inf

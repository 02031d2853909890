"""When to hold the gradients against fp32 again. It depends on steps and measurements alone, never on a clock."""

from __future__ import annotations

import math

from autoprec.planning.plan import Estimate

# Every so many steps, the layers' outputs are compared with the largest that a check has seen.
WATCH_EVERY = 25
# The share of a healthy run's time that its checks may take. Watching takes less than a further 0.5%.
_SHARE = 0.015
_SOONEST = 10
# fp32's time against stock's, for a plan that has no estimate: about that of a large model.
_UNKNOWN_FP32_COST = 5.0
# An error that has grown by this factor is rising. Less is the difference between two batches.
_RISING = 1.5
# Bounds on the growth of a layer's output that calls for a check.
_GROWTH = (1.5, 4.0)


def usual_interval(estimate: Estimate | None) -> int:
    """The steps between two checks of a healthy run."""
    # A check is a trial and an fp32 pass. That pass also records ranges and may recompute its layers, and an A100
    # is twice as slow in fp32, relative to 16 bits, as the T4 that a rehearsal counts with.
    cost = 2 + 3 * (estimate.fp32_cost if estimate else _UNKNOWN_FP32_COST)
    return math.ceil(cost / _SHARE)


def interval(usual: int, tolerance: float, error: float, earlier: float, steps_since: int) -> int:
    """The steps until the next check, after one that found `error`. The one before it found `earlier`."""
    # Sooner as the error comes near the tolerance.
    steps = usual * min(max(2 * (1 - error / tolerance), 0.25), 1.0)
    if steps_since >= _SOONEST and 0 < earlier * _RISING < error < tolerance:
        # Half of the time that it would take to reach the tolerance, if it went on rising at this rate.
        steps = min(steps, steps_since * math.log(tolerance / error) / math.log(error / earlier) / 2)
    return max(round(steps), _SOONEST)


def alarming_growth(tolerance: float, error: float) -> float:
    """Rounding error grows with the values that are rounded. By this factor, it could reach the tolerance."""
    return min(max(tolerance / error if error else math.inf, _GROWTH[0]), _GROWTH[1])

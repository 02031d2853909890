"""When to hold the gradients against fp32 again.

It depends on steps and on counts of the batch's work, never on a clock, so every rank and every repeat of a run agrees.
"""

from __future__ import annotations

import math

from autoprec.core.plan.plan import Estimate
from autoprec.core.plan.profile import Profile

# Every so many steps, the layers' outputs are compared with the largest that a check has seen.
DRIFT_EVERY = 25
# The share of a healthy run's time that its checks may take. Watching takes the device less than a further 0.5%.
_SHARE = 0.015
_SOONEST = 10
# The host's time in a steady step for each operation of the forward pass, with its backward pass and launches.
_HOST_SECONDS = 50e-6
# Where the host is the bottleneck, a check takes about 50 steps, as each operation passes through Python. Watching
# takes 1% there, so a check is counted twice. `python -m benchmarks.long_run` measures both.
_HOST_PRICE = 100
# fp32's time against stock's, for a plan that has no estimate: about that of a large model.
_UNKNOWN_FP32_COST = 5.0
# An error that has grown by this factor is rising. Less is the difference between two batches.
_RISING = 1.5
# Bounds on the growth of a layer's output that calls for a check.
_GROWTH = (1.5, 4.0)


def check_price(estimate: Estimate | None, profile: Profile, device_seconds: float) -> float:
    """What a check costs, in steady steps. `device_seconds` is the estimated time of a step's kernels."""
    host_seconds = _HOST_SECONDS * sum(module.work.operations for module in profile.values())
    host_share = min(1.0, host_seconds / device_seconds) if device_seconds else 1.0
    return max(_device_price(estimate), _HOST_PRICE * host_share)


def usual_interval(estimate: Estimate | None, price: float = 0.0) -> int:
    """The steps between two checks of a healthy run. `price` is that of `check_price`, once a batch has shown it."""
    return math.ceil((price or _device_price(estimate)) / _SHARE)


def _device_price(estimate: Estimate | None) -> float:
    # A check is a trial and an fp32 pass. That pass also records ranges and may recompute its layers, and an A100
    # is twice as slow in fp32, relative to 16 bits, as the T4 that a rehearsal counts with.
    return 2 + 3 * (estimate.fp32_cost if estimate else _UNKNOWN_FP32_COST)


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

"""What a gradient error is worth paying for. docs/benchmarks.md has the measurement behind these figures."""

from __future__ import annotations

import enum

from autoprec.core.plan.policy import GROSS_ERROR, HEALTHY_BF16

# The share of a step's time that all remedies for an error that is not gross may add between them.
MAX_CHEAP_SLOWDOWN = 0.05


class Action(enum.Enum):
    ACCEPT = enum.auto()
    # Measure the next batch too, since this one may have been unlucky.
    RECHECK = enum.auto()
    CHEAP_SEARCH = enum.auto()
    # If no cheap remedy does, this one step runs in fp32 and the next batch decides.
    CHEAP_SEARCH_ELSE_FP32_STEP = enum.auto()
    FULL_SEARCH = enum.auto()


def action_threshold(target: float, is_plain_bf16: bool) -> float:
    """The error up to which nothing is done, where the user has set no tolerance. A search aims for `target`."""
    return target * HEALTHY_BF16 if is_plain_bf16 else target


def action_for(error: float, earlier: float, target: float, is_plain_bf16: bool) -> Action:
    """What to do about an `error` of the whole gradient. `earlier` is the last batch's if that is unconfirmed, or 0."""
    if error <= action_threshold(target, is_plain_bf16):
        return Action.ACCEPT
    # Where errors are large they also vary much, so it is the two batches' geometric mean that counts.
    if error * earlier > GROSS_ERROR**2:
        return Action.FULL_SEARCH
    if error > GROSS_ERROR:
        return Action.CHEAP_SEARCH_ELSE_FP32_STEP
    return Action.RECHECK if is_plain_bf16 and not earlier else Action.CHEAP_SEARCH

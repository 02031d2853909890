"""What a gradient error is worth paying for. docs/benchmarks.md has the measurement behind these figures."""

from __future__ import annotations

import enum

from autoprec.core.plan.policy import GROSS_ERROR, HEALTHY_BF16

# The share of a step's time that all remedies for a smaller error may add between them.
NEARLY_FREE = 0.05


class Answer(enum.Enum):
    NOTHING = enum.auto()
    # Until the next batch has shown whether this one was unlucky.
    WAIT = enum.auto()
    NEARLY_FREE = enum.auto()
    # The same, and failing that this one step in fp32.
    NEARLY_FREE_OR_WAIT = enum.auto()
    ANY_PRICE = enum.auto()


def harmless(limit: float, is_plain_bf16: bool) -> float:
    """The error up to which nothing is done, where the user has set no tolerance."""
    return limit * HEALTHY_BF16 if is_plain_bf16 else limit


def answer(error: float, earlier: float, limit: float, is_plain_bf16: bool) -> Answer:
    """To an `error` of the whole gradient. `earlier` is one that the last such batch has left unconfirmed, or 0."""
    if error <= harmless(limit, is_plain_bf16):
        return Answer.NOTHING
    # Where errors are large they also vary much, so it is the two batches' geometric mean that counts.
    if error * earlier > GROSS_ERROR**2:
        return Answer.ANY_PRICE
    if error > GROSS_ERROR:
        return Answer.NEARLY_FREE_OR_WAIT
    return Answer.WAIT if is_plain_bf16 and not earlier else Answer.NEARLY_FREE

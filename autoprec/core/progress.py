"""The record of a run: how each step ended, and the counters that follow from that."""

from __future__ import annotations

import dataclasses
import math

_PATIENCE = 20
# The steps that are measured after a steady one has failed.
_DOUBT, _LONGEST_DOUBT = 8, 256


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one optimizer step ended. Every log and counter is made from this."""

    applied: bool
    # The mean over ranks, in which a dropped batch counts as an average one. NaN if the step was skipped.
    loss: float
    # Why the step was skipped, had nothing to learn from, or had to run in fp32.
    cause: str | None = None
    # Whether a pass was repeated or dropped, so that the losses which the front end saw are not the step's.
    replayed: bool = False
    # Against fp32, if this step was verified.
    gradient_error: float | None = None
    update_error: float | None = None


@dataclasses.dataclass(frozen=True)
class Tally:
    """Sums over a session's outcomes. The difference of two covers the steps between them."""

    steps: int = 0
    # Those that were applied, and had something to learn from.
    applied: int = 0
    # Steps that were applied with no replay.
    plain: int = 0
    loss: float = 0.0
    verified: int = 0
    # What the last of the verified steps found.
    gradient_error: float | None = None
    # The same for checks of the update.
    updates_verified: int = 0
    update_error: float | None = None

    def with_step(self, outcome: Outcome) -> Tally:
        is_empty = outcome.cause is not None and math.isnan(outcome.loss)
        applied, error = outcome.applied and not is_empty, outcome.gradient_error
        return Tally(
            self.steps + 1,
            self.applied + applied,
            self.plain + (applied and not outcome.replayed),
            self.loss + (outcome.loss if applied else 0.0),
            self.verified + (error is not None),
            self.gradient_error if error is None else error,
            self.updates_verified + (outcome.update_error is not None),
            self.update_error if outcome.update_error is None else outcome.update_error,
        )

    def since(self, earlier: Tally) -> Tally:
        names = ("steps", "applied", "plain", "loss", "verified", "updates_verified")
        sums = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        return Tally(
            **sums,
            gradient_error=self.gradient_error if sums["verified"] else None,
            update_error=self.update_error if sums["updates_verified"] else None,
        )


@dataclasses.dataclass
class Progress:
    """How far a run has come. A checkpoint holds it, so that a resumed run decides alike.

    A field that an older checkpoint lacks takes its default.
    """

    steps: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0
    plan_changes: int = 0
    warmup_left: int = 0
    # Whether any batch has been profiled, and whether the loss scale comes from a measurement.
    profiled: bool = False
    calibrated: bool = False
    trials_used: int = 0
    # The gradient errors that were measured under the present plan.
    errors: list[float] = dataclasses.field(default_factory=list)
    # The error that a search has had to leave above the tolerance, or 0.
    out_of_reach: float = 0.0
    # The errors that one batch has shown, of the "whole" gradient or a "part", until the next confirms them or not.
    unconfirmed: dict[str, float] = dataclasses.field(default_factory=dict)
    # The values of `steps` at the next check against fp32 (0 if none is scheduled) and at the last one.
    next_check: int = 0
    last_check: int = 0
    # What a check costs, in steady steps. 0 until a batch has shown it.
    check_price: float = 0.0
    # What the last one found, and whether it could not be made.
    last_error: float = 0.0
    cannot_check: bool = False
    # The largest magnitude in the weights that are vectors, at that check. 0 before the first.
    offset: float = 0.0
    # The last step that an overflow has cost, or whose replay needed less than half the loss scale.
    last_fault: int = -1
    # How many more steps check each batch before `backward` returns, and the last step that gave reason to.
    steps_in_doubt: int = 0
    last_doubt: int = -1
    # The error of the worst part at the last check, or the one that a search has had to leave above the limit.
    part_error: float = 0.0
    # The largest sizes of the inputs that have been checked, or that a run without warm-up has begun with.
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    # Whether the run must do without a loss scale: it did not ask for fp16, and its backward pass has the user's code.
    unscaled: bool = False
    # Whether the audit has found that gradients reach the optimizer, with no repair that would be needed again.
    passed_audit: bool = False

    @property
    def has_just_overflowed(self) -> bool:
        return 0 <= self.last_fault == self.steps - 1

    def renumber(self, steps: int) -> None:
        """Take over a front end's count of steps, as when a Trainer trains again from 0. The schedule moves along."""
        shift, self.steps = steps - self.steps, steps
        self.next_check = max(self.next_check + shift, 1) if self.next_check else 0
        self.last_check += shift
        self.last_fault, self.last_doubt = (-1, -1) if shift else (self.last_fault, self.last_doubt)

    def has_failed(self, most: int | str) -> bool:
        """Whether so many steps in a row have failed that the run stops. `most` is `max_consecutive_skips`."""
        if isinstance(most, int):
            return self.consecutive_skips >= most
        # A run that has been learning may come to better batches, and one that has diverged may be part of a search.
        return self.consecutive_skips == self.steps >= _PATIENCE

    def doubt(self) -> None:
        """A fault that comes back now and then is waited for twice as long as it took last time."""
        gap = self.steps - self.last_doubt if self.last_doubt >= 0 else 0
        self.steps_in_doubt = max(self.steps_in_doubt, _DOUBT, 2 * gap if 2 * gap <= _LONGEST_DOUBT else 0)
        self.last_doubt = self.steps

    def count(self, outcome: Outcome) -> None:
        self.steps += 1
        self.steps_in_doubt = max(self.steps_in_doubt - 1, 0)
        self.skipped_steps += not outcome.applied
        self.consecutive_skips = self.consecutive_skips + 1 if outcome.cause else 0

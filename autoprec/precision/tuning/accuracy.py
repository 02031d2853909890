"""`Accuracy`: what is done about one batch's gradient error. It finds a plan, and leaves adopting it to the tuner."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator

from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import percent
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import GROSS_ERROR, Policy
from autoprec.core.plan.profile import Profile
from autoprec.core.progress import Progress
from autoprec.precision.planning import budget
from autoprec.precision.planning.budget import Answer
from autoprec.precision.planning.parts import part_limit
from autoprec.precision.tuning import announcements
from autoprec.precision.tuning.trials import ISOLATING_TRIALS, Fit, Trials

# Trials for one search, and for all searches of a warm-up.
_SEARCH_TRIALS = 11
_ALL_TRIALS = 20
# Under a tolerance that the user has set, an error above this multiple of it is no erratic batch.
_OUTLIER = 1.25
# An error that a search has had to leave starts another only once it has grown by this factor.
_BEYOND_DOUBT = 2


class Unrepeatable(Exception):
    """Two fp32 passes over the batch disagree, so no search could tell a remedy from luck."""


@dataclasses.dataclass
class Accuracy:
    config: AutoPrecConfig
    progress: Progress
    journal: Journal
    trials: Trials
    # Whether the batch is unlike all that were measured before, so that they say nothing about it.
    is_new: bool
    # Whether it has a gross error that no second batch has confirmed yet.
    is_unconfirmed: bool = False

    def improved(self, fit: Fit, tolerance: float) -> Fit:
        """`fit` with the remedies that its error, or that of a part, is worth."""
        fit = self._for_the_whole(fit, tolerance)
        # Where the whole is out of reach, so are its parts.
        if self.is_unconfirmed or (fit.error > tolerance and self.progress.out_of_reach):
            return fit
        return self._for_the_parts(fit, part_limit(tolerance))

    def _for_the_whole(self, fit: Fit, tolerance: float) -> Fit:
        progress, error, answer = self.progress, fit.error, self._answer(fit, tolerance)
        if answer is Answer.WAIT:
            self._suspect("whole", error)
        if answer in (Answer.NOTHING, Answer.WAIT):
            return fit
        if (noise := self.trials.noise[0]) > min(tolerance, error) / 2:
            raise Unrepeatable(noise)
        is_in_warm_up = progress.warmup_left and not self.is_new
        trials = min(_SEARCH_TRIALS, _ALL_TRIALS - progress.trials_used) if is_in_warm_up else _SEARCH_TRIALS
        most = math.inf if answer is Answer.ANY_PRICE else budget.NEARLY_FREE
        finding = f"the gradient error against fp32 is {percent(error)}, and the aim is {percent(tolerance)}"
        with self._searching(finding, error, trials) as count:
            found = self.trials.within_tolerance(fit, tolerance, trials, count, most=most)
        if found.error > tolerance and answer is Answer.NEARLY_FREE_OR_WAIT:
            self._suspect("whole", error)
            self.is_unconfirmed = True
            return fit
        progress.out_of_reach = found.error if found.error > tolerance else 0.0
        if progress.out_of_reach and not progress.warmup_left:
            announcements.warn_inexact(self.journal, found.error, self.config)
        return found

    def _answer(self, fit: Fit, tolerance: float) -> Answer:
        progress, error, earlier = self.progress, fit.error, self._suspected("whole")
        # A further search would meet the same limit as one that has failed, unless that was the budget.
        was_budget = not self.config.demands_tolerance and progress.out_of_reach <= GROSS_ERROR < error
        is_spent = progress.warmup_left and not self.is_new and progress.trials_used >= _ALL_TRIALS
        if is_spent or error <= max(tolerance, 0.0 if was_budget else _BEYOND_DOUBT * progress.out_of_reach):
            return Answer.NOTHING
        if not self.config.demands_tolerance:
            return budget.answer(error, earlier, tolerance, is_plain_bf16(fit.plan))
        # One batch can be erratic, so an error a little above the tolerance has to show itself again.
        if self.is_new or not progress.warmup_left:
            is_sure = self.is_new or error > tolerance * _BEYOND_DOUBT or progress.last_error > tolerance
        else:
            is_sensitive = is_erratic(fit.plan, progress, self.trials.profile)
            is_sure = max(statistics.median_low([*progress.errors, error]), is_sensitive * error / _OUTLIER) > tolerance
        return Answer.ANY_PRICE if is_sure else Answer.NOTHING

    def _for_the_parts(self, fit: Fit, limit: float) -> Fit:
        progress, trials, earlier = self.progress, self.trials, self._suspected("part")
        harmless = limit if self.config.demands_tolerance else budget.harmless(limit, is_plain_bf16(fit.plan))
        part = trials.worst_part(fit, harmless)
        if limit < part.error <= _BEYOND_DOUBT * progress.part_error and progress.part_error > harmless:
            return fit
        if part.error > harmless and not (earlier or self.config.demands_tolerance):
            self._suspect("part", part.error)
            self.is_unconfirmed = True
            return fit
        if part.error > harmless:
            before, finding = fit.plan.entries, f"the gradient of {part.name} is {percent(part.error)} off"
            with self._searching(f"{finding}, and the limit is {percent(limit)}", part.error, _SEARCH_TRIALS) as count:
                fit = trials.parts_within(fit, limit, _SEARCH_TRIALS, count)
            entries = (
                one
                if one in before or one.cause != "accuracy"
                else dataclasses.replace(one, reason=f"{one.reason} in {part.name}")
                for one in fit.plan.entries
            )
            fit = dataclasses.replace(fit, plan=fit.plan.with_entries(entries))
            if (part := trials.worst_part(fit, limit)).error > limit:
                announcements.warn_of_part(self.journal, part.name, part.error, limit)
        progress.part_error = part.error
        return fit

    def _suspected(self, what: str) -> float:
        """Takes the error that this batch is to confirm. A short batch neither confirms nor clears a long one's."""
        return self.progress.unconfirmed.pop(f"{what}, long" if self.is_new else what, 0.0)

    def _suspect(self, what: str, error: float) -> None:
        self.progress.unconfirmed[f"{what}, long" if self.is_new else what] = min(error, 1e6)

    @contextlib.contextmanager
    def _searching(self, finding: str, error: float, trials: int) -> Iterator[Callable[[float], None]]:
        """Announces a search, and gives the function that counts its trials."""
        progress = self.progress
        when = "" if progress.warmup_left else f"step {self.journal.step}: "
        self.journal.note("search", f"{when}{finding}. Looking for the modules to widen.", error=error)
        with self.journal.progress("searching", trials) as bar:

            def count(error: float) -> None:
                progress.trials_used += 1
                bar.total = trials + ISOLATING_TRIALS * (bar.n >= trials)
                bar.set_postfix_str(f"error {percent(error)}", refresh=False)
                bar.update()

            yield count
        progress.errors = []


def is_plain_bf16(plan: Plan) -> bool:
    """Whether `plan` is bf16 as it comes, with no remedy for its accuracy."""
    return plan.fast is Policy.BF16 and all(entry.cause != "accuracy" for entry in plan.entries)


def is_erratic(plan: Plan, progress: Progress, profile: Profile) -> bool:
    """Whether one good batch says little about the next: after a search, or where attention overflowed.

    Such scores make the softmax a hard maximum. Its gradient comes from the rare near ties, which any rounding
    upstream can flip.
    """
    wide = [profile[entry.module] for entry in plan.entries if entry.cause == "overflow" and entry.module in profile]
    return bool(progress.trials_used) or any(module.flops and not module.leaf for module in wide)

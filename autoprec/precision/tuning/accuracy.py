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
from autoprec.precision.planning.budget import Action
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
        earlier_whole, earlier_part = self._pop_unconfirmed("whole"), self._pop_unconfirmed("part")
        fit = self._for_the_whole(fit, tolerance, earlier_whole)
        # Where no price buys a sound whole, none buys sound parts.
        is_hopeless = fit.error > tolerance and self.progress.out_of_reach and not self._last_search_was_cheap
        if self.is_unconfirmed or is_hopeless:
            return fit
        # The parts' limit is a multiple of the whole's, which may have been given up as not worth its price.
        accepted = min(fit.error, GROSS_ERROR) if self.progress.out_of_reach else 0.0
        return self._for_the_parts(fit, part_limit(max(tolerance, accepted)), earlier_part)

    @property
    def _last_search_was_cheap(self) -> bool:
        """Whether the error that it has left may be one that was not worth curing."""
        return not self.config.demands_tolerance and self.progress.out_of_reach <= GROSS_ERROR

    def _for_the_whole(self, fit: Fit, tolerance: float, earlier: float) -> Fit:
        progress, error, action = self.progress, fit.error, self._action(fit, tolerance, earlier)
        if action is Action.RECHECK:
            self._store_unconfirmed("whole", error)
        if action in (Action.ACCEPT, Action.RECHECK):
            return fit
        if (noise := self.trials.repeat_error) > min(tolerance, error) / 2:
            raise Unrepeatable(noise)
        max_trials = self._max_trials(error)
        max_slowdown = math.inf if action is Action.FULL_SEARCH else budget.MAX_CHEAP_SLOWDOWN
        finding = f"the gradient error against fp32 is {percent(error)}, and the aim is {percent(tolerance)}"
        with self._searching(finding, error, max_trials) as count:
            found = self.trials.within_tolerance(fit, tolerance, max_trials, count, max_slowdown=max_slowdown)
        if found.error > tolerance and action is Action.CHEAP_SEARCH_ELSE_FP32_STEP:
            self._store_unconfirmed("whole", error)
            self.is_unconfirmed = True
            return fit
        progress.out_of_reach = found.error if found.error > tolerance else 0.0
        if progress.out_of_reach and not progress.warmup_left:
            announcements.warn_inexact(self.journal, found.error, self.config)
        return found

    def _max_trials(self, error: float) -> int:
        """The searches of a warm-up share their trials, but cheap ones must not use up those for a gross error."""
        is_gross = error > GROSS_ERROR and not self.config.demands_tolerance
        if self.is_new or is_gross or not self.progress.warmup_left:
            return _SEARCH_TRIALS
        return min(_SEARCH_TRIALS, _ALL_TRIALS - self.progress.trials_used)

    def _action(self, fit: Fit, tolerance: float, earlier: float) -> Action:
        progress, error = self.progress, fit.error
        if error <= tolerance or self._max_trials(error) <= 0:
            return Action.ACCEPT
        # A further search would meet the same limit as one that has failed, unless it may spend more.
        may_spend_more = self._last_search_was_cheap and error > GROSS_ERROR
        if error <= _BEYOND_DOUBT * progress.out_of_reach and not may_spend_more:
            return Action.ACCEPT
        if not self.config.demands_tolerance:
            return budget.action_for(error, earlier, tolerance, is_plain_bf16(fit.plan))
        # One batch can be erratic, so an error a little above the tolerance has to show itself again.
        if self.is_new or not progress.warmup_left:
            is_sure = self.is_new or error > tolerance * _BEYOND_DOUBT or progress.last_error > tolerance
        else:
            is_outlier = error > _OUTLIER * tolerance and is_erratic(fit.plan, progress, self.trials.profile)
            is_sure = is_outlier or statistics.median_low([*progress.errors, error]) > tolerance
        return Action.FULL_SEARCH if is_sure else Action.ACCEPT

    def _for_the_parts(self, fit: Fit, limit: float, earlier: float) -> Fit:
        progress, trials = self.progress, self.trials
        harmless = limit if self.config.demands_tolerance else budget.action_threshold(limit, is_plain_bf16(fit.plan))
        part = trials.worst_part(fit, harmless)
        if limit < part.error <= _BEYOND_DOUBT * progress.part_error and progress.part_error > harmless:
            return fit
        if part.error > harmless and not (earlier or self.config.demands_tolerance):
            self._store_unconfirmed("part", part.error)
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

    def _pop_unconfirmed(self, what: str) -> float:
        """Takes the error that this batch is to confirm. A short batch neither confirms nor clears a long one's."""
        return self.progress.unconfirmed.pop(f"{what}, long" if self.is_new else what, 0.0)

    def _store_unconfirmed(self, what: str, error: float) -> None:
        self.progress.unconfirmed[f"{what}, long" if self.is_new else what] = min(error, 1e6)

    @contextlib.contextmanager
    def _searching(self, finding: str, error: float, max_trials: int) -> Iterator[Callable[[float], None]]:
        """Announces a search, and gives the function that counts its trials."""
        progress = self.progress
        when = "" if progress.warmup_left else f"step {self.journal.step}: "
        self.journal.note("search", f"{when}{finding}. Looking for the modules to widen.", error=error)
        with self.journal.progress("searching", max_trials) as bar:

            def count(error: float) -> None:
                progress.trials_used += 1
                bar.total = max_trials + ISOLATING_TRIALS * (bar.n >= max_trials)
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

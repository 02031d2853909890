"""Fitting the plan and the loss scale to a batch: profile, plan, verify."""

from __future__ import annotations

import dataclasses
import math
import statistics

from autoprec.config import AutoPrecConfig
from autoprec.planning.plan import Plan, describe, percent
from autoprec.planning.planner import Planner, with_ranges
from autoprec.planning.policy import EVERYWHERE
from autoprec.planning.profile import Profile
from autoprec.planning.scale import first_scale, fitting_scale
from autoprec.profiling.probe import Batch, Prober, Reference
from autoprec.session.journal import Journal
from autoprec.session.loss_scale import LossScale
from autoprec.session.progress import Progress
from autoprec.session.trials import Fit, Trials

# Trials for one search, and for all searches of a run.
_SEARCH_TRIALS = 11
_ALL_TRIALS = 20
# Multiples of the tolerance: an error above the first is no erratic batch, and one below the second is safe.
_OUTLIER = 1.25
_COMFORTABLE = 0.25


class Tuner:
    """Holds the plan, and is the only one to change it."""

    def __init__(
        self, plan: Plan, config: AutoPrecConfig, planner: Planner, scaler: LossScale, journal: Journal
    ) -> None:
        self.plan = plan
        self.progress = Progress()
        # Whether this rank has widened its plan alone, as in an evaluation that only it ran.
        self.diverged = False
        self._config, self._planner, self._scaler, self._journal = config, planner, scaler, journal

    def warm_up(self, prober: Prober, batch: Batch, reference: Reference, true_loss: bool) -> None:
        """`true_loss` is False for a stand-in, whose gradients say nothing about the scale of the real ones."""
        first, scale = not self.progress.calibrated, self._scaler.get_scale()
        if self._scaler.scaling and not true_loss:
            scale = first_scale(self.plan, reference.profile, self._planner)[1]
        if first or not self._already_fits(prober, batch, reference.profile):
            fit = self.fit(prober, batch, reference, scale, calibrate=first)
            if fit.obstacle is not None:
                raise self._journal.stop(f"this model cannot train in {self.plan.dtype} as set up: {fit.obstacle}")
            if self._config.tolerance is not None:
                fit = self._verify(prober, batch, reference, fit, self._config.tolerance)
            scale = fit.scale
        if true_loss:
            self.set_scale(fitting_scale(self.plan, reference.profile, scale, self._planner.headroom))

    def set_scale(self, scale: float) -> None:
        """Set a scale that has been measured. The plan keeps warm-up's."""
        self._scaler.set_scale(scale)
        if not self.progress.warmup_left:
            return
        if not self.progress.calibrated:
            self._scaler.calibrate(scale)
        self.progress.calibrated = True
        self.plan = dataclasses.replace(self.plan, loss_scale=scale if self._scaler.scaling else None)

    def fit(self, prober: Prober, batch: Batch, reference: Reference, scale: float, calibrate: bool) -> Fit:
        """Widen the plan until `batch` is within range, and find a scale for it: at most `scale`, unless
        this is the batch to `calibrate` on."""
        fit = Trials(prober, batch, reference, self._planner).within_range(self.plan, scale, calibrate)
        self.progress.profiled = True
        self.adopt(prober, fit.plan)
        return fit

    def repair(self, prober: Prober, batch: Batch, reference: Reference) -> Fit:
        """For a batch that has failed. Only a forward overflow widens the plan."""
        profile, scale = reference.profile, self._scaler.get_scale()
        if not prober.faults(batch, profile, self.plan.policies):
            headroom = self._planner.headroom
            return Fit(self.plan, fitting_scale(self.plan, profile, scale, headroom) if self._scaler.scaling else scale)
        before = self.plan.policies
        fit = self.fit(prober, batch, reference, scale, calibrate=False)
        if self.plan.policies == before and fit.obstacle is None:
            # It overflows only under its dropout masks, which `fit` leaves out.
            faults = prober.faults(batch, profile, before)
            self.adopt(prober, self._planner.cover_faults(self.plan, profile, faults))
        return fit

    def adopt(self, prober: Prober, plan: Plan) -> None:
        """Put `plan` in force. After warm-up, say what it adds."""
        before = self.plan.policies
        added = [entry for entry in plan.entries if entry.policy is not before.get(entry.module)]
        self.plan = plan
        prober.models.apply(plan.policies)
        if not added:
            return
        self.diverged |= not prober.ranks.together
        self.progress.errors = []
        # Warm-up ends by showing the whole plan.
        if not self.progress.warmup_left:
            self.progress.plan_changes += 1
            lines = "".join(f"\n  {line}" for line in describe(added))
            modules = [entry.module for entry in added]
            self._journal.note("plan_change", f"step {self._journal.step}: widened{lines}", modules=modules)
            self._journal.save_plan(plan)

    def join(self, prober: Prober) -> None:
        """Give every rank the widest of their plans."""
        first, *others = prober.ranks.gather(self.plan)
        self.adopt(prober, first.widened(entry for plan in others for entry in plan.entries))
        self.diverged = False

    def _already_fits(self, prober: Prober, batch: Batch, profile: Profile) -> bool:
        """Spares a later batch its trial, if the plan was far within tolerance and the ranges are covered."""
        tolerance, errors = self._config.tolerance, self.progress.errors
        worst = max(errors, default=math.inf)
        if tolerance is not None and (worst > tolerance * _COMFORTABLE or self._is_sensitive(profile)):
            return False
        plan = self._planner.cover_products(self.plan, profile)
        known = {layer.module for layer in plan.layers}
        if plan.policies != self.plan.policies or any(m.flops and name not in known for name, m in profile.items()):
            return False
        if self._planner.has_hot_operations(profile):
            in_fp16 = prober.sites_in_fp16(batch, plan.policies)
            if self._planner.cover_operations(plan, profile, in_fp16) != plan:
                return False
        self.plan = with_ranges(plan, profile)
        return True

    def _is_sensitive(self, profile: Profile) -> bool:
        """Whether one good batch says little about the next: after a search, or where attention overflowed.

        Such scores make the softmax a hard maximum. Its gradient comes from the rare near ties, which any
        rounding upstream can flip.
        """
        wide = [profile[e.module] for e in self.plan.entries if e.cause == "overflow" and e.module in profile]
        return bool(self.progress.trials_used) or any(module.flops and not module.leaf for module in wide)

    def _verify(self, prober: Prober, batch: Batch, reference: Reference, fit: Fit, tolerance: float) -> Fit:
        """Judge the error of `fit`, and search if it is too large. Returns how the batch fares in the end."""
        progress = self.progress
        errors = [*progress.errors, fit.error]
        # One batch can be erratic, so the median decides, unless the model has shown itself to be sensitive.
        sensitive = self._is_sensitive(reference.profile)
        judged = max(statistics.median_low(errors), fit.error / _OUTLIER if sensitive else 0.0)
        if min(judged, fit.error) > tolerance and progress.trials_used < _ALL_TRIALS:
            fit = self._search(prober, batch, reference, fit, tolerance)
            errors = [fit.error]
        progress.errors = errors
        self.plan = dataclasses.replace(self.plan, gradient_error=statistics.median(errors))
        return fit

    def _search(self, prober: Prober, batch: Batch, reference: Reference, fit: Fit, tolerance: float) -> Fit:
        progress = self.progress
        budget = min(_SEARCH_TRIALS, _ALL_TRIALS - progress.trials_used)
        self._journal.note(
            "search",
            f"the gradient error against fp32 is {percent(fit.error)}, and the tolerance is "
            f"{percent(tolerance)}. Looking for the modules to widen, in at most {budget} trials.",
            error=fit.error,
        )
        with self._journal.progress("searching", budget) as bar:

            def on_trial(error: float) -> None:
                progress.trials_used += 1
                bar.set_postfix_str(f"error {percent(error)}", refresh=False)
                bar.update()

            fit = Trials(prober, batch, reference, self._planner).within_tolerance(fit, tolerance, budget, on_trial)
        if fit.plan.fast is not self.plan.fast:
            self._go_over_to_fp16(fit)
        self.adopt(prober, fit.plan)
        if fit.error > tolerance:
            # Further searches would meet the same limit.
            progress.trials_used = _ALL_TRIALS
        return fit

    def _go_over_to_fp16(self, fit: Fit) -> None:
        self._scaler.scaling = True
        self._scaler.calibrate(fit.scale)
        # That scale may be a stand-in loss's, so warm-up measures it again.
        if self.progress.warmup_left:
            self.progress.calibrated = False
        reason = next(entry.reason for entry in fit.plan.entries if entry.module == EVERYWHERE)
        self._journal.note(
            "format",
            f"{reason}. The run goes on in fp16 with a loss scale, which has three more bits at the same speed.",
        )

    def close_measured_step(self) -> None:
        if self.progress.warmup_left:
            self.progress.warmup_left -= 1
            if not self.progress.warmup_left:
                self.show_plan()

    def show_plan(self) -> None:
        """Print and save the plan, and warn if it is inexact or slow."""
        error, tolerance = self.plan.gradient_error, self._config.tolerance
        self._journal.note("plan", str(self.plan), gradient_error=error, share_16bit=self.plan.share_16bit)
        self._journal.save_plan(self.plan)
        if error is not None and tolerance is not None and error > tolerance:
            self._journal.warn(
                "inexact",
                f"the search could not reach the tolerance of {percent(tolerance)}: the gradient error is "
                f"{percent(error)}. Training goes on with the best plan found. Widen more modules through "
                "`overrides`, or set dtype to fp32.",
                error=error,
            )
        if self.plan.estimate and self.plan.estimate.fp32_is_as_fast:
            self._journal.warn(
                "slow",
                f"fp32 would be about as fast as this plan. The {self.plan.estimate}. "
                "If memory allows, set dtype to fp32.",
            )

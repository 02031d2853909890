"""Fitting the plan and the loss scale to a batch: profile, plan, verify."""

from __future__ import annotations

import dataclasses
import math
import statistics

import torch

from autoprec.config import AutoPrecConfig
from autoprec.errors import name_some
from autoprec.planning.plan import Plan, describe, number, percent
from autoprec.planning.planner import Planner, with_ranges
from autoprec.planning.policy import Policy
from autoprec.planning.profile import Profile
from autoprec.planning.scale import MIN_SCALE, SCALE_STEP, first_scale, fitting_scale
from autoprec.planning.search import Search
from autoprec.profiling.probe import Batch, Prober, Reference
from autoprec.session.journal import Journal
from autoprec.session.loss_scale import LossScale
from autoprec.session.progress import Progress

# Each round widens at least one module or lowers the scale. Real models settle in three or fewer.
_ROUNDS = 12
# Trials for one search, and for all searches of a run.
_SEARCH_TRIALS = 11
_ALL_TRIALS = 20
# Multiples of the tolerance: an error above the first is no erratic batch, and one below the second is safe.
_OUTLIER = 1.25
_COMFORTABLE = 0.25


@dataclasses.dataclass(frozen=True)
class Fit:
    scale: float
    error: float = math.inf
    # Why the batch still overflows, if it does.
    obstacle: str | None = None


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
                self._verify(prober, batch, reference, fit, self._config.tolerance)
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
        planner, profile = self._planner, reference.profile
        plan = planner.cover_products(self.plan, profile)
        # Only once: a LoRA matrix passes through tiny values on its way from zero.
        if calibrate:
            plan = planner.cover_underflow(plan, profile)
        if self._scaler.scaling and calibrate:
            plan, scale = first_scale(plan, profile, planner)
        obstacle: str | None = "no plan that was tried keeps its values finite. Train in fp32."
        error = math.inf
        for _ in range(_ROUNDS):
            if self._scaler.scaling:
                scale = fitting_scale(plan, profile, scale, planner.headroom)
            trial = prober.trial(batch, reference, plan.policies, scale, traced=True)
            wider = planner.cover_operations(plan, profile, trial.in_fp16)
            if wider == plan and trial.finite:
                error, obstacle = trial.error, None
                break
            if wider == plan:
                faults = prober.faults(batch, profile, plan.policies)
                wider = planner.cover_faults(plan, profile, faults)
                if wider == plan and faults:
                    obstacle = _obstacle(plan, [name for name, _ in faults])
                    break
                if not faults and not (self._scaler.scaling and scale > MIN_SCALE):
                    break
                scale = scale if faults else max(scale / SCALE_STEP, MIN_SCALE)
            plan = wider
        self.progress.profiled = True
        self.adopt(prober, with_ranges(plan, profile))
        return Fit(scale, error, obstacle)

    def repair(self, prober: Prober, batch: Batch, reference: Reference) -> Fit:
        """For a batch that has failed. Only a forward overflow widens the plan."""
        profile, scale = reference.profile, self._scaler.get_scale()
        if not prober.faults(batch, profile, self.plan.policies):
            headroom = self._planner.headroom
            return Fit(fitting_scale(self.plan, profile, scale, headroom) if self._scaler.scaling else scale)
        before = self.plan.policies
        fit = self.fit(prober, batch, reference, scale, calibrate=False)
        if self.plan.policies == before and fit.obstacle is None:
            # It overflows only under its dropout masks, which `fit` leaves out.
            faults = prober.faults(batch, profile, before)
            self.adopt(prober, self._planner.cover_faults(self.plan, profile, faults))
        return fit

    def adopt(self, prober: Prober, plan: Plan) -> None:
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

    def _verify(self, prober: Prober, batch: Batch, reference: Reference, fit: Fit, tolerance: float) -> None:
        progress = self.progress
        errors = [*progress.errors, fit.error]
        # One batch can be erratic, so the median decides, unless the model has shown itself to be sensitive.
        sensitive = self._is_sensitive(reference.profile)
        judged = max(statistics.median_low(errors), fit.error / _OUTLIER if sensitive else 0.0)
        if min(judged, fit.error) > tolerance and progress.trials_used < _ALL_TRIALS:
            errors = [self._search(prober, batch, reference, fit, tolerance)]
        progress.errors = errors
        self.plan = dataclasses.replace(self.plan, gradient_error=statistics.median(errors))

    def _search(self, prober: Prober, batch: Batch, reference: Reference, fit: Fit, tolerance: float) -> float:
        progress = self.progress
        budget = min(_SEARCH_TRIALS, _ALL_TRIALS - progress.trials_used)
        self._journal.note(
            "search",
            f"the gradient error against fp32 is {percent(fit.error)}, and the tolerance is "
            f"{percent(tolerance)}. Looking for the modules to widen, in at most {budget} trials.",
            error=fit.error,
        )
        profile = prober.reference(batch, sensitivity=True).profile
        with self._journal.progress("searching", budget) as bar:

            def measure(plan: Plan) -> float:
                try:
                    error = prober.trial(batch, reference, plan.policies, fit.scale, traced=False).error
                except torch.OutOfMemoryError:
                    # Such a plan could not train either. Other ranks, though, would be left waiting.
                    if prober.ranks.size > 1:
                        raise
                    error = math.inf
                progress.trials_used += 1
                bar.set_postfix_str(f"error {percent(error)}", refresh=False)
                bar.update()
                return error

            plan, error = Search(self.plan, profile, measure, budget).run(fit.error, tolerance)
        self.adopt(prober, with_ranges(plan, profile))
        if error > tolerance:
            # Further searches would meet the same limit.
            progress.trials_used = _ALL_TRIALS
        return error

    def close_measured_step(self) -> None:
        if self.progress.warmup_left:
            self.progress.warmup_left -= 1
            if not self.progress.warmup_left:
                self.show_plan()

    def show_plan(self) -> None:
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


def _obstacle(plan: Plan, modules: list[str]) -> str:
    pinned = {entry.module: entry for entry in plan.entries if entry.cause == "override"}
    for name in modules:
        if name in pinned and pinned[name].policy is not Policy.FP32:
            return (
                f"{name or 'the model'} overflows {pinned[name].policy}, where the {pinned[name].reason} "
                f"keeps it (fp16 ends at {number(65504)}). Remove that override, or set it to fp32."
            )
    return f"{name_some(list(dict.fromkeys(modules)))} overflow under every policy. Train in fp32."

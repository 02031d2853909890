"""Fitting the plan and the loss scale to a batch: profile, plan, verify."""

from __future__ import annotations

import dataclasses
import logging
import math
import statistics
from typing import Any

from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import percent
from autoprec.core.journal import Journal
from autoprec.core.layers import linear_kind
from autoprec.core.own_errors import raise_if_own
from autoprec.core.plan.plan import Entry, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.plan.profile import Profile
from autoprec.core.progress import Progress
from autoprec.precision.planning.budget import action_threshold
from autoprec.precision.planning.loss_scale import LossScale
from autoprec.precision.planning.parts import part_limit
from autoprec.precision.planning.planner import Planner, with_ranges
from autoprec.precision.planning.scale import first_scale, fitting_scale, without_scale
from autoprec.precision.planning.schedule import DRIFT_EVERY, check_price
from autoprec.precision.planning.stationary import gradients_vanish
from autoprec.precision.profiling.probe import Batch, Prober, Reference
from autoprec.precision.profiling.ties import entries_for_ties
from autoprec.precision.regions.auxiliary import AuxiliaryModel
from autoprec.precision.tuning import announcements, causes
from autoprec.precision.tuning.accuracy import Accuracy, Unrepeatable, is_erratic, is_plain_bf16
from autoprec.precision.tuning.fusing import with_fusions, with_timing
from autoprec.precision.tuning.shortcuts import with_shortcuts
from autoprec.precision.tuning.trials import Fit, Trials
from autoprec.speedups.compiling import REPAYING_SECONDS

# Multiples of the error that is allowed. Under the first, one batch leaves no doubt about the next.
_COMFORTABLE = 0.25
# Up to the second a model that needs no entry counts as healthy, and up to the third its worst part does.
_HEALTHY, _HEALTHY_PART = 0.5, 0.75
_ERRORS_KEPT = 8
# Where fp32's gradient is only rounding noise, that of any other pass is at least this far off.
_WHOLLY_OFF = 0.9
# A scale that lies this far under the one that a profile suggests is raised.
_FAR_TOO_LOW = 32


@dataclasses.dataclass(frozen=True)
class Verification:
    """What holding one batch against fp32 has shown."""

    # The gradient error, if one was measured. With `unverified` it is not that of the run's own gradients.
    error: float | None = None
    unverified: str | None = None
    # Whether the batch has told nothing, so that another must be measured in its place.
    postponed: bool = False
    # Whether the passes could not be run.
    failed: bool = False
    # Whether the gradient is exactly zero in fp32.
    is_zero: bool = False
    # Whether its error is gross, and waits for a second batch.
    is_unconfirmed: bool = False


class Tuner:
    """Holds the plan. Nothing else changes it."""

    def __init__(
        self, plan: Plan, config: AutoPrecConfig, planner: Planner, scaler: LossScale, journal: Journal
    ) -> None:
        self._plan = plan
        self.progress = Progress()
        self._for_this_step: dict[str, Policy] = {}
        # Whether this rank has widened its plan alone, as in an evaluation that only it ran.
        self.diverged = False
        # How many batches the run is yet to train on, as of its start. 0 if that is not known.
        self.planned_batches = 0
        self._config, self._planner, self._scaler, self._journal = config, planner, scaler, journal

    @property
    def plan(self) -> Plan:
        return self._plan

    def replace_plan(self, plan: Plan) -> None:
        """With a saved one, or the same one under other names. The caller puts it in force."""
        self._plan = plan
        self._scaler.scaling = plan.needs_scale and not self.progress.unscaled

    def note(self, **findings: Any) -> None:
        """Put in the plan what describes the run and changes nothing in it, such as its measured time."""
        self._plan = dataclasses.replace(self._plan, **findings)

    def verify(
        self, prober: Prober, batch: Batch, reference: Reference, caveat: str | None = None, is_new: bool = False
    ) -> Verification:
        """Compare `batch` with fp32, at any step, and widen the plan until it is within range and tolerance.

        With a `caveat`, a part of the batch stays in 16 bits in the reference, and the plan claims nothing. Earlier
        batches say nothing about one that `is_new`, and the next may not be like it, so it decides alone.
        """
        progress, profile, tolerance = self.progress, reference.profile, self._config.target_error
        if not reference.has_gradient:
            if not progress.profiled:
                self.fit(prober, batch, reference, 1.0, calibrate=False)
            result = self._postpone("the gradient was zero in fp32, as when all rewards tie.")
            return dataclasses.replace(result, is_zero=True)
        calibrates, scale = bool(progress.warmup_left) and not progress.calibrated, self._scaler.get_scale()
        suggested = first_scale(self.plan, profile, self._planner)[1] if self._scaler.scaling else scale
        if too_low := suggested >= scale * _FAR_TOO_LOW:
            scale = suggested
        result, before = Verification(), self.plan
        is_first_of_its_kind = calibrates or is_new
        can_skip_trial = (
            progress.warmup_left and not is_first_of_its_kind and self._already_fits(prober, batch, profile)
        )
        if not can_skip_trial:
            if is_first_of_its_kind and tolerance is not None:
                self.adopt(prober, self.plan.widened(entries_for_ties(prober, batch, profile)))
            fit = self.fit(prober, batch, reference, scale, calibrate=calibrates)
            if fit.is_overridden and progress.warmup_left:
                raise self._journal.stop(f"this model cannot train in {self.plan.dtype} as set up: {fit.incurable}")
            if fit.incurable is not None:
                # Recovery deals with the step, and stops the run if every step is like it.
                return Verification(unverified=self.mark_unverified(fit.incurable, unless_measured=True))
            trials = self._trials(prober, batch, reference)
            if fit.error > max(self.action_threshold, _WHOLLY_OFF) and (
                self._is_at_a_minimum(fit, before, reference) or trials.is_noise
            ):
                result = self._postpone("the gradient was only rounding noise, as when all rewards tie.")
                return dataclasses.replace(result, is_zero=trials.is_noise)
            if tolerance is not None:
                fit, result = self._improve_and_fuse(trials, fit, tolerance, caveat, is_new)
                self.adopt(prober, fit.plan)
                self._record_error(result)
            scale, progress.check_price = fit.scale, check_price(self.plan.estimate, profile, fit.seconds)
        # After warm-up, the scale falls only when a step overflows.
        if progress.warmup_left or too_low or progress.has_just_overflowed:
            self.set_scale(fitting_scale(self.plan, profile, scale, self._planner.headroom))
        return result

    @property
    def policies(self) -> dict[str, Policy]:
        """Those to put in force: the plan's, unless this one step runs in fp32."""
        return {**self.plan.policies, **self._for_this_step}

    @property
    def action_threshold(self) -> float:
        """Up to this, nothing is done about a gradient error."""
        return self._threshold_for(self.plan)

    @property
    def is_healthy(self) -> bool:
        """Whether the model is verified well enough to end its warm-up, and has needed nothing for that."""
        plan, progress = self.plan, self.progress
        needs_nothing = all(entry.cause == "override" for entry in plan.entries) and not progress.trials_used
        if not (needs_nothing and plan.gradient_error is not None and progress.calibrated) or progress.unconfirmed:
            return False
        if is_plain_bf16(plan) and not self._config.demands_tolerance:
            return True
        return self._is_far_within(self.action_threshold, _HEALTHY)

    def end_step(self, prober: Prober) -> None:
        if self._for_this_step:
            self._for_this_step = {}
            prober.models.apply(self.policies)

    def mark_unverified(self, reason: str, unless_measured: bool = False) -> str:
        """Put in the plan why a check has verified nothing. With `unless_measured`, an earlier error stands."""
        if not (unless_measured and self.plan.gradient_error is not None):
            self._plan = dataclasses.replace(self.plan, gradient_error=None, unverified=reason)
        return reason

    def fit_forward(self, prober: Prober, batch: Batch) -> None:
        """Fit the plan to the ranges of the forward pass alone, if that can be measured."""
        forward = batch.forward_only()
        try:
            if (reference := prober.reference(forward)).finite:
                self.fit(prober, forward, reference, 1.0, calibrate=False)
        except Exception as error:
            raise_if_own(error)
            # It would fail again on every call.
            self.progress.profiled = True

    def set_scale(self, scale: float) -> None:
        """Set a scale that has been measured. The plan keeps warm-up's."""
        self._scaler.set_scale(scale)
        if not self.progress.warmup_left:
            return
        if not self.progress.calibrated:
            self._scaler.calibrate(scale)
        self.progress.calibrated = True
        # An outlier's scale is not the one for another run to start from.
        if not (self.plan.loss_scale and scale * _FAR_TOO_LOW <= self.plan.loss_scale):
            self._plan = dataclasses.replace(self.plan, loss_scale=scale if self._scaler.scaling else None)

    def fit(self, prober: Prober, batch: Batch, reference: Reference, scale: float, calibrate: bool) -> Fit:
        """Widen the plan until `batch` is within range, and find a scale for it: at most `scale`, unless
        this is the batch to `calibrate` on."""
        fit = self._trials(prober, batch, reference).within_range(self.plan, scale, calibrate)
        self.progress.profiled = True
        self.adopt(prober, fit.plan)
        return fit

    def repair(self, prober: Prober, batch: Batch, reference: Reference) -> Fit:
        """The quick remedy for a batch that has failed: a wider plan for a forward fault, or else a scale that fits.
        Where that is not enough, `fit` finds any fault."""
        profile, scale = reference.profile, self._scaler.get_scale()
        if not prober.faults(batch, profile, self.plan.policies):
            headroom = self._planner.headroom
            return Fit(self.plan, fitting_scale(self.plan, profile, scale, headroom) if self._scaler.scaling else scale)
        before = self.plan.policies
        fit = self.fit(prober, batch, reference, scale, calibrate=False)
        if self.plan.policies == before and fit.incurable is None:
            # It overflows only under the masks of a GPU's own dropout kernels, which `fit` cannot draw.
            faults = prober.faults(batch, profile, before)
            self.adopt(prober, self._planner.cover_faults(self.plan, profile, faults))
        return fit

    def adopt(self, prober: Prober, plan: Plan) -> None:
        """Put `plan` in force. After warm-up, say what it adds."""
        before = self.plan.policies
        added = [entry for entry in plan.entries if entry.policy is not before.get(entry.module)]
        # An auxiliary model's number does not say which model it is.
        numbered = [auxiliary for auxiliary in prober.models.auxiliaries if auxiliary.root in prober.models.all]
        for auxiliary in numbered:
            named = {e.module: _about(auxiliary, e) for e in added if auxiliary.has(e.module)}
            added = [named.get(entry.module, entry) for entry in added]
            plan = dataclasses.replace(plan, entries=tuple(named.get(entry.module, entry) for entry in plan.entries))
        # The ranges that one rank has seen alone are part of the plan too.
        self.diverged |= not prober.ranks.together and plan != self.plan
        if not self.progress.warmup_left:
            announcements.tell_of_dropped_fusions(self._journal, self.plan, plan)
        self._plan = plan
        # A new fusion waits for the end of the step.
        prober.models.fuse(tuple(kind for kind in prober.models.precision.fusions if kind in plan.fused))
        if self.policies != prober.models.policies:
            prober.models.apply(self.policies)
        if not added:
            return
        self.progress.errors = []
        # Warm-up ends by showing the whole plan.
        if not self.progress.warmup_left:
            self.progress.plan_changes += 1
            announcements.tell_of_widening(self._journal, added)
            self._journal.save_plan(plan)

    def join(self, prober: Prober) -> None:
        """Give every rank the widest of their plans."""
        first, *others = prober.ranks.gather(self.plan)
        self.adopt(prober, first.widened(entry for plan in others for entry in plan.entries))
        self.diverged = False

    def give_up_scale(self) -> None:
        """From now on the plan alone keeps the gradients in range."""
        if self._scaler.scaling:
            self._journal.note(
                "format",
                "the backward pass has hooks or custom autograd functions. So that they see true gradients, the run "
                "uses no loss scale, and rescales the layers that need one.",
            )
        self.progress.unscaled, self._scaler.scaling = True, False
        self._plan = dataclasses.replace(self.plan, loss_scale=None)

    def rescale_all(self, prober: Prober) -> None:
        """For a run without a loss scale whose gradients cannot be measured."""
        reason = "its gradient could not be measured, and there is no loss scale"
        linears = [name for name, module in prober.models.modules.items() if linear_kind(module)]
        self.adopt(prober, self.plan.widened(Entry(name, Policy.RESCALED, "underflow", reason) for name in linears))

    def _trials(self, prober: Prober, batch: Batch, reference: Reference) -> Trials:
        return Trials(prober, batch, reference, self._planner, scaled=not self.progress.unscaled)

    def _is_far_within(self, tolerance: float, share: float) -> bool:
        """Whether the errors so far leave no doubt about the next batch."""
        progress = self.progress
        parts_are_within = progress.part_error <= part_limit(tolerance) * _HEALTHY_PART
        return parts_are_within and max(progress.errors, default=math.inf) <= tolerance * share

    def _postpone(self, reason: str) -> Verification:
        return Verification(unverified=self.mark_unverified(reason, unless_measured=True), postponed=True)

    def _is_at_a_minimum(self, fit: Fit, before: Plan, reference: Reference) -> bool:
        """Whether the loss is at its minimum. `before` is the plan with the ranges of the last check."""
        faint = gradients_vanish(reference.loss, reference.profile, before)
        # Gradients that stay this faint are the run's own, and the next check takes them as such. Warm-up waits longer.
        if faint and self.progress.warmup_left and self.progress.steps < DRIFT_EVERY:
            lows = {layer.module: layer.gradient_low for layer in before.layers}
            layers = (dataclasses.replace(one, gradient_low=lows.get(one.module, 0.0)) for one in self.plan.layers)
            self._plan = dataclasses.replace(self.plan, layers=tuple(layers))
        return faint or fit.is_stationary

    def _already_fits(self, prober: Prober, batch: Batch, profile: Profile) -> bool:
        """Spares a later batch its trial, if the plan was far within tolerance and the ranges are covered."""
        tolerance = self._config.target_error
        if self.progress.unconfirmed:
            return False
        if tolerance is not None and (
            not self._is_far_within(tolerance, _COMFORTABLE) or is_erratic(self.plan, self.progress, profile)
        ):
            return False
        plan = self._planner.cover_products(self.plan, profile)
        plan = without_scale(plan, profile, self._planner) if self.progress.unscaled else plan
        known = {layer.module for layer in plan.layers}
        if plan.policies != self.plan.policies or any(m.flops and name not in known for name, m in profile.items()):
            return False
        if self._planner.has_hot_operations(profile):
            in_fp16 = prober.sites_in_fp16(batch, plan.policies)
            if self._planner.cover_operations(plan, profile, in_fp16) != plan:
                return False
        self._plan = with_ranges(plan, profile)
        return True

    def _improve_and_fuse(
        self, trials: Trials, fit: Fit, tolerance: float, caveat: str | None, is_new: bool
    ) -> tuple[Fit, Verification]:
        """Buy what the error of `fit` is worth, and choose the fusions. Returns how the batch fares in the end."""
        accuracy = Accuracy(self._config, self.progress, self._journal, trials, is_new)
        try:
            fit = accuracy.improved(fit, tolerance)
        except Unrepeatable as found:
            reason = (
                f"two fp32 passes over one batch differ by {percent(found.args[0])}. The loss draws on something that "
                "cannot be rewound, such as a counter, a clock or a random generator of its own."
            )
            self._journal.once("unverified", causes.going_on(reason), logging.WARNING, key="unverified")
            return fit, Verification(unverified=reason)
        if accuracy.is_unconfirmed:
            self._for_this_step = trials.all_in_fp32(fit)
            announcements.tell_of_waiting(self._journal, self.progress.unconfirmed, bool(self._for_this_step))
        elif trials.prober.gradients.optimizers and math.isfinite(fit.error):
            if self._config.fuse:
                fit = with_fusions(trials, fit, limit := self._threshold_for(fit.plan))
                fit = with_shortcuts(
                    trials, fit, limit, self._repays_compiling(trials, fit), self._config.compile is True
                )
            fit = with_timing(trials, fit)
        if fit.plan.fast is not self.plan.fast:
            self._go_over_to_fp16(fit)
        return fit, Verification(fit.error, caveat, is_unconfirmed=accuracy.is_unconfirmed)

    def _repays_compiling(self, trials: Trials, fit: Fit) -> bool:
        """A run of unknown length is taken to go on for as long again. The times are the slowest rank's on all."""
        if self._config.compile != "auto":
            return bool(self._config.compile)
        if trials.prober.ranks.device.type != "cuda" or not trials.can_be_timed:
            return False
        timing = fit.plan.timing
        batches = self.planned_batches or self.progress.steps * (timing.batches if timing else 1)
        seconds = timing.passes if timing else trials.best_time(fit.plan.policies, fit.scale, fit.plan.fused)
        return batches * seconds >= REPAYING_SECONDS

    def _threshold_for(self, plan: Plan) -> float:
        tolerance = self._config.target_error or math.inf
        return tolerance if self._config.demands_tolerance else action_threshold(tolerance, is_plain_bf16(plan))

    def _record_error(self, result: Verification) -> None:
        progress = self.progress
        if result.error is not None:
            progress.errors = [*progress.errors, result.error][-_ERRORS_KEPT:]
        if result.unverified is not None:
            self.mark_unverified(result.unverified)
        else:
            error = statistics.median(progress.errors) if progress.warmup_left else result.error
            self._plan = dataclasses.replace(self.plan, gradient_error=error, unverified=None)

    def _go_over_to_fp16(self, fit: Fit) -> None:
        self._scaler.scaling = not self.progress.unscaled
        self._scaler.calibrate(fit.scale)
        # So that the plan gets that scale, once this batch is through.
        if self.progress.warmup_left:
            self.progress.calibrated = False
        reason = next(entry.reason for entry in fit.plan.entries if entry.module == EVERYWHERE)
        scale = " with a loss scale" if self._scaler.scaling else ""
        self._journal.note(
            "format", f"{reason}. The run goes on in fp16{scale}, which has three more bits at the same speed."
        )


def _about(auxiliary: AuxiliaryModel, entry: Entry) -> Entry:
    whose = f" (in the {auxiliary})"
    return dataclasses.replace(entry, reason=entry.reason.removesuffix(whose) + whose)

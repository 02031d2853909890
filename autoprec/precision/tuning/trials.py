"""Trying plans on one batch: until its values fit, and until its gradients are accurate. No plan is adopted here."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from autoprec.backends.shards import shape_of
from autoprec.core.clock import has_clock
from autoprec.core.figures import number, percent
from autoprec.core.plan.plan import Entry, Estimate, Plan, rounding_reason
from autoprec.core.plan.policy import EVERYWHERE, FP16_MAX, Policy
from autoprec.core.plan.profile import Profile, Site, operation
from autoprec.errors import name_some
from autoprec.precision.planning.budget import MAX_CHEAP_SLOWDOWN
from autoprec.precision.planning.cost import Costs, Usage
from autoprec.precision.planning.isolate import isolate
from autoprec.precision.planning.parts import Part, as_adam_sees, worst_part
from autoprec.precision.planning.planner import Planner, with_ranges
from autoprec.precision.planning.scale import SCALE_STEP, first_scale, fitting_scale, search_scale, without_scale
from autoprec.precision.planning.search import Search
from autoprec.precision.planning.stationary import loss_vanishes
from autoprec.precision.profiling.meter import costs_on
from autoprec.precision.profiling.probe import Batch, Prober, Reference, Trial
from autoprec.precision.profiling.sketch import distance

# Each round widens at least one module or lowers the scale. Real models settle in three or fewer.
_ROUNDS = 12
# Lower scales to try for a backward pass that fails where its profile says that it fits.
_LOWER_SCALES = 3
# Trials for isolating modules that no profile points to, and the share of the tolerance that they aim for.
ISOLATING_TRIALS = 32
_ISOLATING_MARGIN = 0.75
# fp16 replaces bf16 if its error is at most the first multiple of bf16's, and its time at most the second.
_FP16_ERROR = 0.5
_FP16_TIME = 1.5
# A gradient that moves by this much under a nudge of fp32's last bits is only rounding noise, as that of a key's bias
# is, which the softmax ignores. The second figure is for the whole gradient.
_NOISE, _WHOLE_NOISE = 0.05, 0.25
# A pass with fewer operations and fewer FLOPs than these is too short to time.
_TIMED_OPERATIONS, _TIMED_FLOPS = 1500, 1e9
_SHORT_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Fit:
    """A plan and a loss scale, and how a batch fared under them."""

    plan: Plan
    scale: float
    error: float = math.inf
    # Why the batch still overflows, if it does.
    incurable: str | None = None
    # The estimated time of stock mixed precision on this batch.
    stock_seconds: float = 0.0
    # Whether it is incurable because of one of the user's overrides.
    is_overridden: bool = False
    # Whether the loss is at its minimum in 16 bits, so that `error` is that of mere noise.
    is_stationary: bool = False
    # The pass that has given `error`.
    trial: Trial | None = None

    @property
    def seconds(self) -> float:
        """The estimated time of the batch under the plan."""
        return self.stock_seconds * (self.plan.estimate.cost if self.plan.estimate else 1.0)


class Trials:
    """The trials of one batch against its fp32 reference. Every rank gets the same results.

    Unless the loss may be `scaled`, the plan alone has to keep the gradients in range.
    """

    def __init__(
        self, prober: Prober, batch: Batch, reference: Reference, planner: Planner, scaled: bool = True
    ) -> None:
        self._prober, self._batch, self._reference, self._planner = prober, batch, reference, planner
        self._scaled = scaled
        self._times: dict[object, list[float]] = {}
        # The error that a search is about.
        self._error: Callable[[Trial], float] = lambda trial: trial.error
        costs = costs_on(prober.ranks.device, reference.profile)
        # Ranks with different cards must still rank the remedies alike.
        self._costs = dataclasses.replace(costs, card=prober.ranks.gather(costs.card)[0])

    @property
    def prober(self) -> Prober:
        return self._prober

    @property
    def batch(self) -> Batch:
        return self._batch

    def against_new_reference(self) -> Trials:
        """For the same batch, after a change to the models that leaves their profile as good as it was."""
        reference = dataclasses.replace(self._reference, gradients=self._prober.gradients_in_fp32(self._batch))
        return Trials(self._prober, self._batch, reference, self._planner, self._scaled)

    def unwatched(self, fit: Fit, kinds: tuple[str, ...]) -> Fit:
        """`fit`, as its batch fares with these speed-ups in a pass that may be compiled."""
        trial = self._prober.unwatched(self._batch, self._reference, fit.plan.policies, fit.scale, kinds)
        return dataclasses.replace(fit, error=trial.error, trial=trial)

    @property
    def profile(self) -> Profile:
        return self._reference.profile

    def within_range(self, plan: Plan, scale: float, calibrate: bool) -> Fit:
        """`plan`, widened until the batch is within range, and a scale for it.

        That is at most `scale`, unless this is the batch to `calibrate` on.
        """
        prober, batch, planner, profile = self._prober, self._batch, self._planner, self._reference.profile
        plan = planner.cover_products(plan, profile)
        # Only once: a LoRA matrix passes through tiny values on its way from zero.
        if calibrate:
            plan = planner.cover_underflow(plan, profile)
        if not self._scaled:
            plan, scale = without_scale(plan, profile, planner), 1.0
        elif plan.needs_scale and calibrate:
            plan, scale = first_scale(plan, profile, planner)
        faults: list[Site] = []
        for _ in range(_ROUNDS):
            if self._has_scale(plan):
                scale = fitting_scale(plan, profile, scale, planner.headroom)
            costs = self._costs if batch.trains else None
            trial = prober.trial(batch, self._reference, plan.policies, scale, traced=True, costs=costs)
            wider = planner.cover_operations(plan, profile, trial.in_fp16)
            if wider == plan and trial.finite:
                stock = self._stock_seconds(plan, trial.usage)
                plan = plan if plan.estimate else self._estimated(plan, trial.usage, stock)
                stationary = loss_vanishes(trial.error, trial.loss, self._reference.loss, profile, trial.in_fp16)
                plan, error = with_ranges(plan, profile), self._error(trial)
                return Fit(plan, scale, error, None, stock, is_stationary=stationary, trial=trial)
            if wider == plan:
                faults = prober.faults(batch, profile, plan.policies)
                wider = planner.cover_faults(plan, profile, faults)
            if wider == plan and (override := _overridden(plan, faults)):
                return Fit(with_ranges(plan, profile), scale, incurable=override, is_overridden=True)
            if wider == plan and trial.forward_is_finite and (lower := self._lower_scale(plan, scale)):
                scale = lower
            elif wider == plan and (wider := self._isolating_fault(plan, scale, trial)) == plan:
                break
            plan = wider
        if trial.raised:
            # It does so with everything in fp32 too, where the reference did not: the measuring is at fault.
            raise RuntimeError(trial.raised)
        return Fit(with_ranges(plan, profile), scale, incurable=_why_incurable(faults, trial))

    @functools.cached_property
    def _second_reference(self) -> Reference:
        """Its profile has the scores that a search needs."""
        return self._prober.reference(self._batch, sensitivity=True)

    @functools.cached_property
    def repeat_error(self) -> float:
        """How far a second fp32 pass is from the first."""
        apart, size = self._prober.ranks.mean(distance(self._second_reference.gradients, self._reference.gradients))
        return math.sqrt(apart / size) if size else 0.0

    def worst_part(self, fit: Fit, harmless: float) -> Part:
        """Up to an error that is `harmless`, it may be one whose gradient is noise: ruling that out takes a pass."""
        part = worst_part(self._all_parts(fit.trial))
        return part if part.error <= harmless else worst_part(self._parts_without_noise(fit.trial))

    def parts_within(self, fit: Fit, limit: float, max_trials: int, on_trial: Callable[[float], None]) -> Fit:
        """As `within_tolerance`, for the error of the worst part."""
        tensors, trials = self._parts_without_noise(fit.trial), copy.copy(self)
        trials._error = lambda trial: worst_part(self._parts_without_noise(trial)).error if trial.finite else math.inf
        start = dataclasses.replace(fit, error=worst_part(tensors).error)
        found = trials.within_tolerance(
            start, limit, max_trials, on_trial, as_adam_sees(self._second_reference.profile, tensors, limit)
        )
        assert found.trial
        return dataclasses.replace(found, error=found.trial.error)

    def within_tolerance(
        self,
        fit: Fit,
        tolerance: float,
        max_trials: int,
        on_trial: Callable[[float], None],
        profile: Profile | None = None,
        max_slowdown: float = math.inf,
    ) -> Fit:
        """The fastest plan found whose error is within `tolerance`, or else the most accurate one.

        `on_trial` gets the error of each plan that is tried: about `max_trials`, and then ISOLATING_TRIALS more.
        All of the plan's remedies for accuracy may add the share `max_slowdown` to a step's time, and so may going over
        to fp16. Unless those at least halve the error, `fit` stays as it is.
        """
        errors, profile, start = [], profile or self._second_reference.profile, fit

        def count(error: float) -> None:
            errors.append(error)
            on_trial(error)

        cost = self._cost(fit, profile)
        spent = sum(cost(e.module, e.policy) for e in fit.plan.entries if e.cause == "accuracy" and e.module in profile)
        max_slowdown -= spent
        if fit.plan.fast is Policy.BF16 and max_trials > 1:
            found = self._search(fit, profile, tolerance, max_trials - 1, count, min(max_slowdown, MAX_CHEAP_SLOWDOWN))
            if found.error <= tolerance:
                return found
            fit = self._in_fp16(fit, count, min(1 + max_slowdown, _FP16_TIME))
            if fit is start and max_slowdown < math.inf:
                return fit
        found = (
            fit
            if fit.error <= tolerance
            else self._search(fit, profile, tolerance, max_trials - len(errors), count, max_slowdown)
        )
        if found.error <= tolerance or max_slowdown < math.inf:
            return found if found.error <= max(tolerance, start.error / 2) else start
        # The ranking has not foreseen this error, as when a module without products casts a value down.
        return self._isolating_error(fit, tolerance, on_trial) or found

    @property
    def is_noise(self) -> bool:
        """Whether fp32's gradient is itself only rounding noise."""
        apart, size = (sum(getattr(part, name) for part in self._nudged) for name in ("apart", "size"))
        return bool(apart > size * _WHOLE_NOISE**2) and self.repeat_error < _NOISE

    def all_in_fp32(self, fit: Fit) -> dict[str, Policy]:
        """Policies for every module. There are none if the batch does not fit in memory or gets no better."""
        pinned = fit.plan.overridden
        wide = {name: Policy.FP32 for name in self.profile if name not in pinned}
        try:
            trial = self._prober.trial(self._batch, self._reference, fit.plan.policies | wide, fit.scale, False)
        except torch.OutOfMemoryError:
            return {}
        return wide if trial.error < fit.error else {}

    def fused(self, fit: Fit, kinds: tuple[str, ...], estimates: bool) -> Fit:
        """`fit`, as its batch fares with these fusions. Its plan does not name them yet."""
        costs = self._costs if estimates else None
        trial = self._prober.trial(self._batch, self._reference, fit.plan.policies, fit.scale, False, costs, kinds)
        plan, known = self._estimated(fit.plan, trial.usage, fit.stock_seconds), fit.plan.estimate
        if estimates and known and plan.estimate:
            # A run in fp32 has no fusions.
            estimate = dataclasses.replace(
                known, cost=plan.estimate.cost, unfused_cost=known.unfused_cost or known.cost
            )
            plan = dataclasses.replace(plan, estimate=estimate)
        return dataclasses.replace(fit, plan=plan, error=trial.error, trial=trial)

    @functools.cached_property
    def can_be_timed(self) -> bool:
        """It goes by counts, so that all ranks agree, and so does each repeat of a toy's run."""
        modules = self.profile.values()
        operations, flops = sum(one.work.operations for one in modules), sum(one.flops for one in modules)
        return has_clock(self._prober.ranks.device) and (operations >= _TIMED_OPERATIONS or flops >= _TIMED_FLOPS)

    def time_again(self, policies: Mapping[str, Policy], scale: float, kinds: tuple[str, ...]) -> float:
        """Times one more pass, and gives the least that such a pass has taken."""
        times = self._times.setdefault((frozenset(policies.items()), kinds), [])
        times.append(self._prober.seconds(self._batch, policies, scale, kinds))
        return min(times)

    def best_time(self, policies: Mapping[str, Policy], scale: float, kinds: tuple[str, ...]) -> float:
        """The least time of such a pass. A GPU's host is noisy, and so is a short pass, so those get more of them."""
        times = self._times.setdefault((frozenset(policies.items()), kinds), [])
        while len(times) < (1 if self._prober.ranks.device.type == "cpu" and sum(times) > _SHORT_SECONDS else 3):
            self.time_again(policies, scale, kinds)
        return min(times)

    def _all_parts(self, trial: Trial | None) -> list[Part]:
        gradients = trial.gradients if trial else None
        return [] if gradients is None else self._prober.parts(self._batch, gradients, self._reference)

    def _parts_without_noise(self, trial: Trial | None) -> list[Part]:
        tensors = zip(self._all_parts(trial), self._nudged, strict=True)
        return [one if again.error < _NOISE else Part(one.name, one.weights) for one, again in tensors]

    @functools.cached_property
    def _nudged(self) -> list[Part]:
        return self._prober.parts(
            self._batch, self._prober.gradients_in_fp32(self._batch, nudged=True), self._reference
        )

    def _cost(self, fit: Fit, profile: Profile) -> Callable[[str, Policy], float]:
        costs = dataclasses.replace(self._costs, profile=profile)
        return functools.partial(costs.share, step_seconds=fit.stock_seconds)

    def _has_scale(self, plan: Plan) -> bool:
        return self._scaled and plan.needs_scale

    def _lower_scale(self, plan: Plan, scale: float) -> float | None:
        def peak_at(lower: float) -> float:
            return self._prober.trial(self._batch, self._reference, plan.policies, lower, traced=False).error

        return search_scale(peak_at, scale / SCALE_STEP, _LOWER_SCALES) if self._has_scale(plan) else None

    def _isolating_fault(self, plan: Plan, scale: float, trial: Trial) -> Plan:
        what = "its values are" if not trial.forward_is_finite else "its gradient is"
        reason = f"raises in {plan.fast}" if trial.raised else f"{what} not finite in {plan.fast}"
        found = self._isolated(Fit(plan, scale), "overflow", f"{reason}, unlike in fp32", lambda one: one.finite)
        return found.plan if found else plan

    def _isolating_error(self, fit: Fit, tolerance: float, on_trial: Callable[[float], None]) -> Fit | None:
        def passes(trial: Trial) -> bool:
            on_trial(error := self._error(trial))
            return error <= tolerance * _ISOLATING_MARGIN

        return self._isolated(fit, "accuracy", rounding_reason(fit.error), passes)

    def _isolated(self, fit: Fit, cause: str, reason: str, passes: Callable[[Trial], bool]) -> Fit | None:
        """`fit` with those modules in fp32 without which no trial `passes`. Any module may be among them."""
        policies, profile = fit.plan.policies, self._reference.profile
        pinned = fit.plan.overridden
        modules = [name for name in profile if name not in pinned and policies.get(name) is not Policy.FP32]
        # The earlier ones are preferred: an entry for a caller covers more, and one with products costs more.
        modules.sort(key=lambda name: (bool(profile[name].flops), not profile[name].leaf, -name.count("."), not name))

        def widened(names: Sequence[str]) -> Plan:
            return fit.plan.widened(Entry(name, Policy.FP32, cause, reason) for name in names)

        def tried(names: Sequence[str], costs: Costs | None = None) -> Trial:
            return self._prober.trial(self._batch, self._reference, widened(names).policies, fit.scale, False, costs)

        needed = isolate(modules, lambda names: passes(tried(names)), ISOLATING_TRIALS - 1)
        if needed is None:
            return None
        trial = tried(needed, self._costs if self._batch.trains else None)
        plan = self._estimated(widened(needed), trial.usage, fit.stock_seconds)
        return dataclasses.replace(fit, plan=with_ranges(plan, profile), error=self._error(trial), trial=trial)

    def _in_fp16(self, fit: Fit, count: Callable[[float], None], slowest: float) -> Fit:
        """The whole model in fp16 under a loss scale, if that is clearly better than `fit`, which is in bf16."""
        reason = f"bf16 keeps too few bits for this model; the gradient error was {percent(min(fit.error, 1e6))}"
        entry = Entry(EVERYWHERE, Policy.FP16, "accuracy", reason, {"error": min(fit.error, 1e6)})
        found = self.within_range(fit.plan.widened([entry]), fit.scale, calibrate=True)
        count(found.error)
        better = found.error <= fit.error * _FP16_ERROR and found.seconds <= fit.seconds * slowest
        return found if better else fit

    def _search(
        self,
        fit: Fit,
        profile: Profile,
        tolerance: float,
        max_trials: int,
        count: Callable[[float], None],
        max_slowdown: float,
    ) -> Fit:
        tried: list[tuple[dict[str, Policy], Trial]] = []

        def measure(plan: Plan) -> float:
            try:
                trial = self._prober.trial(self._batch, self._reference, plan.policies, fit.scale, False, self._costs)
                tried.append((plan.policies, trial))
                error = self._error(trial)
            except torch.OutOfMemoryError:
                # Such a plan could not train either.
                error = math.inf
            count(error)
            return error

        plan, error = Search(fit.plan, profile, measure, self._cost(fit, profile), max_trials).run(
            fit.error, tolerance, max_slowdown
        )
        trial = next((trial for policies, trial in tried if policies == plan.policies), None)
        plan = with_ranges(self._estimated(plan, trial.usage if trial else None, fit.stock_seconds), profile)
        return dataclasses.replace(fit, plan=plan, error=error, trial=trial or fit.trial)

    def _stock_seconds(self, plan: Plan, usage: Usage | None) -> float:
        """From a pass under `plan`. A pass of stock's own would take time, and could fail."""
        if usage is None:
            return 0.0
        if plan.estimate and plan.estimate.cost:
            return (usage.seconds + self._checking_seconds(plan)) / (plan.estimate.unfused_cost or plan.estimate.cost)
        return self._costs.stock_seconds(usage, plan.policies, plan.fast)

    def _estimated(self, plan: Plan, usage: Usage | None, stock: float) -> Plan:
        if usage is None or not usage.flops or stock <= 0:
            return plan
        share = usage.flops_16bit / usage.flops
        seconds = usage.seconds + self._checking_seconds(plan)
        estimate = Estimate(self._costs.card.name, seconds / stock, usage.fp32_seconds / stock, share)
        return dataclasses.replace(plan, estimate=estimate)

    def _checking_seconds(self, plan: Plan) -> float:
        """Stock checks no gradients in bf16. autoprec reads them, and under a loss scale also writes them."""
        if plan.dtype is not Policy.BF16:
            return 0.0
        size = sum(shape_of(weight).numel() for weight in self._prober.gradients.weights if weight.requires_grad)
        return self._costs.card.seconds(size * (8 if self._has_scale(plan) else 4))


def _overridden(plan: Plan, faults: Sequence[Site]) -> str | None:
    pinned = {entry.module: entry for entry in plan.entries if entry.cause == "override"}
    for name, _ in faults:
        if name in pinned and pinned[name].policy is not Policy.FP32:
            return (
                f"{name or 'the model'} overflows {pinned[name].policy}, where the {pinned[name].reason} "
                f"keeps it (fp16 ends at {number(FP16_MAX)}). Remove that override, or set it to fp32."
            )
    return None


def _why_incurable(faults: Sequence[Site], trial: Trial) -> str:
    """For a batch that fails even with every module in fp32."""
    advice = "Look there for a cast to 16 bits, such as .half(), and remove it."
    if faults:
        places = list(dict.fromkeys(f"`{operation(site)}` in {name or 'the model'}" for name, site in faults))
        return f"{name_some(places)} is not finite under any policy. {advice}"
    part = "backward pass of the " if trial.forward_is_finite else ""
    return f"every module is finite in fp32, so the fault lies in the {part}loss code, outside them. {advice}"

"""The doctor's measurements: how each 16-bit format fares under plain autocast, and what fixes it."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import nn

from autoprec.core.config import DEFAULT_TOLERANCE, AutoPrecConfig
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.plan.profile import merge_profiles
from autoprec.core.ranks import Ranks
from autoprec.core.trees import device_of
from autoprec.errors import AutoPrecError
from autoprec.precision.gradients import Gradients
from autoprec.precision.planning.loss_scale import LossScale
from autoprec.precision.planning.planner import Planner, with_ranges
from autoprec.precision.planning.scale import first_scale, fitting_scale, search_scale
from autoprec.precision.profiling.probe import Batch, Prober, Reference
from autoprec.precision.regions.models import Models
from autoprec.precision.regions.resolver import RunPrecision
from autoprec.precision.snapshots.snapshot import Snapshots
from autoprec.precision.tuning.tuner import Tuner
from autoprec.tools.reporting.findings import Finding, Verdict

# The doctor says what it would take to meet the tolerance, whatever that costs.
_DEFAULTS = AutoPrecConfig(tolerance=DEFAULT_TOLERANCE)
# A plan with no bf16 in it also serves the cards that have only fp16.
_PLANNER = Planner(_DEFAULTS.headroom, allow_bf16=False)
# Loss scales to try before a backward overflow counts. Stock's scaler backs off too.
_SCALES = 4

_Case = tuple[Batch, Reference]


def check_up(
    model: nn.Module, losses: Sequence[Callable[[], torch.Tensor]], say: Callable[[str], None]
) -> tuple[Finding, ...]:
    """A finding for fp16 and for bf16. `model` is in fp32, and each of `losses` runs it on one batch."""
    say("measuring fp32")
    prober = _prober(model, Policy.FP32)
    try:
        cases = [(batch, prober.reference(batch)) for batch in map(Batch, losses)]
        for case in cases:
            _check_reference(prober, *case)
        findings = []
        for dtype in (Policy.FP16, Policy.BF16):
            say(f"measuring {dtype}")
            findings.append(_Examination(_prober(model, dtype), cases).finding())
        return tuple(findings)
    finally:
        prober.models.remove()


def _prober(model: nn.Module, dtype: Policy) -> Prober:
    device = device_of(model)
    models = Models(model, RunPrecision(device.type, dtype))
    return Prober(models, Snapshots(models.all, None), Ranks(device), Gradients(model.parameters()))


def _check_reference(prober: Prober, batch: Batch, reference: Reference) -> None:
    if not reference.finite:
        origin = prober.origin(batch)
        where = f" The first such value comes from {origin}." if origin else ""
        raise AutoPrecError(
            f"the model gives infinities or NaN in fp32 too, so precision is not the cause.{where} "
            "Check its weights and the data."
        )
    if not reference.gradients.any():
        raise AutoPrecError("every gradient is zero in fp32, so there is nothing to compare. Try other data.")


class _Examination:
    """One format. Under a plan with no entries, the prober's trials are plain autocast."""

    def __init__(self, prober: Prober, cases: Sequence[_Case]) -> None:
        self._prober, self._cases = prober, cases
        self._dtype = prober.models.precision.fast
        self._profile = merge_profiles([reference.profile for _, reference in cases])
        self._stock = with_ranges(Plan(self._dtype, prober.models.identity()), self._profile)

    def finding(self) -> Finding:
        tolerance = DEFAULT_TOLERANCE
        measured = [self._measure_stock(case) for case in self._cases]
        overflowing = {name for _, names in measured for name in names}
        errors = [error for error, _ in measured]
        error = statistics.median(errors) if max(errors) < math.inf else None
        if error is None or overflowing:
            verdict = Verdict.OVERFLOWS
        else:
            verdict = Verdict.INEXACT if error > tolerance else Verdict.OK

        plan = self._stock if verdict is Verdict.OK and self._dtype is Policy.BF16 else self._tuned(verdict)
        if plan is not None:
            # The tuner's own figure may come from just the batch that it searched on.
            after = self._errors_under(plan) if plan.entries else errors
            finite = max(after) < math.inf
            plan = dataclasses.replace(plan, gradient_error=statistics.median(after)) if finite else None

        widened = [name for name in plan.policies if name != EVERYWHERE] if plan else sorted(overflowing)
        # An infinity also shows in modules that only receive it. Those have no entry, or one for their gradients.
        overflowing -= {one.module for one in plan.entries if one.cause in ("underflow", "accuracy")} if plan else set()
        guilty = [name for name in widened if name in overflowing] or widened
        return Finding(self._dtype, verdict, error, () if verdict is Verdict.OK else (*guilty,), plan, tolerance)

    def _measure_stock(self, case: _Case) -> tuple[float, list[str]]:
        """The gradient error, and the modules whose forward pass overflows, even if a clamp then hides it."""
        batch, reference = case
        if self._dtype is Policy.BF16:
            return self._prober.trial(batch, reference, {}, 1.0, traced=False).error, []
        profile = reference.profile
        overflowing = [name for name, _ in self._prober.faults(batch, profile, {})]
        scale = first_scale(self._stock, profile, _PLANNER)[1]
        scale = fitting_scale(self._stock, profile, scale, _PLANNER.headroom)
        errors = []

        def peak_at(scale: float) -> float:
            errors.append(self._prober.trial(batch, reference, {}, scale, traced=False).error)
            return errors[-1]

        search_scale(peak_at, scale, 1 if overflowing else _SCALES)
        return errors[-1], overflowing

    def _tuned(self, verdict: Verdict) -> Plan | None:
        """The plan that a run's warm-up would reach on these batches, with that tolerance set."""
        # A format that passes needs no search, whatever one erratic batch says.
        config = dataclasses.replace(_DEFAULTS, tolerance=None) if verdict is Verdict.OK else _DEFAULTS
        scaler = LossScale(scaling=self._dtype is Policy.FP16)
        tuner = Tuner(self._stock, config, _PLANNER, scaler, Journal(active=True, folder=None))
        tuner.progress.warmup_left = len(self._cases)
        try:
            for batch, reference in self._cases:
                tuner.verify(self._prober, batch, reference)
        except AutoPrecError:
            return None
        return tuner.plan

    def _errors_under(self, plan: Plan) -> list[float]:
        scale = plan.loss_scale or 1.0
        return [self._prober.trial(*case, plan.policies, scale, traced=False).error for case in self._cases]

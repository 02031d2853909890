"""Choosing a plan's fusions: those that are as exact as the unfused pass, and that a real card runs no slower."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

import torch

from autoprec.core.figures import percent
from autoprec.core.plan.fusions import FUSIONS, Fusion, is_as_exact
from autoprec.core.plan.policy import Policy
from autoprec.precision.planning.parts import part_limit
from autoprec.precision.regions import regions
from autoprec.precision.regions.models import Models, Role
from autoprec.precision.tuning.trials import Fit, Trials

# A pass must take this much longer with a fusion, twice, before that counts. A busy host varies by less.
_SLOWER = 1.1
# Up to this share of its limit, the error of a part needs no closer look.
_HARMLESS_PART = 0.75


def with_fusions(trials: Trials, fit: Fit, models: Models, tolerance: float) -> Fit:
    """`fit` is that of a pass without any. A kind that has been dropped stays so."""
    before, counts = {fusion.kind: fusion for fusion in fit.plan.fusions}, _candidates(models, fit)
    dropped = {kind: fusion.dropped for kind, fusion in before.items() if fusion.dropped}
    kinds, result = tuple(kind for kind in FUSIONS if counts[kind] and kind not in dropped), _unfused(fit)
    if kinds:
        is_known = kinds == fit.plan.fused and getattr(fit.plan.estimate, "unfused_cost", None) is not None
        tried = trials.fused(fit, kinds, estimates=not is_known)
        is_exact = _fault(trials, tried, fit, tolerance) is None
        if is_exact and not before:
            dropped |= _slower(trials, fit, kinds, models)
        if is_exact and dropped.keys().isdisjoint(kinds):
            result = tried
        else:
            result = _one_by_one(trials, result, [kind for kind in kinds if kind not in dropped], tolerance, dropped)
    fusions = tuple(Fusion(kind, counts[kind], dropped.get(kind)) for kind in FUSIONS if counts[kind])
    return dataclasses.replace(result, plan=dataclasses.replace(result.plan, fusions=fusions))


def _candidates(models: Models, fit: Fit) -> Counter[str]:
    """How many modules each kind suits. A model that is compiled needs none."""
    is_compiled = models.compiled or any(module._compiled_call_impl is not None for module in models.names)
    if is_compiled or fit.plan.fast is Policy.FP32:
        return Counter()
    with models.trying(fit.plan.policies, fusions=tuple(FUSIONS)):
        return Counter(kind for model in models.having(Role.TRAINED) for kind in regions.fused_in(model))


def _unfused(fit: Fit) -> Fit:
    if (estimate := fit.plan.estimate) is None or estimate.unfused_cost is None:
        return fit
    estimate = dataclasses.replace(estimate, cost=estimate.unfused_cost, unfused_cost=None)
    return dataclasses.replace(fit, plan=dataclasses.replace(fit.plan, estimate=estimate))


def _one_by_one(trials: Trials, fit: Fit, kinds: list[str], tolerance: float, dropped: dict[str, str]) -> Fit:
    """Adds to `dropped` those that fail."""
    result, kept = fit, tuple[str, ...]()
    for kind in kinds:
        tried = trials.fused(fit, (*kept, kind), estimates=True)
        if fault := _fault(trials, tried, fit, tolerance):
            dropped[kind] = fault
        else:
            result, kept = tried, (*kept, kind)
    return result


def _fault(trials: Trials, tried: Fit, fit: Fit, tolerance: float) -> str | None:
    if not math.isfinite(tried.error):
        return "a pass with that failed"
    if not is_as_exact(tried.error, fit.error, tolerance):
        return f"the gradient error would rise from {percent(fit.error)} to {percent(tried.error)}"
    limit = part_limit(tolerance)
    if (part := trials.worst_part(tried, limit * _HARMLESS_PART)).error <= limit * _HARMLESS_PART:
        return None
    is_exact = is_as_exact(part.error, trials.worst_part(fit, 0.0).error, limit)
    return None if is_exact else f"the gradient of {part.name} would be {percent(part.error)} off"


def _slower(trials: Trials, fit: Fit, kinds: tuple[str, ...], models: Models) -> dict[str, str]:
    if models.precision.device_type != "cuda" or not hasattr(torch.cuda.Event, "elapsed_time"):
        return {}
    # The first pass with these kernels is not yet a steady one.
    fused, slower = min(trials.seconds(fit, kinds) for _ in range(2)), {}
    for kind in kinds:
        without = trials.seconds(fit, tuple(other for other in kinds if other != kind))
        if fused > _SLOWER * without and (fused := min(fused, trials.seconds(fit, kinds))) > _SLOWER * without:
            slower[kind] = f"a pass took {fused / without:.2f} times as long with that on this card"
    return slower

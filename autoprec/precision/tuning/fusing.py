"""Measuring fusions on a batch for `speedups.choosing`, and timing the plan that results against stock."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter

from autoprec.core.figures import percent
from autoprec.core.own_errors import tolerated
from autoprec.core.plan.fusions import FUSIONS, Fusion, is_as_exact
from autoprec.core.plan.plan import Timing
from autoprec.core.plan.policy import Policy
from autoprec.precision.planning.parts import part_limit
from autoprec.precision.regions import regions
from autoprec.precision.regions.models import Models, Role
from autoprec.precision.tuning.trials import Fit, Trials
from autoprec.speedups import choosing
from autoprec.speedups.choosing import Kinds


def with_fusions(trials: Trials, fit: Fit, limit: float) -> Fit:
    """`fit` is that of a pass without any, and may be off by `limit`. A kind that has been dropped stays so."""
    before, counts = (
        tuple(one for one in fit.plan.fusions if one.kind in FUSIONS),
        _candidates(trials.prober.models, fit),
    )
    in_force = tuple(one.kind for one in before if not one.dropped)
    dropped = {fusion.kind: fusion.dropped for fusion in before if fusion.dropped}
    is_estimated = getattr(fit.plan.estimate, "unfused_cost", None) is not None

    def left() -> Kinds:
        return tuple(kind for kind in FUSIONS if counts[kind] and kind not in dropped)

    @functools.cache
    def tried(kinds: Kinds) -> Fit:
        return trials.fused(fit, kinds, estimates=not (is_estimated and kinds == in_force))

    dropped |= choosing.inexact(left(), lambda kinds: fault_of(trials, tried(kinds), fit, limit))
    if not before and trials.can_be_timed:
        dropped |= choosing.slower(left(), lambda kinds: trials.time_again(fit.plan.policies, fit.scale, kinds))
    result = tried(left()) if left() else _unfused(fit)
    fusions = tuple(Fusion(kind, counts[kind], dropped.get(kind)) for kind in FUSIONS if counts[kind])
    timing = result.plan.timing if fusions == before else None
    fusions += tuple(one for one in fit.plan.fusions if one.kind not in FUSIONS)
    return dataclasses.replace(result, plan=dataclasses.replace(result.plan, fusions=fusions, timing=timing))


def with_timing(trials: Trials, fit: Fit) -> Fit:
    """`fit` with the time of a pass under its plan and of one in stock, unless it has those."""
    if (plan := fit.plan).timing is None and trials.can_be_timed:
        # Stock may raise.
        with tolerated():
            stock = trials.best_time({}, fit.scale, ())
            own = trials.best_time(plan.policies, fit.scale, plan.fused)
            plan = dataclasses.replace(plan, timing=Timing(trials.prober.device_name, own, stock))
    return dataclasses.replace(fit, plan=plan)


def is_compiled(models: Models) -> bool:
    """By the user."""
    return bool(models.compiled) or any(module._compiled_call_impl is not None for module in models.names)


def _candidates(models: Models, fit: Fit) -> Counter[str]:
    """How many modules each kind suits. A model that is compiled needs none."""
    if is_compiled(models) or fit.plan.fast is Policy.FP32:
        return Counter()
    with models.trying(fit.plan.policies, fusions=tuple(FUSIONS)):
        return Counter(kind for model in models.having(Role.TRAINED) for kind in regions.fused_in(model))


def _unfused(fit: Fit) -> Fit:
    if (estimate := fit.plan.estimate) is None or estimate.unfused_cost is None:
        return fit
    estimate = dataclasses.replace(estimate, cost=estimate.unfused_cost, unfused_cost=None)
    return dataclasses.replace(fit, plan=dataclasses.replace(fit.plan, estimate=estimate))


def fault_of(trials: Trials, tried: Fit, fit: Fit, limit: float) -> str | None:
    if not math.isfinite(tried.error):
        return "a pass with that failed"
    if not is_as_exact(tried.error, fit.error, limit):
        return f"the gradient error would rise from {percent(fit.error)} to {percent(tried.error)}"
    limit = part_limit(limit)
    if (part := trials.worst_part(tried, limit)).error <= limit:
        return None
    is_exact = is_as_exact(part.error, trials.worst_part(fit, 0.0).error, limit)
    return None if is_exact else f"the gradient of {part.name} would be {percent(part.error)} off"

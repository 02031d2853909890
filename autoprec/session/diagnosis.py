"""Holding a batch that has failed against fp32, to tell a fault of precision from a bad batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from autoprec.errors import AutoPrecError
from autoprec.profiling.probe import Batch, OutputKey
from autoprec.session import causes
from autoprec.session.tools import Tools


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    # False if no pass in fp32 could be run.
    measured: bool = True
    # Why the batch fails in fp32 too, if it does.
    bad_batch: str | None = None
    widened: bool = False
    # A loss scale that fits the batch.
    scale: float | None = None
    # Why no plan holds the batch, if none does.
    obstacle: str | None = None
    masked: frozenset[OutputKey] = frozenset()


def diagnose(tools: Tools, batch: Batch, thorough: bool = False) -> Diagnosis:
    """Widen the plan for `batch`, if that can help. `thorough` also looks for faults that no forward trace shows."""
    prober, tuner, before = tools.prober, tools.tuner, tools.tuner.plan.policies
    # Where the whole batch cannot be measured, its forward pass may still be.
    for part in [batch, batch.forward_only()] if batch.trains else [batch]:
        try:
            reference = prober.reference(part)
            if not reference.finite:
                return Diagnosis(bad_batch=causes.explain(prober, part))
            if thorough:
                fit = tuner.fit(prober, part, reference, tools.scale.get_scale(), calibrate=False)
            else:
                fit = tuner.repair(prober, part, reference)
        except AutoPrecError:
            raise
        except Exception:
            continue
        return Diagnosis(True, None, tuner.plan.policies != before, fit.scale, fit.obstacle, reference.masked)
    return Diagnosis(measured=False)


def examine_calls(tools: Tools, calls: Iterable[Batch]) -> Diagnosis:
    """The first finding among the models' calls of a step, the same on every rank."""
    # Ranks may have made different numbers of calls.
    found = (diagnose(tools.alone(), batch, thorough=True) for batch in reversed(list(calls)))
    own = next((one for one in found if one.bad_batch or one.widened), None)
    return next(filter(None, tools.ranks.gather(own)), Diagnosis())


def cure_exception(tools: Tools, batch: Batch, error: Exception) -> bool:
    """Whether the plan has been widened for a forward pass that raises `error` in 16 bits, and not in fp32."""
    if not tools.prober.may_be_precision(error):
        return False
    for wrapper in tools.models.ddp:
        # The pass that raised has had its broadcast of buffers. The other ranks do not expect another.
        wrapper.require_forward_param_sync = False
    tools = tools.alone()
    quick = diagnose(tools, batch)
    return quick.widened or (quick.measured and diagnose(tools, batch, thorough=True).widened)

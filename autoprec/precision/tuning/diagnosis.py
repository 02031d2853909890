"""Holding a batch that has failed against fp32, to tell a fault of precision from a bad batch."""

from __future__ import annotations

import dataclasses

from autoprec.errors import AutoPrecError
from autoprec.precision.profiling.probe import Batch, OutputKey, Reference
from autoprec.precision.tuning import causes
from autoprec.precision.tuning.context import Context


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    # Why the batch could not be measured, if it could not.
    unmeasured: str | None = None
    # Why the batch fails in fp32 too, if it does.
    bad_batch: str | None = None
    # Whether only its loss does, while its gradients are finite.
    is_empty: bool = False
    widened: bool = False
    # A loss scale that fits the batch.
    scale: float | None = None
    # Why no plan holds the batch, if none does.
    incurable: str | None = None
    masked: frozenset[OutputKey] = frozenset()


class Examination:
    """One failed batch. Its fp32 reference is computed once, however often it is diagnosed."""

    def __init__(self, context: Context, batch: Batch) -> None:
        self._context = context
        # Where the whole batch cannot be measured, its forward pass may still be.
        self._parts = [batch, batch.forward_only()] if batch.trains else [batch]
        self._references: dict[int, Reference] = {}

    def diagnose(self, thorough: bool = False) -> Diagnosis:
        """Widen the plan for the batch, if that can help. `thorough` also looks for faults in the backward pass."""
        before, failures = self._context.tuner.plan.policies, []
        for index in range(len(self._parts)):
            try:
                found = self._of_part(index, thorough)
                return dataclasses.replace(found, widened=self._context.tuner.plan.policies != before)
            except AutoPrecError:
                raise
            except Exception as error:
                failures.append(causes.cannot_measure(error))
        return Diagnosis(unmeasured=failures[0])

    def _of_part(self, index: int, thorough: bool) -> Diagnosis:
        prober, tuner, part = self._context.prober, self._context.tuner, self._parts[index]
        reference = self._references[index] = self._references.get(index) or prober.reference(part)
        if not reference.finite:
            return Diagnosis(
                bad_batch=causes.explain(prober, part), is_empty=part.trains and reference.has_finite_gradients
            )
        if thorough:
            fit = tuner.fit(prober, part, reference, self._context.scale.get_scale(), calibrate=False)
        else:
            fit = tuner.repair(prober, part, reference)
        return Diagnosis(scale=fit.scale, incurable=fit.incurable, masked=reference.masked)

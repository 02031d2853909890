"""The recovery ladder: what is tried when something fails in 16 bits, from the cheapest remedy on."""

from __future__ import annotations

import abc

from autoprec.precision.profiling.probe import Batch
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.diagnosis import Diagnosis, Examination


class Failure(abc.ABC):
    """A step's passes, a model's call, or a pass that has raised. Each remedy says whether it has cured the failure."""

    # What holding it against fp32 has shown so far.
    found = Diagnosis()

    def recover(self) -> bool:
        """Climb the ladder. False if nothing helps."""
        if self.at_half_the_scale() or self.under_a_wider_plan(thorough=False):
            return True
        if not self.found.incurable and self.at_a_lower_scale():
            return True
        is_explained = self.found.bad_batch or self.found.incurable or self.found.unmeasured
        if not is_explained and self.under_a_wider_plan(thorough=True):
            return True
        return not self.found.bad_batch and self.in_fp32()

    def at_half_the_scale(self) -> bool:
        """Most often the loss scale has just grown a step too far. That needs no profile."""
        return False

    @abc.abstractmethod
    def under_a_wider_plan(self, thorough: bool) -> bool:
        """Sets `found`. The first try goes by the forward pass's ranges, and a `thorough` one is a full search."""

    def at_a_lower_scale(self) -> bool:
        """Searches for a loss scale at which the backward pass holds."""
        return False

    def in_fp32(self) -> bool:
        """For this once."""
        return False


def cure_exception(context: Context, batch: Batch, error: Exception) -> bool:
    """Whether the plan has been widened for a pass that raises `error` in 16 bits, and not in fp32."""
    if not context.prober.may_be_precision(error):
        return False
    context.models.backend.after_failed_pass(is_real=True)
    return _Raised(Examination(context.alone(), batch)).recover()


class _Raised(Failure):
    """Whoever ran the pass runs it again."""

    def __init__(self, examination: Examination) -> None:
        self._examination = examination

    def under_a_wider_plan(self, thorough: bool) -> bool:
        found = self._examination.diagnose(thorough)
        # With no fp32 to fall back on, the full search is worth a try wherever the pass can be measured.
        self.found = Diagnosis(unmeasured=found.unmeasured)
        return found.widened

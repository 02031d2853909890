"""The remedies of the recovery ladder for a pass whose gradients cannot be used."""

from __future__ import annotations

import dataclasses
import math

from autoprec.core.figures import number
from autoprec.precision.planning.scale import SCALE_STEP, search_scale
from autoprec.precision.profiling.fp32 import InFp32
from autoprec.precision.tuning import causes
from autoprec.precision.tuning.context import Reading
from autoprec.precision.tuning.diagnosis import Examination
from autoprec.precision.tuning.ladder import Failure, cure_exception
from autoprec.session.passes import Pass

# Tries at a lower scale after the diagnosis has found nothing more, and where none could be made.
_BLIND_TRIES, _UNGUIDED_TRIES = 3, 10
# Two overflows within this many steps are a trend, and one alone is a spike.
_TREND = 8
_WITH_THESE_MASKS = " with this step's dropout masks."


@dataclasses.dataclass(frozen=True)
class Recovery:
    """Where a pass stands after the remedies."""

    reading: Reading
    # Why its batch was dropped, or counts as empty.
    bad_batches: tuple[str, ...] = ()
    # What keeps every plan from holding the batch, which has therefore run in fp32.
    incurable: str | None = None


def recover(failed: Pass, reading: Reading) -> Recovery:
    """Leave finite, true gradients, with those of the pass or without. `reading` is that of the pass as it ran."""
    context, unlabelled = failed.context, tuple[str, ...]()
    if not reading.overflowed and not (reading.loss and reading.loss_is_finite):
        # A batch without labels has a loss of NaN or 0, and gradients of 0. Finding that out needs no pass in fp32.
        reason = causes.without_labels(failed.batch.inputs)
        failed.is_empty = reason is not None
        unlabelled = tuple(causes.IN_FP32_TOO + one for one in dict.fromkeys(context.ranks.gather(reason)) if one)
        reading = context.read(failed.losses) if unlabelled else reading
    scale = context.scale.get_scale()
    # Outliers have pushed the scale down, and these gradients may have underflowed.
    if not reading.failed and reading.size is not None and context.scale.rise_for(reading.size):
        _note_scale(failed, scale, "the gradients have shrunk again, so the backward pass was replayed")
        reading = failed.replay()
    found = _FailedPass(failed, reading).outcome() if reading.failed else Recovery(reading)
    return dataclasses.replace(found, bad_batches=(*unlabelled, *found.bad_batches))


def cure_backward(failed: Pass, error: Exception) -> bool:
    """Whether the pass has been replayed under a plan in which its backward pass no longer raises `error`."""
    # Other ranks would be waiting for this one's gradients.
    if failed.context.ranks.size > 1 or failed.context.models.backend.replicates:
        return False
    failed.restore()
    if cured := cure_exception(failed.context, failed.batch, error):
        failed.rerun()
    return cured


class _FailedPass(Failure):
    """All ranks examine their passes together. If one fails in fp32 too, they all drop theirs."""

    def __init__(self, failed: Pass, reading: Reading) -> None:
        self._pass, self._context, self._reading = failed, failed.context, reading
        self._scale, self._scale_before = failed.context.scale, failed.context.scale.state_dict()
        self._examination = Examination(failed.context, failed.batch)
        self._ran_in_fp32 = False
        self._cause_in_fp32 = f"{causes.IN_FP32_TOO}only with this step's dropout masks."

    def outcome(self) -> Recovery:
        if not self.recover():
            self._pass.dropped = True
            return Recovery(self._pass.replay(), (self.found.bad_batch or self._cause_in_fp32,))
        bad_batches = (self.found.bad_batch,) if self.found.bad_batch else ()
        if self._ran_in_fp32:
            unmeasured = self.found.unmeasured
            how = f", and no plan could be fitted to it: {unmeasured}" if unmeasured else _WITH_THESE_MASKS
            return Recovery(self._reading, bad_batches, self.found.incurable or f"it is not finite in 16 bits{how}")
        if not self._context.ranks.together:
            self._scale.load_state_dict(self._scale_before)
        elif self._scale.get_scale() < self._scale_before["scale"]:
            self._choose_lasting_scale()
        return Recovery(self._reading, bad_batches)

    def at_half_the_scale(self) -> bool:
        if not (self._scale.scaling and self._reading.loss_is_finite):
            return False
        self._scale.back_off()
        if (reading := self._pass.replay()).failed:
            self._scale.load_state_dict(self._scale_before)
            return False
        self._reading = reading
        return True

    def under_a_wider_plan(self, thorough: bool) -> bool:
        """Hold the pass against fp32, fit plan and scale to it, and replay."""
        self._pass.rewind()
        found = self.found = self._examination.diagnose(thorough)
        self._pass.is_empty |= found.is_empty
        self._pass.dropped = found.bad_batch is not None and not found.is_empty
        self._scale.set_scale(min(self._scale.get_scale(), found.scale or math.inf))
        self._reading = self._pass.replay()
        return not self._reading.failed

    def at_a_lower_scale(self) -> bool:
        def peak_at(scale: float) -> float:
            self._scale.set_scale(scale)
            reading = self._reading = self._pass.replay()
            return math.nan if not reading.loss_is_finite else math.inf if reading.overflowed else 1.0

        start = self._scale.get_scale()
        if self._reading.overflowed and self._reading.loss_is_finite and self._scale.scaling:
            search_scale(peak_at, start / SCALE_STEP, _UNGUIDED_TRIES if self.found.unmeasured else _BLIND_TRIES)
        if self._reading.failed:
            self._scale.set_scale(start)
        return not self._reading.failed

    def in_fp32(self) -> bool:
        self._scale.load_state_dict(self._scale_before)
        try:
            with self._context.prober.in_fp32(), InFp32():
                self._reading = self._pass.replay()
        except Exception as error:
            self._cause_in_fp32 = causes.not_examined(causes.cannot_measure(error))
        self._ran_in_fp32 = not self._reading.failed
        return self._ran_in_fp32

    def _choose_lasting_scale(self) -> None:
        """A scale that fits one spike would make the ordinary batches after it underflow. Only a trend keeps it."""
        scale, progress, before = self._scale, self._context.progress, self._scale_before["scale"]
        if self._reading.size is not None:
            scale.rise_for(self._reading.size)
        if scale.get_scale() < (halved := before * scale.backoff_factor):
            if progress.last_fault < 0 or progress.steps - progress.last_fault > _TREND:
                scale.set_scale(halved)
            progress.last_fault = progress.steps
        _note_scale(self._pass, before, "the backward pass overflowed and was replayed")


def _note_scale(replayed: Pass, old: float, why: str) -> None:
    journal, new = replayed.context.journal, replayed.context.scale.get_scale()
    journal.note("scale", f"step {journal.step}: {why}. Loss scale {number(old)} -> {number(new)}.", loss_scale=new)

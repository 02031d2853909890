"""The remedies of the recovery ladder for a tape whose gradients cannot be used."""

from __future__ import annotations

import dataclasses
import math

from autoprec.planning.figures import number
from autoprec.planning.scale import SCALE_STEP, search_scale
from autoprec.runtime.fp32 import InFp32
from autoprec.runtime.tensors import to_host
from autoprec.session.tape import Tape
from autoprec.tuning import causes
from autoprec.tuning.context import Reading
from autoprec.tuning.diagnosis import Diagnosis, Examination
from autoprec.tuning.ladder import Failure, cure_exception

# Tries at a lower scale after the diagnosis has found nothing more, and where none could be made.
_BLIND_TRIES, _UNGUIDED_TRIES = 3, 10
# Two overflows within this many steps are a trend, and one alone is a spike.
TREND = 8
_WITH_THESE_MASKS = " with this step's dropout masks."


@dataclasses.dataclass(frozen=True)
class Recovery:
    """Where a tape stands after the remedies."""

    reading: Reading
    # Why batches were dropped, or count as empty.
    bad_batches: tuple[str, ...] = ()
    # What keeps every plan from holding the batches. If they pass all the same, they ran in fp32.
    obstacle: str | None = None


def recover(tape: Tape, reading: Reading) -> Recovery:
    """Leave finite, true gradients of the tape's live passes, dropping those that have none. `reading` is
    that of the passes as they ran."""
    found = _without_unlabelled(tape, reading)
    rest = _with_finite_gradients(tape, found.reading)
    return dataclasses.replace(rest, bad_batches=(*found.bad_batches, *rest.bad_batches))


def _with_finite_gradients(tape: Tape, reading: Reading) -> Recovery:
    if not reading.failed and reading.size is not None:
        reading = _at_a_higher_scale(tape, reading, reading.size)
    if not reading.failed:
        return Recovery(reading)
    failure = _FailedTape(tape, reading)
    return failure.cured() if failure.recover() else failure.dropped()


def cure_backward(tape: Tape, error: Exception) -> bool:
    """Whether the tape has been replayed under a plan in which its last backward pass no longer raises `error`."""
    # Other ranks would be waiting for this one's gradients.
    if tape.context.prober.ranks.size > 1 or tape.context.models.ddp or not tape.live:
        return False
    tape.live[-1].rewind()
    if cured := cure_exception(tape.context, tape.live[-1].batch, error):
        tape.rerun()
    return cured


def _at_a_higher_scale(tape: Tape, reading: Reading, size: float) -> Reading:
    """Outliers have pushed the scale down, and these gradients may have underflowed."""
    old = tape.context.scale.get_scale()
    if not tape.context.scale.rise_for(size):
        return reading
    _note_scale(tape, old, "the gradients have shrunk again, so the backward pass was replayed")
    return tape.replay()


def _without_unlabelled(tape: Tape, reading: Reading) -> Recovery:
    """A batch without labels has a loss of NaN or 0, and gradients of 0. Telling so needs no pass in fp32."""
    if reading.overflowed or (reading.loss and reading.loss_is_finite):
        return Recovery(reading)
    reasons = []
    for entry, loss in zip(tape.live, to_host(tape.losses), strict=True):
        if not (loss and math.isfinite(loss)) and (reason := causes.without_labels(entry.batch.inputs)):
            entry.is_empty = True
            reasons.append(f"{causes.IN_FP32_TOO}{reason}")
    told = tuple(dict.fromkeys(reason for rank in tape.context.ranks.gather(reasons) for reason in rank))
    return Recovery(tape.context.read(tape.losses) if told else reading, told)


class _FailedTape(Failure):
    """Passes that fail in fp32 too are dropped on the way, and the remedies go on for the others."""

    def __init__(self, tape: Tape, reading: Reading) -> None:
        self._tape, self._context, self._reading, self._passes = tape, tape.context, reading, tape.live
        self._scale, self._scale_before = tape.context.scale, tape.context.scale.state_dict()
        # Of this rank's passes, by their index.
        self._examinations: list[Examination] = []
        self._diagnoses: dict[int, Diagnosis] = {}
        self._in_step = True
        self._bad_batches: tuple[str, ...] = ()
        self._ran_in_fp32 = False

    def at_half_the_scale(self) -> bool:
        if not (self._scale.scaling and self._reading.loss_is_finite):
            return False
        self._scale.back_off()
        if (reading := self._tape.replay()).failed:
            self._scale.load_state_dict(self._scale_before)
            return False
        self._reading = reading
        return True

    def under_a_wider_plan(self, thorough: bool) -> bool:
        context, passes = self._context, list(enumerate(self._passes))
        if thorough:
            # No scale helps and no forward pass overflows, as when a NaN is born in the backward pass.
            return self._examine([index for index, entry in passes if not entry.dropped], thorough)
        # Ranks with as many passes examine them in step, and drop the same ones. Otherwise each does without the rest.
        self._in_step = len(set(context.ranks.gather(len(passes)))) == 1
        self._examinations = [Examination(context if self._in_step else context.alone(), e.batch) for _, e in passes]
        losses = to_host([entry.loss.sum() for entry in self._passes])
        if self._examine([index for index, entry in passes if not (math.isfinite(losses[index]) or entry.is_empty)]):
            return True
        return self._examine([index for index, entry in passes if not (index in self._diagnoses or entry.is_empty)])

    def at_a_lower_scale(self) -> bool:
        def peak_at(scale: float) -> float:
            self._scale.set_scale(scale)
            reading = self._reading = self._tape.replay()
            return math.nan if not reading.loss_is_finite else math.inf if reading.overflowed else 1.0

        start = self._scale.get_scale()
        if self._reading.overflowed and self._reading.loss_is_finite and self._scale.scaling:
            search_scale(peak_at, start / SCALE_STEP, _UNGUIDED_TRIES if self.found.unmeasured else _BLIND_TRIES)
        if self._reading.failed:
            self._scale.set_scale(start)
        return not self._reading.failed

    def in_fp32(self) -> bool:
        self._scale.load_state_dict(self._scale_before)
        cause = f"{causes.IN_FP32_TOO}only with this step's dropout masks, or together with the step's other batches."
        try:
            with self._context.prober.in_fp32(), InFp32():
                self._reading = self._tape.replay()
        except Exception as error:
            cause = causes.not_examined(causes.cannot_measure(error))
        self._ran_in_fp32 = not self._reading.failed
        self._bad_batches += () if self._ran_in_fp32 else (cause,)
        return self._ran_in_fp32

    def cured(self) -> Recovery:
        if self._ran_in_fp32:
            unmeasured = self.found.unmeasured
            how = f", and no plan could be fitted to it: {unmeasured}" if unmeasured else _WITH_THESE_MASKS
            return Recovery(
                self._reading, self._bad_batches, self.found.obstacle or f"it is not finite in 16 bits{how}"
            )
        if not self._context.ranks.together:
            self._scale.load_state_dict(self._scale_before)
        elif self._scale.get_scale() < self._scale_before["scale"]:
            if self._reading.size is not None:
                self._scale.rise_for(self._reading.size)
            _settle_scale(self._tape, self._scale_before)
        return Recovery(self._reading, self._bad_batches)

    def dropped(self) -> Recovery:
        for entry in self._tape.passes:
            entry.dropped = True
        return Recovery(self._tape.replay(), self._bad_batches)

    def _examine(self, indices: list[int], thorough: bool = False) -> bool:
        """Hold these passes against fp32, fit plan and scale to them, and replay. True if the tape is then sound."""
        ranks = self._context.ranks
        if not any(wanted := ranks.gather(indices)):
            return False
        for index in sorted(set().union(*wanted)) if self._in_step else indices:
            entry = self._passes[index]
            self._tape.rewind()
            entry.rewind()
            own = self._diagnoses[index] = self._examinations[index].diagnose(thorough)
            entry.is_empty |= own.is_empty
            entry.dropped = own.bad_batch is not None and not own.is_empty
        found = [
            one for rank in ranks.gather([*self._diagnoses.values()])[: 1 if self._in_step else None] for one in rank
        ]
        self._bad_batches = tuple(one.bad_batch for one in found if one.bad_batch)
        self.found = Diagnosis(
            unmeasured=next(filter(None, (one.unmeasured for one in found)), None),
            obstacle=next(filter(None, (one.obstacle for one in found)), None),
        )
        self._scale.set_scale(min([self._scale.get_scale(), *filter(None, (one.scale for one in found))]))
        self._reading = self._tape.replay()
        return not self._reading.failed


def _settle_scale(tape: Tape, before: dict[str, float]) -> None:
    """A scale that fits one spike would make the ordinary batches after it underflow, so only a trend keeps it."""
    scale, progress = tape.context.scale, tape.context.progress
    halved = before["scale"] * scale.backoff_factor
    if scale.get_scale() < halved:
        if progress.last_fault < 0 or progress.steps - progress.last_fault > TREND:
            scale.set_scale(halved)
        progress.last_fault = progress.steps
    _note_scale(tape, before["scale"], "the backward pass overflowed and was replayed")


def _note_scale(tape: Tape, old: float, why: str) -> None:
    journal, new = tape.context.journal, tape.context.scale.get_scale()
    journal.note("scale", f"step {journal.step}: {why}. Loss scale {number(old)} -> {number(new)}.", loss_scale=new)

"""`Step`: one optimizer step, from its first batch to its outcome."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from autoprec.planning.figures import number
from autoprec.planning.progress import Outcome
from autoprec.planning.scale import SCALE_STEP
from autoprec.profiling.probe import Batch
from autoprec.runtime.tensors import to_host
from autoprec.session.recovery import cure_backward, recover
from autoprec.session.tape import Tape
from autoprec.tuning import causes
from autoprec.tuning.context import Context, Reading
from autoprec.tuning.verifier import Verifier


@dataclasses.dataclass
class _Account:
    """What has become of a step's passes. A check that all ranks make turns each figure into their mean."""

    loss: float = 0.0
    kept: float = 0.0
    dropped: float = 0.0
    # How many checks have found a batch with nothing to learn from. Such a batch counts as dropped too.
    empty: float = 0.0
    in_fp32: float = 0.0
    # How many bad batches only one rank knows of.
    untold: float = 0.0
    # Whether a rank's passes call for a check that was not scheduled.
    news: float = 0.0


class Step:
    """Its passes go on a tape, to be replayed. One that cannot be is *open*: if it fails, so does the step.

    The whole step is checked once and replayed as a whole, which takes one sync and no copy of the summed gradients.
    """

    def __init__(self, context: Context, verifier: Verifier) -> None:
        # Whether a model has been called for this step, and whether a loss has been differentiated.
        self.begun = self.has_passes = False
        self.updated: list[torch.optim.Optimizer] = []
        self.tape: Tape | None = None
        # Why a model's call has failed since the last check, if one has.
        self.failed_call: str | None = None
        self._context, self._verifier = context, verifier
        # The losses of open passes, until a check reads them.
        self._unread: list[torch.Tensor] = []
        self._untold: list[str] = []
        self._account = _Account()
        self._cause: str | None = None
        self._replayed = self._has_lowered_scale = self._has_failed = False
        # Whether to apply the gradients, and which gradients that was decided on. None until a check.
        self._verdict: bool | None = None
        self._versions: list[tuple[int, int]] | None = None

    @property
    def loss(self) -> float:
        """The sum over the passes that have been checked and kept."""
        return self._account.loss

    @property
    def is_checked(self) -> bool:
        return self._verdict is not None

    @property
    def is_sound(self) -> bool:
        """Whether nothing has gone wrong so far."""
        return self._cause is None and not self._untold and self.failed_call is None

    def has_nonzero_loss(self) -> bool:
        """Of the passes that are not checked yet. This syncs."""
        return any(to_host(self.tape.losses if self.tape else self._unread))

    def forward(self, batch: Batch, cure: Callable[[Any], bool], every_leaf: bool) -> torch.Tensor:
        self.tape = self.tape or Tape(self._context, of_records=False, is_first=not self.has_passes)
        return self.tape.run(batch, cure, every_leaf)

    def add_record(self, batch: Batch | None, loss: torch.Tensor) -> Tape | None:
        """Before the backward pass of a loss that `batch` gives again. Without one, or a tape, the pass is open."""
        if self.tape and not (batch and self.tape.of_records and self.tape.is_intact):
            self.give_up_tape()
        if batch is None or self._unread:
            self._context.gradients.admit_guests(loss)
            self._unread.append(loss.detach().sum())
            return None
        self.tape = self.tape or Tape(self._context, of_records=True, is_first=not self.has_passes)
        self.tape.add_record(batch, loss)
        return self.tape

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss`, for a backward pass that makes any earlier verdict void."""
        self._verdict, self.has_passes = None, True
        if self.tape:
            self.tape.note_backward()
        return self._context.scaled(loss)

    def reopen(self) -> None:
        """A backward pass may follow that does not come here."""
        self._verdict = None

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        try:
            self.scaled(loss).backward(**kwargs)
        except Exception as error:
            if not (self.tape and cure_backward(self.tape, error)):
                raise

    def give_up_tape(self) -> None:
        """Its passes become open ones, with their gradients as they are."""
        tape, self.tape = self.tape, None
        if tape is not None:
            self._unread += tape.losses
            tape.close()

    def check(self, together: bool, is_last: bool = False) -> torch.Tensor | None:
        """Make the gradients true and decide the step, in one host sync unless something is wrong.

        Returns the loss of the tape's passes, if there are any. It costs nothing if the gradients are as the last
        check left them. Unless all ranks check `together`, the passes are made sound and the step stays undecided.
        After one that `is_last`, only a further backward pass calls for another.
        """
        context, gradients = self._context if together else self._context.alone(), self._context.gradients
        if self.is_checked and self.tape is None and (self._versions is None or self._versions == gradients.versions()):
            return None
        passes = self.tape.live if self.tape and context.ranks.together else []
        self._account.news = float(self._verifier.has_news([entry.batch for entry in passes]))
        if self.tape and not self.tape.is_intact:
            self.give_up_tape()
        tape, loss = self.tape, None
        if tape is None and not context.ranks.together:
            gradients.unscale()
            return None
        losses, self._unread = tape.losses if tape else self._unread, []
        reading = self._agreed(context.read(losses, dataclasses.astuple(self._account), self.is_checked), context)
        is_stale = self._account.news and self._verifier.catch_up([(entry.batch, entry.rewind) for entry in passes])
        if is_stale and all(context.ranks.gather(tape is not None)) and tape:
            with context.models.rehearsal(), tape.keeping_state():
                reading, losses = tape.replay(), tape.losses
        is_plain = not reading.failed and reading.size is None and reading.loss != 0
        if not is_plain and all(context.ranks.gather(tape is not None)) and tape:
            tape.context = context
            reading = self._recovered(tape, reading)
        elif not is_plain:
            reading = self._judge_open_passes(reading)
        if tape is not None:
            nothing = torch.full((), math.nan, device=context.ranks.device)
            losses = losses if is_plain else tape.losses
            loss = torch.stack(losses).sum() if losses else nothing
            self.tape, self._replayed = None, self._replayed or tape.replayed
            tape.close()
        gradients.dismiss_guests()
        self._account.loss += reading.loss
        self._account.kept += reading.passes
        self.failed_call, self._has_failed = None, self._has_failed or reading.failed
        if context.ranks.together:
            self._verdict = not reading.failed and self._has_gradients()
            self._versions = None if is_last else gradients.versions()
            context.progress.scale_in_doubt = reading.overflowed and reading.loss_is_finite
        return loss

    @property
    def is_idle(self) -> bool:
        """Whether nothing has failed. Without gradients, such a step changes no weight, and still moves a scheduler."""
        return not (self._account.dropped or self._has_failed)

    def applies(self) -> bool:
        return bool(self._verdict)

    def abandon(self) -> None:
        """After an exception: undo the closures' passes that have not been checked."""
        if self.tape is not None and not self.tape.of_records:
            self.tape.rewind()
            self.tape.close()
            self.tape = None
            self._context.gradients.dismiss_guests()

    def outcome(self, gradient_error: float | None) -> Outcome:
        account, number = self._account, self._context.journal.step
        if not self.applies():
            why = self._cause or f"the gradients of step {number} were not finite."
            return Outcome(False, math.nan, why, gradient_error=gradient_error)
        loss = account.loss * (1 + account.dropped / account.kept) if account.kept else math.nan
        cause = (self._cause or f"step {number} had to run in fp32.") if account.in_fp32 else None
        cause = self._cause if account.empty and not account.kept else cause
        return Outcome(True, loss, cause, self._replayed or account.dropped > 0, gradient_error)

    def _recovered(self, tape: Tape, reading: Reading) -> Reading:
        context = tape.context
        with context.models.rehearsal(), torch.enable_grad(), tape.keeping_state():
            found = recover(tape, reading)
        if found.bad_batches:
            self._account.empty += any(context.ranks.gather(any(entry.is_empty for entry in tape.live)))
        for cause in dict.fromkeys(found.bad_batches):
            self._bad_batch(cause, context)
        self._account.dropped += reading.passes - found.reading.passes
        if found.obstacle:
            self._account.in_fp32 += 1
            self._cause = f"step {context.journal.step} had to run in fp32: {found.obstacle}"
            context.journal.warn_counted("fp32_step", self._cause, found.obstacle)
        return found.reading

    def _judge_open_passes(self, reading: Reading) -> Reading:
        """All that can be done for them is what torch's own scaler does."""
        context = self._context
        scale, journal = context.scale, context.journal
        if reading.failed and self._has_lowered_scale:
            return reading
        if not reading.loss_is_finite:
            cause = next(filter(None, context.ranks.gather(self.failed_call)), causes.OUTSIDE_THE_MODEL)
            self._bad_batch(cause, context)
            if not reading.overflowed:
                self._account.dropped, self._account.empty = self._account.dropped + reading.passes, 1.0
                return dataclasses.replace(reading, loss=0.0, passes=0.0)
        elif reading.overflowed:
            self._cause, self._has_lowered_scale = f"the gradients of step {journal.step} were not finite.", True
            # A scale that was never measured may be far too high.
            is_a_guess = context.progress.warmup_left and not context.progress.calibrated
            scale.set_scale(scale.get_scale() / SCALE_STEP) if is_a_guess else scale.back_off()
            now = f" The loss scale is now {number(scale.get_scale())}." if scale.scaling else ""
            journal.warn("scale", f"{self._cause} The step is skipped.{now}", loss_scale=scale.get_scale())
        elif reading.size is not None and scale.rise_for(reading.size):
            message = f"step {journal.step}: the gradients have shrunk again, and may have lost their lower bits."
            now = f"The loss scale is back at {number(scale.get_scale())}."
            journal.note("scale", f"{message} {now}", loss_scale=scale.get_scale())
        return reading

    def _bad_batch(self, cause: str, context: Context) -> None:
        """Follow `on_bad_batch`. What one rank has found alone waits until all can hear of it."""
        if context.ranks.together:
            self._tell(cause)
        else:
            self._untold.append(cause)
            self._account.untold += 1

    def _tell(self, cause: str) -> None:
        journal = self._context.journal
        self._cause = f"a batch of step {journal.step} {cause}"
        if self._context.config.on_bad_batch == "raise":
            raise journal.stop(self._cause)
        journal.warn_counted(
            "bad_batch", f"{self._cause} It adds no gradient; plan and loss scale stay as they are.", cause
        )

    def _agreed(self, reading: Reading, context: Context) -> Reading:
        """Take over the ranks' common account, which has come back with `reading`."""
        self._account = _Account(*reading.figures)
        if context.ranks.together and self._account.untold:
            untold, self._untold, self._account.untold = self._untold, [], 0.0
            for message in dict.fromkeys(one for rank in context.ranks.gather(untold) for one in rank):
                self._tell(message)
        return reading

    def _has_gradients(self) -> bool:
        """A step without any counts as skipped, so that a run which learns nothing cannot pass unnoticed."""
        exist = self._context.gradients.exist
        if not exist and self._cause is None:
            self._cause = (
                f"the loss of step {self._context.journal.step} depended on no parameter that an optimizer holds."
            )
        account = self._account
        return exist and bool(account.kept or account.empty or not account.dropped)

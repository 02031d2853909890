"""`Step`: one optimizer step, from its first batch to its outcome."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from autoprec._compat.torch_private import graph_nodes
from autoprec.core.figures import number
from autoprec.core.progress import Outcome
from autoprec.core.sizes import Sizes
from autoprec.core.tensors import to_host
from autoprec.precision.planning.scale import SCALE_STEP
from autoprec.precision.tuning import causes
from autoprec.precision.tuning.context import Context, Reading
from autoprec.precision.tuning.verifier import Verifier
from autoprec.session.passes import Pass
from autoprec.session.recovery import cure_backward, recover


@dataclasses.dataclass
class _Account:
    """What has become of a step's passes. A check that all ranks make turns each figure into their mean."""

    loss: float = 0.0
    kept: float = 0.0
    dropped: float = 0.0
    # How many checks have found a batch with nothing to learn from. Such a batch counts as dropped too.
    empty: float = 0.0
    in_fp32: float = 0.0
    # How many backward passes have overflowed, and were replayed.
    overflowed: float = 0.0
    # How many bad batches only one rank knows of.
    unreported: float = 0.0
    # Whether a rank's passes call for a check that was not scheduled.
    needs_check: float = 0.0


class Step:
    """A steady step only adds up gradients, and checks them once. If they are not finite, it is skipped.

    A batch that is `repeatable` is checked by itself, and can be recovered.
    """

    def __init__(self, context: Context, verifier: Verifier) -> None:
        # Whether a model has been called for this step, and whether a loss has been differentiated.
        self.begun = self.has_passes = False
        self.updated: list[torch.optim.Optimizer] = []
        # The batch under way, if it can be run again.
        self.repeatable: Pass | None = None
        # The autograd nodes of the losses that closures have given, and whether the last loss came from those alone.
        self.closures: set[Any] = set()
        self.is_of_closures = False
        # Whether it has failed, and the cause could not be looked into.
        self._is_unexplained = False
        # The largest of its inputs, and for messages the last of them.
        self.sizes: Sizes = {}
        self.inputs: Mapping[str, Any] = {}
        # Why a model's call has failed since the last check, if one has.
        self.failed_call: str | None = None
        self._context, self._verifier = context, verifier
        # The losses of the other batches, until a check reads them.
        self._unread: list[torch.Tensor] = []
        self._unreported: list[str] = []
        self._account = _Account()
        self._cause: str | None = None
        self._replayed = self._has_failed = False
        # Whether to apply the gradients. None until a check.
        self._verdict: bool | None = None
        # The versions of the gradients that this was decided on. None if they were final.
        self._versions: list[tuple[int, int]] | None = None

    @property
    def loss(self) -> float:
        """The sum over the passes that have been checked and kept."""
        return self._account.loss

    @property
    def is_checked(self) -> bool:
        return self._verdict is not None

    @property
    def has_no_fault(self) -> bool:
        """Whether nothing has gone wrong so far."""
        return self._cause is None and not self._unreported and self.failed_call is None

    def has_nonzero_loss(self) -> bool:
        """Of the passes that are not checked yet. This syncs."""
        return any(to_host(self._losses))

    def comes_from_closures(self, loss: torch.Tensor) -> bool:
        """Whether `loss` has no other terms. Only then would running a closure again give all its gradient."""
        known, self.closures = self.closures, set()
        nodes = graph_nodes([loss], stop=known.__contains__)
        self.is_of_closures = bool(known) and all(node in known or node.next_functions for node in nodes)
        if not (self.is_of_closures and len(known) == 1):
            self.repeatable = None
        return self.is_of_closures

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss`, for a backward pass that makes any earlier verdict void."""
        self._verdict, self.has_passes = None, True
        if self.repeatable:
            self.repeatable.is_synced = self._context.models.backend.averages_this_pass
        else:
            self._unread.append(loss.detach().sum())
        return self._context.scaled(loss)

    def count_pass(self, loss: torch.Tensor) -> None:
        """One that an engine has made."""
        self.has_passes = True
        self._unread.append(loss.detach().sum())

    def follow_engine(self, has_applied: bool) -> None:
        """In the place of `check`, after an engine has checked the gradients and used them up. It takes one sync."""
        context, account, losses = self._context, self._account, self._unread
        account.needs_check = float(self._verifier.needs_catching_up(self.sizes))
        reading = self._merged_with_ranks(context.read(losses, dataclasses.astuple(account)), context)
        if self._account.needs_check:
            self._verifier.catch_up(self.sizes)
        reading = dataclasses.replace(reading, overflowed=not has_applied)
        reading = self._without_replay(reading, losses) if reading.failed or reading.loss == 0 else reading
        self._account.loss, self._account.kept = reading.loss, reading.passes
        self._unread, self._verdict = [], has_applied

    def reopen(self) -> None:
        """Have the gradients checked again before they are applied."""
        self._verdict = None

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        try:
            self.scaled(loss).backward(**kwargs)
        except Exception as error:
            if not (self.repeatable and cure_backward(self.repeatable, error)):
                raise

    def fail(self, why: str) -> None:
        """For gradients that are wrong, though they may be finite."""
        journal = self._context.journal
        self._cause, self._has_failed = f"step {journal.step} {why}", True
        journal.warn("scale", f"{self._cause} The step is skipped.")

    def stop_repeating(self) -> None:
        """The batch under way counts as any other, with its gradients as they are."""
        self._unread, self.repeatable = self._losses, None

    def check(self, together: bool, are_final: bool = False) -> torch.Tensor | None:
        """Unscale the gradients and decide the step, in one host sync unless something is wrong.

        Returns the loss of a repeatable batch. It costs nothing if the gradients are as the last check left them.
        Unless all ranks check `together`, that batch is recovered if need be, and the step stays undecided. If the
        gradients `are_final`, only a further backward pass calls for another check.
        """
        context, gradients = self._context if together else self._context.alone(), self._context.gradients
        is_unchanged = self.is_checked and (self._versions is None or self._versions == gradients.versions())
        if is_unchanged and self.repeatable is None:
            # They may carry the loss scale again, which gives a sharded tensor no new version.
            gradients.rescale(1.0)
            return None
        # What is wrong may be the fault of an earlier batch.
        if self._unread or self._has_failed:
            self.stop_repeating()
        last, losses = self.repeatable, self._losses
        if last is None and not context.ranks.together:
            gradients.unscale()
            return None
        self._unread, self.repeatable = [], None
        self._account.needs_check = float(context.ranks.together and self._verifier.needs_catching_up(self.sizes))
        reading = self._merged_with_ranks(
            context.read(losses, dataclasses.astuple(self._account), self.is_checked), context
        )
        if self._account.needs_check:
            reading = self._verified_late(last, reading, context)
        if reading.failed or reading.size is not None or (reading.passes and reading.loss == 0):
            can_repeat = all(context.ranks.gather(last is not None))
            reading = (
                self._recovered(last, reading, context)
                if can_repeat and last
                else self._without_replay(reading, losses)
            )
        gradients.forget_other_leaves()
        self._account.loss += reading.loss
        self._account.kept += reading.passes
        self._replayed |= last is not None and last.replayed
        self.failed_call, self._has_failed = None, self._has_failed or reading.failed
        if context.ranks.together:
            self._verdict = not self._has_failed and self._has_gradients()
            self._versions = None if are_final else gradients.versions()
        return (last.losses or [torch.full((), math.nan, device=context.ranks.device)])[0] if last else None

    @property
    def nothing_failed(self) -> bool:
        """Whether nothing has failed. Without gradients, such a step changes no weight, and still moves a scheduler."""
        return not (self._account.dropped or self._has_failed)

    @property
    def leaves_doubt(self) -> bool:
        """Whether the next steps may fail as this one has, and must be ready to recover."""
        return self._is_unexplained or self._account.in_fp32 + self._account.overflowed > 0

    @property
    def failed_on_all_ranks(self) -> bool:
        """Whether all ranks have found it to have failed."""
        return self._has_failed and self.is_checked

    def applies(self) -> bool:
        return bool(self._verdict)

    def abandon(self) -> None:
        """After an exception: undo a closure's pass that has not been checked."""
        last, self.repeatable = self.repeatable, None
        self.closures.clear()
        if last is not None and not last.is_record:
            last.rewind()
            self._context.gradients.forget_other_leaves()

    def outcome(self, gradient_error: float | None) -> Outcome:
        account, step = self._account, self._context.journal.step
        if not self.applies():
            why = self._cause or f"the gradients of step {step} were not finite."
            return Outcome(False, math.nan, why, gradient_error=gradient_error)
        loss = account.loss * (1 + account.dropped / account.kept) if account.kept else math.nan
        cause = (self._cause or f"step {step} had to run in fp32.") if account.in_fp32 else None
        cause = self._cause if account.empty and not account.kept else cause
        return Outcome(True, loss, cause, self._replayed or account.dropped > 0, gradient_error)

    @property
    def _losses(self) -> list[torch.Tensor]:
        return [*self._unread, *(self.repeatable.losses if self.repeatable else ())]

    def _verified_late(self, last: Pass | None, reading: Reading, context: Context) -> Reading:
        """For a batch that only its own pass has shown to need a check against fp32."""
        sizes, self.sizes = self.sizes, {}
        if not all(context.ranks.gather(last is not None)) or last is None:
            if self._verifier.catch_up(sizes):
                self.fail("ran without the loss scale that its plan needs.")
            return reading
        if self._verifier.catch_up(sizes, last.batch, last.restore):
            with context.models.in_a_pass(), last.keeping_state():
                return last.replay()
        return reading

    def _recovered(self, last: Pass, reading: Reading, context: Context) -> Reading:
        last.context = context
        with context.models.in_a_pass(), torch.enable_grad(), last.keeping_state():
            found = recover(last, reading)
        if found.bad_batches:
            self._account.empty += any(context.ranks.gather(last.is_empty))
        for cause in dict.fromkeys(found.bad_batches):
            self._bad_batch(cause, context)
        self._account.dropped += reading.passes - found.reading.passes
        self._account.overflowed += reading.overflowed and reading.loss_is_finite and not found.bad_batches
        if found.incurable:
            self._account.in_fp32 += 1
            self._cause = f"step {context.journal.step} had to run in fp32: {found.incurable}"
            context.journal.warn_counted("fp32_step", self._cause, found.incurable)
        return found.reading

    def _without_replay(self, reading: Reading, losses: list[torch.Tensor]) -> Reading:
        """For batches that cannot be run again: do what torch's own scaler does, and measure the next steps."""
        context = self._context
        scale, journal = context.scale, context.journal
        if cause := self._cause_of_bad_loss(reading):
            self._is_unexplained |= not cause.startswith(causes.IN_FP32_TOO)
            # A term that has overflowed may have lost its gradient. With no labels, a loss is NaN or 0.
            if reading.overflowed or math.isinf(reading.loss):
                self._report_bad_batch(cause, "The step is skipped.")
                return reading
            self._report_bad_batch(cause, "The gradients are finite, so the step is taken.")
            kept = context.read([loss for loss in losses if loss and loss.isfinite()])
            self._account.dropped, self._account.empty = self._account.dropped + reading.passes - kept.passes, 1.0
            return kept
        if reading.overflowed and not self._has_failed:
            self._cause, self._is_unexplained = f"the gradients of step {journal.step} were not finite.", True
            context.progress.last_fault = context.progress.steps
            # A scale that was never measured may be far too high.
            is_a_guess = context.progress.warmup_left and not context.progress.calibrated
            scale.set_scale(scale.get_scale() / SCALE_STEP) if is_a_guess else scale.back_off()
            now = f" The loss scale is now {number(scale.get_scale())}." if scale.scaling else ""
            journal.warn("scale", f"{self._cause} The step is skipped.{now}", loss_scale=scale.get_scale())
        elif not reading.failed and reading.size is not None and scale.rise_for(reading.size):
            message = f"step {journal.step}: the gradients have shrunk again, and may have lost their lower bits."
            now = f"The loss scale is back at {number(scale.get_scale())}."
            journal.note("scale", f"{message} {now}", loss_scale=scale.get_scale())
        return reading

    def _cause_of_bad_loss(self, reading: Reading) -> str | None:
        """A batch without labels has a loss of NaN or 0."""
        if (reading.loss and reading.loss_is_finite) or not reading.passes:
            return None
        unlabelled = causes.without_labels(self.inputs)
        known = causes.IN_FP32_TOO + unlabelled if unlabelled else None if reading.loss_is_finite else self.failed_call
        unknown = None if reading.loss_is_finite else causes.NOT_EXAMINED
        return next(filter(None, self._context.ranks.gather(known)), unknown)

    def _bad_batch(self, cause: str, context: Context) -> None:
        """Follow `on_bad_batch`. What one rank has found alone waits until all can hear of it."""
        if context.ranks.together:
            self._report_bad_batch(cause)
        else:
            self._unreported.append(cause)
            self._account.unreported += 1

    def _report_bad_batch(self, cause: str, outcome: str = "It adds no gradient.") -> None:
        journal = self._context.journal
        self._cause = f"a batch of step {journal.step} {cause}"
        if self._context.config.on_bad_batch == "raise" and cause != causes.NOT_EXAMINED:
            raise journal.stop(self._cause)
        journal.warn_counted("bad_batch", f"{self._cause} {outcome} Plan and loss scale stay as they are.", cause)

    def _merged_with_ranks(self, reading: Reading, context: Context) -> Reading:
        """Take over the ranks' common account, which has come back with `reading`."""
        self._account = _Account(*reading.figures)
        if context.ranks.together and self._account.unreported:
            unreported, self._unreported, self._account.unreported = self._unreported, [], 0.0
            for message in dict.fromkeys(one for rank in context.ranks.gather(unreported) for one in rank):
                self._report_bad_batch(message)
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

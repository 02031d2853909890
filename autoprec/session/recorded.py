"""`RecordedLoss`: the backward pass of a loss that the user's own code has computed, and its verification."""

from __future__ import annotations

import math
from typing import Any

import torch

from autoprec.calls.auxiliary.finder import AuxiliaryFinder
from autoprec.calls.loss_code import LossCode
from autoprec.own_errors import raise_if_own, tolerated
from autoprec.profiling.probe import Batch
from autoprec.profiling.sketch import distance, sketch
from autoprec.replay.record import Record
from autoprec.runtime.code import outside_code
from autoprec.runtime.gradients import Taken
from autoprec.runtime.hooks import Hook, noting_changes, without_hooks
from autoprec.runtime.tensors import to_host
from autoprec.session.step import Step
from autoprec.session.tape import Tape
from autoprec.storage.journal import logger
from autoprec.tuning import causes
from autoprec.tuning.audit import Audit
from autoprec.tuning.context import Context
from autoprec.tuning.verifier import Verifier

# How far a replay may be from the real pass, relative to its size. Atomic sums on a GPU differ from run to run.
_ALIKE = 0.02


class RecordedLoss:
    """The real backward pass always comes first. It frees the activations, and it shows what a replay must give."""

    def __init__(
        self, context: Context, loss_code: LossCode, finder: AuxiliaryFinder, verifier: Verifier, audit: Audit
    ) -> None:
        self._context, self._loss_code, self._finder = context, loss_code, finder
        self._verifier, self._audit = verifier, audit
        # The step in which a test has begun to wait for DDP to sync a pass.
        self._waits_since: int | None = None

    def backward(self, step: Step, loss: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """Add the gradients of `loss`. True if they have to be checked at once."""
        code, models = self._loss_code, self._context.models
        record, inputs = code.recorder.record_of(loss), code.inputs
        is_stale, keeps_graph = code.stop(), kwargs.get("retain_graph") or kwargs.get("create_graph")
        self._verifier.after_forward()
        is_candidate = self._verifier.is_due or self._verifier.is_longer(record.sizes)
        wanted = is_candidate and self._verifier.wants(record.kind, record.sizes)
        is_tested = wanted or (code.records and code.is_faithful is None)
        batch = None
        if self._can_replay(record, kwargs, is_tested):
            batch = Batch(record.replay, True, inputs, bool(record.unseen), record.sizes)
            batch = self._finder.repeatable(batch, guarded=True)
        is_tested = is_tested and self._has_all_ranks()
        with outside_code(), models.rehearsal(), models.no_autocast():
            models.reduce_every_backward()
            tape = step.add_record(batch, loss)
            weights, changing = self._context.gradients.weights if is_tested else (), set[Hook]()
            with noting_changes(weights, changing):
                is_stale = self._real_backward(step, loss, batch if tape else None, is_stale, kwargs)
            if is_tested:
                with without_hooks(weights, lambda hook: hook not in changing):
                    self._test(step, record, is_stale, wanted)
        if keeps_graph and code.records:
            code.recorder.start(code.is_thorough, in_loss=True)
        return bool(tape and batch and batch.shares_graph)

    def free(self, loss: torch.Tensor) -> None:
        """Only a backward pass frees a graph that was kept, which would otherwise outlive the next forward pass."""
        gradients = self._context.gradients
        undone, no_hooks = self._context.prober.snapshots.undone(), without_hooks(gradients.weights)
        with tolerated(), undone, no_hooks, gradients.set_aside():
            gradients.trial_backward(loss * 0)

    def _has_all_ranks(self) -> bool:
        """Ranks may make different numbers of passes that DDP does not sync, so a test waits for the one that it does.

        A run that has gone a whole step without one, as under local SGD, waits no longer.
        """
        steps = self._context.progress.steps
        if self._context.for_batch() is self._context:
            self._waits_since = None
            return True
        self._waits_since = steps if self._waits_since is None else self._waits_since
        return self._waits_since < steps

    def _can_replay(self, record: Record, kwargs: dict[str, Any], is_tested: bool) -> bool:
        context, code = self._context, self._loss_code
        is_plain = all(value is None or value is False for key, value in kwargs.items() if key != "retain_graph")
        if not (code.records and is_plain and record.is_intact and (is_tested or code.is_faithful)):
            return False
        # A replay has to go through the real graph of what the record has not seen. Keeping that costs memory.
        worth_keeping = (is_tested or context.progress.scale_in_doubt) and not context.models.sharded
        return not record.unseen or (worth_keeping and record.unseen_can_repeat)

    def _real_backward(
        self, step: Step, loss: torch.Tensor, batch: Batch | None, is_stale: bool, kwargs: dict[str, Any]
    ) -> bool:
        """`is_stale` if the plan has changed since the forward pass began. Returns that, or True after a replay."""
        is_cut_off = not loss.requires_grad and self._audit.check_reach(
            batch, set(map(id, self._context.gradients.held))
        )
        if batch and batch.shares_graph:
            kwargs = {**kwargs, "retain_graph": True}
        try:
            step.backward(loss, **kwargs) if not is_cut_off else step.scaled(loss)
        except RuntimeError:
            # A checkpointed layer has run again under another policy.
            if not (is_stale and step.tape and self._context.ranks.size == 1):
                raise
            is_cut_off = True
        if is_cut_off and step.tape:
            with step.tape.keeping_state():
                step.tape.rerun()
        return is_stale or is_cut_off

    def _test(self, step: Step, record: Record, is_stale: bool, verifies: bool) -> None:
        """Find out whether a replay gives the real pass's gradients, and if so hold it against fp32.

        The real gradients stay, unless that changes the plan or the loss scale.
        """
        context, verifier, tape = self._context, self._verifier, step.tape
        has_calls = any(node.grad_enabled for node in record.calls)
        tapes, calls, stale = zip(*context.ranks.gather((tape is not None, has_calls, is_stale)), strict=True)
        if tape is None or not (all(tapes) and all(calls)):
            self._loss_code.is_faithful = self._loss_code.is_faithful is not False
            # A loss without a call may be a penalty, or a zero that skips its batch. The step's end tells.
            if verifies and all(calls):
                verifier.cannot_verify(causes.NOT_RECORDED, record.kind)
            return
        before, losses, replayed = self._conditions(), [entry.loss for entry in tape.live], tape.replayed
        with tape.keeping_state():
            exact, real = self._summary(tape), _on_host(context.gradients.take())
            is_faithful = all(context.ranks.gather(self._reproduces(tape, None if any(stale) else exact)))
            self._loss_code.is_faithful = is_faithful
            context.gradients.clear()
            if verifies and is_faithful:
                caveat = f"{causes.NOT_RECORDED}." if record.unseen_has_16_bits else None
                verifier.verify(
                    tape.live[-1].batch, record.kind, next(filter(None, context.ranks.gather(caveat)), None)
                )
            if is_faithful and (any(stale) or self._conditions() != before):
                real.clear()
                return tape.rerun()
        context.gradients.give_back([(weight, gradient.to(weight.device)) for weight, gradient in real])
        tape.synchronize()
        tape.replayed = replayed
        for entry, loss in zip(tape.live, losses, strict=True):
            entry.loss = loss
        if not is_faithful:
            step.give_up_tape()
            if verifies:
                verifier.cannot_verify(causes.NOT_REPRODUCED, record.kind)

    def _conditions(self) -> object:
        return self._context.conditions, self._audit.repairs

    def _summary(self, tape: Tape) -> tuple[torch.Tensor, torch.Tensor]:
        """The tape's loss, and a sketch of its true gradients."""
        gradients = self._context.gradients
        gradients.rescale(1.0)
        trained = [weight for weight in gradients.weights if weight.requires_grad]
        return tape.losses[-1], sketch(trained, self._context.ranks.device)

    def _reproduces(self, tape: Tape, exact: tuple[torch.Tensor, torch.Tensor] | None) -> bool:
        """Whether the tape can be replayed, and then gives what is `exact`. An overflow says nothing about that."""
        try:
            tape.rerun()
        except Exception as error:
            raise_if_own(error)
            logger.debug("autoprec: a replay raised.", exc_info=error)
            return False
        if exact is None:
            return True
        found = self._summary(tape)
        loss, real_loss, apart, size = to_host([found[0], exact[0], *distance(found[1], exact[1])])
        other_loss = math.isfinite(loss) and abs(loss - real_loss) > _ALIKE * abs(real_loss) + 1e-6
        return not other_loss and (not math.isfinite(size) or apart <= _ALIKE**2 * size)


def _on_host(gradients: Taken) -> Taken:
    """They would take the memory that the fp32 pass needs for its own."""
    return [(weight, one.cpu() if type(one) is torch.Tensor else one) for weight, one in gradients]

"""`RecordedLoss`: the backward pass of a loss that the user's own code has computed, and its verification."""

from __future__ import annotations

import math
from typing import Any

import torch

from autoprec.capture.loss_code import LossCode
from autoprec.capture.model_calls import ModelCalls
from autoprec.capture.other_models.finder import AuxiliaryFinder
from autoprec.capture.record import Record
from autoprec.core.code import outside_code
from autoprec.core.journal import logger
from autoprec.core.own_errors import raise_if_own, tolerated
from autoprec.core.sizes import largest
from autoprec.core.tensors import to_host, with_values
from autoprec.precision.gradient_hooks import Hook, noting_changes, without_hooks
from autoprec.precision.gradients import on_host
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.profiling.sketch import distance, sketch
from autoprec.precision.tuning import causes
from autoprec.precision.tuning.audit import Audit
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.verifier import Verifier
from autoprec.session.passes import Pass
from autoprec.session.step import Step

# How far a replay may be from the real pass, relative to its size. Atomic sums on a GPU differ from run to run.
_ALIKE = 0.02


class RecordedLoss:
    """The real backward pass always comes first. It frees the activations, and it shows what a replay must give."""

    def __init__(
        self,
        context: Context,
        loss_code: LossCode,
        finder: AuxiliaryFinder,
        verifier: Verifier,
        audit: Audit,
        calls: ModelCalls,
    ) -> None:
        self._context, self._loss_code, self._finder = context, loss_code, finder
        self._verifier, self._audit, self._calls = verifier, audit, calls
        # The step in which a test has begun to wait for DDP to sync a pass.
        self._waits_since: int | None = None

    def backward(self, step: Step, loss: torch.Tensor, scaled: bool, kwargs: dict[str, Any]) -> bool:
        """Add the gradients of `loss`. True if its graph has been kept for replays."""
        code, context, verifier = self._loss_code, self._context, self._verifier
        record, step.inputs = code.recorder.record_of(loss), code.inputs
        step.sizes, was_recorded = largest([step.sizes, code.sizes]), code.recorder.is_on
        is_stale, keeps_graph = code.stop(), kwargs.get("retain_graph") or kwargs.get("create_graph")
        verifier.after_forward()
        wanted = (verifier.is_due or verifier.is_longer(record.sizes)) and verifier.wants(record.kind, record.sizes)
        # Nothing of a steady step can be measured. The step's check deals with its loss of the scale.
        wanted &= was_recorded or not verifier.has_just_lost_scale
        is_tested = wanted or (code.can_record and code.is_faithful is None and verifier.is_measured)
        is_needed = is_tested or verifier.needs_repeatable(is_first=not step.has_passes)
        batch = None
        if is_needed and self._can_replay(record, kwargs, is_tested):
            batch = Batch(record.replay, True, step.inputs, bool(record.unseen), record.sizes)
            batch = self._finder.repeatable(batch, guarded=True)
        is_tested = is_tested and self._has_all_ranks()
        with outside_code(), context.models.in_a_pass(), context.models.no_autocast():
            if batch:
                step.repeatable = Pass(context, batch, is_first=not step.has_passes, is_record=True)
                step.repeatable.take(loss)
            elif context.scale.scaling:
                context.gradients.track_other_leaves(loss, is_certain=not scaled)
            weights, changing = context.gradients.weights if is_tested else (), set[Hook]()
            with noting_changes(weights, changing):
                is_stale = self._real_backward(step, loss, is_stale, kwargs)
            if is_tested:
                with without_hooks(weights, lambda hook: hook not in changing):
                    self._test(step, record, is_stale, wanted)
        if keeps_graph and was_recorded:
            code.recorder.start(code.records, in_loss=True)
        return bool(batch and batch.shares_graph)

    def for_engine(self, step: Step, loss: torch.Tensor) -> torch.Tensor:
        """The loss that an engine is to differentiate. It keeps what it gets, so all measuring comes first.

        The real graph of a measured batch is then used up, and the result is that of a replay under the new plan.
        """
        code, context, verifier = self._loss_code, self._context, self._verifier
        record, step.inputs = code.recorder.record_of(loss), code.inputs
        step.sizes = largest([step.sizes, code.sizes])
        code.stop()
        verifier.after_forward()
        if not (verifier.is_measured or verifier.is_longer(record.sizes)) or not verifier.wants(
            record.kind, record.sizes
        ):
            return loss
        prober, ranks, scale = context.prober, context.ranks, context.scale.get_scale()
        batch = self._finder.repeatable(Batch(record.replay, True, step.inputs, sizes=record.sizes), guarded=True)
        has_calls = any(node.grad_enabled for node in record.calls)
        with outside_code(), context.models.in_a_pass(), context.models.no_autocast():
            if not all(ranks.gather(code.can_record and has_calls and not record.unseen)):
                verifier.cannot_verify(causes.NOT_RECORDED, record.kind)
                return loss
            if code.is_faithful is None:
                real = loss.detach().float().sum(), sketch((), ranks.device)
                code.is_faithful = None if self._rehearses(batch.forward_only(), 1.0, real) else False
            if code.is_faithful is False:
                verifier.cannot_verify(causes.NOT_REPRODUCED, record.kind)
                return loss
            # This frees the activations.
            real = prober.rehearse(Batch(lambda: loss), scale)
            code.is_faithful = code.is_faithful or self._rehearses(batch, scale, real)
            if code.is_faithful:
                batch = self._verified(batch, record)
            else:
                verifier.cannot_verify(causes.NOT_REPRODUCED, record.kind)
                step.fail("was used up in finding that its backward pass cannot be repeated.")
            with prober.snapshots.undone():
                replayed: torch.Tensor = batch.run()
            return replayed if code.is_faithful else with_values(replayed * math.nan, replayed)

    def free(self, loss: torch.Tensor) -> None:
        """Only a backward pass frees a graph that was kept, which would otherwise outlive the next forward pass."""
        gradients = self._context.gradients
        undone, no_hooks = self._context.prober.snapshots.undone(), without_hooks(gradients.weights)
        with tolerated(), undone, no_hooks, gradients.set_aside():
            gradients.trial_backward(loss * 0)

    def _verified(self, batch: Batch, record: Record, caveat: str | None = None) -> Batch:
        """Holds `batch` against fp32, and gives the one to train on."""
        self._verifier.verify(batch, record.kind, caveat)
        return self._calls.without_noise(batch) if self._verifier.found_zero(record.kind) else batch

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
        if not (code.can_record and is_plain and (is_tested or code.is_faithful)):
            return False
        # A replay has to go through the real graph of what the record has not seen. Keeping that costs memory.
        worth_keeping = is_tested or context.progress.steps_in_doubt > 0
        can_keep = not context.models.backend.expects_backward and record.unseen_can_repeat
        return not record.unseen or (worth_keeping and can_keep)

    def _real_backward(self, step: Step, loss: torch.Tensor, is_stale: bool, kwargs: dict[str, Any]) -> bool:
        """`is_stale` if the plan has changed since the forward pass began. Returns that, or True after a replay."""
        last, held = step.repeatable, map(id, self._context.gradients.held)
        is_cut_off = not loss.requires_grad and self._audit.check_coverage(last.batch if last else None, set(held))
        if last and last.batch.shares_graph:
            kwargs = {**kwargs, "retain_graph": True}
        try:
            step.backward(loss, **kwargs) if not is_cut_off else step.scaled(loss)
        except RuntimeError:
            # A checkpointed layer has run again under another policy.
            if not (is_stale and self._context.ranks.size == 1):
                raise
            is_cut_off = True
            if last is None:
                step.fail("had its plan widened between two calls of a checkpointed model.")
        if is_cut_off and last:
            with last.keeping_state():
                last.rerun()
        return is_stale or is_cut_off

    def _test(self, step: Step, record: Record, is_stale: bool, verifies: bool) -> None:
        """Find out whether a replay gives the real pass's gradients, and if so hold it against fp32.

        The real gradients stay, unless that changes the plan or the loss scale.
        """
        context, verifier, last = self._context, self._verifier, step.repeatable
        has_calls = any(node.grad_enabled for node in record.calls)
        repeatable, calls, stale = zip(*context.ranks.gather((last is not None, has_calls, is_stale)), strict=True)
        if last is None or not (all(repeatable) and all(calls)):
            self._loss_code.is_faithful = self._loss_code.is_faithful is not False
            # A loss without a call may be a penalty, or a zero that skips its batch. The step's end tells.
            if verifies and all(calls):
                verifier.cannot_verify(causes.NOT_RECORDED, record.kind)
            elif verifies and any(context.ranks.gather(self._loss_code.calls_in_backward)):
                verifier.cannot_verify(causes.CALLS_IN_BACKWARD, record.kind)
            return
        before, loss, replayed, batch = self._conditions(), last.loss, last.replayed, last.batch
        with last.keeping_state():
            # On the device, the real gradients would take the memory that the fp32 pass needs for its own.
            exact, real = self._summary(last), on_host(context.gradients.take())
            is_faithful = all(context.ranks.gather(self._reproduces(last, None if any(stale) else exact)))
            self._loss_code.is_faithful = is_faithful
            context.gradients.clear()
            if verifies and is_faithful:
                caveat = f"{causes.NOT_RECORDED}." if record.unseen_has_16_bits else None
                last.batch = self._verified(batch, record, next(filter(None, context.ranks.gather(caveat)), None))
            if is_faithful and (any(stale) or self._conditions() != before or last.batch is not batch):
                real.clear()
                return last.rerun()
        context.gradients.give_back(real)
        last.synchronize()
        last.loss, last.replayed = loss, replayed
        if not is_faithful:
            step.stop_repeating()
            if verifies:
                verifier.cannot_verify(causes.NOT_REPRODUCED, record.kind)

    def _conditions(self) -> object:
        return self._context.conditions, self._audit.repairs

    def _summary(self, last: Pass) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the pass, and a sketch of the true gradients."""
        gradients = self._context.gradients
        gradients.rescale(1.0)
        trained = [weight for weight in gradients.weights if weight.requires_grad]
        return last.loss.sum(), sketch(trained, self._context.ranks.device)

    def _reproduces(self, last: Pass, exact: tuple[torch.Tensor, torch.Tensor] | None) -> bool:
        """Whether the pass can be replayed, and then gives what is `exact`. An overflow says nothing about that."""
        try:
            last.rerun()
        except Exception as error:
            raise_if_own(error)
            logger.debug("autoprec: a replay raised.", exc_info=error)
            return False
        if exact is None:
            return True
        return _are_alike(self._summary(last), exact)

    def _rehearses(self, batch: Batch, scale: float, exact: tuple[torch.Tensor, torch.Tensor]) -> bool:
        """The same for a replay that leaves no gradients, on all ranks."""
        is_alike = False
        with tolerated():
            is_alike = _are_alike(self._context.prober.rehearse(batch, scale), exact)
        return all(self._context.ranks.gather(is_alike))


def _are_alike(found: tuple[torch.Tensor, torch.Tensor], exact: tuple[torch.Tensor, torch.Tensor]) -> bool:
    loss, real_loss, apart, size = to_host([found[0], exact[0], *distance(found[1], exact[1])])
    other_loss = math.isfinite(loss) and abs(loss - real_loss) > _ALIKE * abs(real_loss) + 1e-6
    return not other_loss and (not math.isfinite(size) or apart <= _ALIKE**2 * size)

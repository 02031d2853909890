"""Recovery where the loss can be computed again: diagnose, widen or lower the scale, and replay."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch

from autoprec.errors import AutoPrecError
from autoprec.planning.plan import number
from autoprec.profiling.probe import Batch
from autoprec.profiling.trace import is_overflow_error
from autoprec.runtime.fp32 import InFp32
from autoprec.runtime.snapshot import Restore
from autoprec.session import causes
from autoprec.session.run import Run
from autoprec.session.tuner import SCALE_STEP

# Tries at a lower scale after the diagnosis has found nothing more.
_BLIND_TRIES = 3
# Two overflows within this many steps are a trend, and one alone is a spike.
_TREND = 8


@dataclasses.dataclass
class _Pass:
    batch: Batch
    rewind: Restore
    loss: torch.Tensor
    # The factor between the loss and what the front end differentiated, such as 1 / accumulation steps.
    # It stays 0 if the loss was never differentiated.
    weight: torch.Tensor | float = 0.0
    node: object = None
    diagnosed: bool = False
    dropped: bool = False


class Window:
    """The batches whose gradients are checked together, in one host sync, and replayed together."""

    def __init__(self, run: Run) -> None:
        self.replayed = False
        self._run = run
        self._passes: list[_Pass] = []
        self._restore = run.prober.snapshots.state()
        # Gradients from before the window wait here, out of an overflow's reach.
        self._earlier = {weight: weight.grad for weight in run.scaler.parameters() if weight.grad is not None}
        self._reset_gradients()

    @property
    def first_batch(self) -> Batch:
        return self._passes[0].batch

    @property
    def has_batches(self) -> bool:
        """False if every batch was dropped."""
        return bool(self._live())

    def forward(self, batch: Batch, reconnect: Callable[[], bool]) -> torch.Tensor:
        """The loss, for the caller to scale and differentiate. `reconnect` may give it a missing graph."""
        run = self._run
        rewind = run.prober.snapshots.randomness()
        try:
            loss = _as_loss(batch.run())
        except RuntimeError as error:
            if not is_overflow_error(error):
                raise
            loss = None
            run.tuner.repair(run.prober, batch, run.prober.reference(batch))
        if loss is None or (not loss.requires_grad and reconnect()):
            rewind()
            if not self._passes:
                self._restore()
            loss = _as_loss(batch.run())
        entry = _Pass(batch, rewind, loss.detach())
        self._passes.append(entry)
        # A copy, which the caller may divide in place.
        loss = loss.clone() if loss.requires_grad else loss.clone().requires_grad_().clone()
        entry.node = loss.grad_fn
        loss.register_hook(lambda seed: setattr(entry, "weight", seed / run.scaler.get_scale()))
        return loss

    def accounts_for(self, loss: torch.Tensor) -> bool:
        """Whether `loss` comes from this window's losses alone, so that a replay would give all its gradient."""
        known, pending = {entry.node for entry in self._passes}, [loss.grad_fn]
        while pending:
            node = pending.pop()
            if node is not None and node not in known:
                if not node.next_functions:
                    return False
                known.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return True

    def settle(self, reconnect: Callable[[], bool]) -> torch.Tensor:
        """Leave unscaled, finite gradients, and return the weighted loss: NaN if no batch was usable."""
        self._passes = [entry for entry in self._passes if isinstance(entry.weight, torch.Tensor)]
        try:
            if self._passes and reconnect():
                self._replay()
            losses = self._check()
            if self._failed(losses):
                losses = self._recover(losses)
            elif losses and not any(losses):
                self._drop_if_unlabelled()
        except BaseException:
            self.abandon()
            raise
        self._add_earlier()
        live = self._live()
        if not live:
            return torch.full((), math.nan, device=self._run.prober.ranks.device)
        # A dropped batch counts as an average one, not as a loss of 0.
        share = len(self._passes) / len(live)
        self._run.add_loss(sum(losses) * share)
        return torch.stack([_weighted(entry) for entry in live]).sum() * share

    def abandon(self) -> None:
        """Undo the window."""
        self._restore()
        for weight in self._run.prober.parameters():
            weight.grad = self._earlier.get(weight)
        self._run.scaler.reset_round()

    def _recover(self, losses: list[float]) -> list[float]:
        run, scaler = self._run, self._run.scaler
        before, scale = scaler.state_dict(), scaler.get_scale()
        if scaler.scaling and all(map(math.isfinite, losses)):
            # Most often the scale has just grown a step too far. That needs no profile.
            scaler.back_off()
            self._replay()
            if not self._failed(losses := self._check()):
                self._note_scale(scale)
                return losses
            scaler.load_state_dict(before)
        obstacle, tries = None, _BLIND_TRIES if scaler.scaling else 0
        while True:
            fresh = [(entry, loss) for entry, loss in zip(self._live(), losses, strict=True) if not entry.diagnosed]
            if fresh:
                for entry in [e for e, loss in fresh if not math.isfinite(loss)] or [e for e, _ in fresh]:
                    obstacle = self._diagnose(entry) or obstacle
            elif tries and not obstacle and all(map(math.isfinite, losses)):
                tries -= 1
                scaler.set_scale(scaler.get_scale() / SCALE_STEP)
            else:
                scaler.load_state_dict(before)
                return self._last_resort(obstacle)
            self._replay()
            if not self._failed(losses := self._check()):
                break
        if scaler.get_scale() < scale:
            # A scale that fits one spike would make the ordinary batches after it underflow.
            progress = run.tuner.progress
            if progress.last_fault < 0 or progress.steps - progress.last_fault > _TREND:
                scaler.set_scale(scale * scaler.get_backoff_factor())
            progress.last_fault = progress.steps
            self._note_scale(scale)
        return losses

    def _diagnose(self, entry: _Pass) -> str | None:
        run = self._run
        entry.diagnosed = self.replayed = True
        self._restore()
        self._reset_gradients()
        entry.rewind()
        reference = run.prober.reference(entry.batch)
        if not reference.finite:
            entry.dropped = True
            run.bad_batch(causes.explain(run.prober, entry.batch, reference))
            return None
        fit = run.tuner.repair(run.prober, entry.batch, reference)
        run.scaler.set_scale(fit.scale)
        return fit.obstacle

    def _last_resort(self, obstacle: str | None) -> list[float]:
        run = self._run
        with run.prober.in_fp32(), InFp32():
            self._replay()
        losses = self._check()
        if self._failed(losses):
            self._drop_all("it fails only with this step's dropout masks or together with the step's other batches.")
            return []
        run.in_fp32 = True
        run.cause = f"step {run.journal.step} had to run in fp32: {obstacle or 'no plan or scale kept it finite.'}"
        run.journal.warn("fp32_step", run.cause)
        return losses

    def _drop_if_unlabelled(self) -> None:
        # Some losses divide by at least 1, and so give 0 where there is no label.
        found = self._run.prober.ranks.gather([causes.without_labels(e.batch.inputs) for e in self._passes])
        if all(cause for rank in found for cause in rank):
            self._drop_all(str(found[0][0]))

    def _drop_all(self, cause: str) -> None:
        for entry in self._passes:
            entry.dropped = True
        self._replay()
        self._run.scaler.reset_round()
        self._run.bad_batch(cause)

    def _replay(self) -> None:
        run = self._run
        self.replayed = True
        self._restore()
        self._reset_gradients()
        run.scaler.reset_round()
        for entry in self._live():
            entry.rewind()
            loss = _as_loss(entry.batch.run())
            entry.loss = loss.detach()
            if loss.requires_grad:
                with run.prober.models.no_autocast():
                    run.scaler.scale((loss * entry.weight).sum()).backward()

    def _check(self) -> list[float]:
        return self._run.check([_weighted(entry) for entry in self._live()])

    def _failed(self, losses: list[float]) -> bool:
        return self._run.scaler.overflowed() or not all(map(math.isfinite, losses))

    def _live(self) -> list[_Pass]:
        return [entry for entry in self._passes if not entry.dropped]

    def _note_scale(self, old: float) -> None:
        new = self._run.scaler.get_scale()
        message = f"step {self._run.journal.step}: the backward pass overflowed and was replayed. "
        self._run.journal.note("scale", f"{message}Loss scale {number(old)} -> {number(new)}.", loss_scale=new)

    def _reset_gradients(self) -> None:
        # DDP averages whatever `grad` holds, which must then include what `no_sync` has left there.
        copies = self._earlier if self._run.prober.models.ddp else {}
        for weight in self._run.prober.parameters() if self.replayed else self._earlier:
            weight.grad = copies[weight].clone() if weight in copies else None

    def _add_earlier(self) -> None:
        if not self._run.prober.models.ddp:
            for weight, gradient in self._earlier.items():
                weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)


def _as_loss(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        raise AutoPrecError(
            f"the loss must be a floating-point tensor, not {type(value).__name__}. "
            "A transformers model gives one as `.loss` when its batch has labels."
        )
    return value.float()


def _weighted(entry: _Pass) -> torch.Tensor:
    return (entry.loss * entry.weight).sum()

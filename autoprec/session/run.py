"""The parts of a run that its guards share, and the account of its steps."""

from __future__ import annotations

import dataclasses
import logging
import math

import torch

from autoprec.config import AutoPrecConfig
from autoprec.profiling.probe import Prober
from autoprec.runtime.scaler import LossScaler
from autoprec.session.journal import Journal
from autoprec.session.tuner import Tuner

# Every step up to this one is recorded for the report, and then every tenth.
_RECORD_ALL = 1000


@dataclasses.dataclass
class Run:
    config: AutoPrecConfig
    prober: Prober
    tuner: Tuner
    scaler: LossScaler
    journal: Journal
    # Of the step under way: its loss so far, what went wrong in it, and whether it had to leave the plan.
    loss: float | None = None
    cause: str | None = None
    in_fp32: bool = False
    # Of the last step that failed.
    last_cause: str | None = None

    def add_loss(self, loss: float) -> None:
        self.loss = (self.loss or 0.0) + loss

    def bad_batch(self, cause: str, training: bool = True, proven: bool = True) -> None:
        """Follow `on_bad_batch` for a batch that no plan can save. `proven` if it has failed in fp32."""
        batch = f"a batch of step {self.journal.step}" if training else "an evaluation batch"
        verdict = "fails in fp32 too, so precision is not the cause" if proven else "fails outside the model"
        message = f"{batch} {verdict}: {cause}"
        if self.config.on_bad_batch == "raise":
            raise self.journal.stop(message)
        if training:
            self.cause = message
            self.journal.warn("bad_batch", f"{message} Skipping it; plan and loss scale stay as they are.")
        else:
            self.journal.once("bad_batch", message, logging.WARNING)

    def check(self, losses: list[torch.Tensor]) -> list[float]:
        """A step's one host sync: the scaler's check, with the losses and the ranks' agreement riding along."""
        flag = torch.full((), float(self.tuner.diverged), device=self.prober.ranks.device)
        diverged, *values = self.scaler.check([flag, *losses])
        if diverged:
            self.tuner.join(self.prober)
        return values

    def lacks_gradients(self) -> bool:
        """Such a step counts as skipped, so that a run which learns nothing cannot pass unnoticed."""
        lacking = all(weight.grad is None for weight in self.scaler.parameters())
        if lacking and self.cause is None:
            self.cause = f"the loss of step {self.journal.step} depended on no parameter that an optimizer holds."
        return lacking

    def close_step(self, stepped: bool) -> None:
        progress, journal = self.tuner.progress, self.journal
        failed = self.in_fp32 or not stepped
        if failed:
            self.last_cause = self.cause or f"the gradients of step {journal.step} were not finite."
        if not stepped:
            progress.skipped_steps += 1
            journal.record("skip", message=self.last_cause)
        if journal.step <= _RECORD_ALL or journal.step % 10 == 0:
            loss = self.loss if stepped else math.nan
            journal.record("step", loss=loss, loss_scale=self.scaler.get_scale())
        progress.consecutive_skips = progress.consecutive_skips + 1 if failed else 0
        progress.steps += 1
        self.loss, self.cause, self.in_fp32 = None, None, False
        if progress.consecutive_skips >= self.config.max_consecutive_skips:
            count, progress.consecutive_skips = progress.consecutive_skips, 0
            raise journal.stop(
                f"{count} steps in a row have failed (max_consecutive_skips), so the run stops here with its "
                f"weights intact. The last time, {self.last_cause}"
            )
        journal.step = progress.steps + 1

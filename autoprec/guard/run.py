"""The parts of a run that its guards share, and the account of its steps."""

from __future__ import annotations

import dataclasses
import logging
import math

import torch

from autoprec.config import AutoPrecConfig
from autoprec.guard.journal import Journal
from autoprec.guard.tuner import Tuner
from autoprec.profiling.probe import Prober
from autoprec.runtime.scaler import LossScaler

# Every step up to this one is recorded for the report, and then every tenth.
_RECORD_ALL = 1000


@dataclasses.dataclass
class Run:
    config: AutoPrecConfig
    prober: Prober
    tuner: Tuner
    scaler: LossScaler
    journal: Journal
    # Of the step under way: its loss so far, and what went wrong if it is not a normal step.
    loss: float | None = None
    trouble: str | None = None
    last_trouble: str | None = None

    def add_loss(self, loss: float) -> None:
        self.loss = (self.loss or 0.0) + loss

    def bad_batch(self, cause: str, training: bool = True) -> None:
        """Follow `on_bad_batch` for a batch that no precision can save."""
        batch = f"a batch of step {self.journal.step}" if training else "an evaluation batch"
        message = f"{batch} fails in fp32 too, so precision is not the cause: {cause}"
        if self.config.on_bad_batch == "raise":
            raise self.journal.stop(message)
        if training:
            self.last_trouble = message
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

    def close_step(self, stepped: bool) -> None:
        progress, journal = self.tuner.progress, self.journal
        if not stepped:
            progress.skipped_steps += 1
            journal.record("skip", message=self.trouble or "the gradients were not finite")
        if journal.step <= _RECORD_ALL or journal.step % 10 == 0:
            loss = self.loss if stepped else math.nan
            journal.record("step", loss=loss, loss_scale=self.scaler.get_scale())
        self.last_trouble = self.trouble or self.last_trouble
        progress.consecutive_skips = progress.consecutive_skips + 1 if self.trouble or not stepped else 0
        progress.steps += 1
        self.loss = self.trouble = None
        if progress.consecutive_skips >= self.config.max_consecutive_skips:
            count, progress.consecutive_skips = progress.consecutive_skips, 0
            raise journal.stop(
                f"{count} steps in a row have failed (max_consecutive_skips), so the run stops here with its "
                f"weights intact. The last time, {self.last_trouble or 'the gradients were not finite.'}"
            )
        journal.step = progress.steps + 1

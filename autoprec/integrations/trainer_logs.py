"""True logs from Trainer: a NaN is never shown as 0, and the scaler's figures go to every logger."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from autoprec.integrations.trainer_base import TrainerPart
from autoprec.runtime.patching import replaced


class LogMixin(TrainerPart):
    # Steps of this call to `train`, and those of them whose batches were all dropped.
    _steps_run = _steps_skipped = 0
    _logged = (0, 0)
    _eval_filter: bool | None = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.is_in_train and ("loss" in logs or "train_loss" in logs):
            run, skipped = self._steps_run, self._steps_skipped
            if "loss" in logs and "learning_rate" in logs:
                logs["loss"] = _mean(logs["loss"], run - self._logged[0], skipped - self._logged[1])
                self._logged = (run, skipped)
                if "grad_norm" in logs and self.accelerator.optimizer_step_was_skipped:
                    logs["grad_norm"] = math.nan
            elif "train_loss" in logs:
                logs["train_loss"] = _mean(logs["train_loss"], run, skipped)
            progress = self.autoprec.progress
            logs["loss_scale"] = self.autoprec.scaler.get_scale()
            logs["skipped_steps"] = progress.skipped_steps
            logs["plan_changes"] = progress.plan_changes
        super().log(logs, *args, **kwargs)

    def _count_step(self, skipped: bool) -> None:
        self._steps_run += 1
        self._steps_skipped += skipped

    @contextlib.contextmanager
    def _true_logs(self) -> Iterator[None]:
        self._steps_run = self._steps_skipped = 0
        self._logged = (0, 0)
        # The filter turns a NaN into the running mean, which starts at 0. It also syncs on every batch.
        with (
            replaced(self, "_eval_filter", self.args.logging_nan_inf_filter),
            replaced(self.args, "logging_nan_inf_filter", False),
        ):
            yield

    def _eval_logs(self) -> contextlib.AbstractContextManager[None]:
        """In evaluation the filter only leaves out the bad batches, which autoprec has named. It stays as set."""
        as_set = self.args.logging_nan_inf_filter if self._eval_filter is None else self._eval_filter
        return replaced(self.args, "logging_nan_inf_filter", as_set)


def _mean(mean: float, steps: int, skipped: int) -> float:
    """Trainer's mean counts a skipped step as a loss of 0. This is the mean of the others."""
    return mean if not skipped else math.nan if skipped == steps else mean * steps / (steps - skipped)

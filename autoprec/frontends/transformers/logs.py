"""True logs from Trainer: a NaN is never shown as 0, and the scaler's figures go to every logger."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from autoprec._compat.patching import patched
from autoprec.core.progress import Tally
from autoprec.frontends.transformers.base import TrainerPart
from autoprec.frontends.unmanaged import while_managed


@while_managed
class LogMixin(TrainerPart):
    # The session's tally when this call to `train` began, and at the last log.
    _tally_at_start = _tally_at_log = Tally()
    _eval_filter: bool | None = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # transformers 4 has left training by the time it logs `train_loss`.
        is_training = self.is_in_train or self._eval_filter is not None
        if is_training and ("loss" in logs or "train_loss" in logs):
            session = self._bound_session()
            status = session.status
            for name in ("gradient_error", "update_error"):
                if (error := getattr(status.tally.since(self._tally_at_log), name)) is not None:
                    logs[name] = error
            if "loss" in logs and "learning_rate" in logs:
                logs["loss"] = _true_loss(logs["loss"], status.tally.since(self._tally_at_log))
                self._tally_at_log = status.tally
                if "grad_norm" in logs and status.outcome and not status.outcome.applied:
                    logs["grad_norm"] = math.nan
            elif "train_loss" in logs:
                logs["train_loss"] = _true_loss(logs["train_loss"], status.tally.since(self._tally_at_start))
            logs["loss_scale"] = session.scaler.get_scale()
            logs["skipped_steps"] = status.progress.skipped_steps
            logs["plan_changes"] = status.progress.plan_changes
        super().log(logs, *args, **kwargs)

    @contextlib.contextmanager
    def _true_logs(self) -> Iterator[None]:
        self._tally_at_start = self._tally_at_log = self._bound_session().status.tally
        # The filter turns a NaN into the running mean, which starts at 0. It also syncs on every batch.
        with (
            patched(self, "_eval_filter", self.args.logging_nan_inf_filter),
            patched(self.args, "logging_nan_inf_filter", False),
        ):
            yield

    def _eval_logs(self) -> contextlib.AbstractContextManager[None]:
        """In evaluation the filter only leaves out the bad batches, which autoprec has named. It stays as set."""
        as_set = self.args.logging_nan_inf_filter if self._eval_filter is None else self._eval_filter
        return patched(self.args, "logging_nan_inf_filter", as_set)


def _true_loss(trainers_mean: float, steps: Tally) -> float:
    """Trainer's mean knows nothing of replays and skips. Where there were any, the mean of the applied steps."""
    if steps.plain == steps.steps:
        return trainers_mean
    return steps.loss / steps.applied if steps.applied else math.nan

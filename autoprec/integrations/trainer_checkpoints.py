"""Trainer's checkpoints: with plan and scaler in them, and resumed only when whole."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch

from autoprec.errors import AutoPrecError
from autoprec.integrations.trainer_base import TrainerPart
from autoprec.runtime.patching import replaced
from autoprec.session.journal import Journal

# Trainer writes this file last.
_LAST_FILE = "trainer_state.json"


class CheckpointMixin(TrainerPart):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_whole(Path(self.args.output_dir), self._bound_session().journal)
        elif resume_from_checkpoint and not _is_whole(Path(resume_from_checkpoint)):
            raise AutoPrecError(
                f"{resume_from_checkpoint} is not a whole checkpoint: {_LAST_FILE} is missing or cut short. "
                "Pass resume_from_checkpoint=True for the last whole one."
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # fp32 master weights would be rounded on their way into 16-bit parameters.
        self._bound_session().start(training=True)
        super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # On several CPU processes, transformers 5.17 asks torch.load for "cpu:0", which it refuses.
        device = self.args.device
        with replaced(self.args, "_setup_devices", torch.device("cpu") if device.type == "cpu" else device):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._bound_session().count_from(self.state.global_step)
            self._bound_session().resume(checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            # An older checkpoint of this name must not pass for whole while it is being overwritten.
            (folder / _LAST_FILE).unlink(missing_ok=True)
            self._bound_session().save(folder)
        super()._save_checkpoint(model, trial)

    def _save_scaler(self, output_dir: str) -> None:
        # For a stock run to resume from. A stock bf16 run has no scaler, and fails on this file.
        if self._bound_session().scale.scaling:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # Rank 0 writes the last file next, which must mean that every rank's files are there.
        self.accelerator.wait_for_everyone()


def _is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / _LAST_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    return True


def _last_whole(run: Path, journal: Journal) -> str:
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(found, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
        if _is_whole(folder):
            return str(folder)
        journal.warn("resume", f"passing over {folder}, whose writing was cut short.")
    raise AutoPrecError(f"there is no whole checkpoint in {run} to resume from. Start without resuming.")

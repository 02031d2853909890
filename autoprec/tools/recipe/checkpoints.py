"""Records each checkpoint's files and applies `save_total_limit` to those alone.

Trainer's own limit deletes every folder named `checkpoint-*`, a user's `checkpoint-6-best` too, with all that it holds.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from autoprec.tools.recipe.model_swap import MODEL_CARD
from autoprec.tools.recipe.owned_files import OwnedFiles
from autoprec.tools.recipe.run_folder import checkpoint_files, checkpoint_step


class OwnCheckpoints(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.folder = Path(trainer.args.output_dir)
        self.limit, trainer.args.save_total_limit = trainer.args.save_total_limit or 0, None
        # TRL writes a model card with each checkpoint, and Trainer with each push.
        self._stock_card, trainer.create_model_card = trainer.create_model_card, self._write_card
        self._writes = trainer.args.should_save

    def _write_card(self, *args: Any, **kwargs: Any) -> None:
        owned = OwnedFiles(self.folder)
        if self._writes and (owned.owns(MODEL_CARD) or not os.path.lexists(self.folder / MODEL_CARD)):
            self._stock_card(*args, **kwargs)
            owned.add([MODEL_CARD])

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not args.should_save:
            return
        owned, newest = OwnedFiles(self.folder), f"checkpoint-{state.global_step}"
        names = checkpoint_files(self.folder / newest)
        # To push a checkpoint, Trainer copies its model to the run's folder.
        copies = [name.partition("/")[2] for name in names if args.push_to_hub and not name.endswith(MODEL_CARD)]
        owned.add([*names, *copies])
        if self.limit > 0:
            self._keep(owned, self.limit, {newest, Path(state.best_model_checkpoint or newest).name})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and self.limit == 1 and state.best_model_checkpoint:
            self._keep(OwnedFiles(self.folder), 1, {Path(state.best_model_checkpoint).name})

    def _keep(self, owned: OwnedFiles, limit: int, needed: set[str]) -> None:
        # The record lists checkpoints from the oldest to the newest.
        folders = dict.fromkeys(name.partition("/")[0] for name in owned.run)
        spare = [name for name in folders if checkpoint_step(name) is not None and name not in needed]
        surplus = spare[: max(len(spare) + len(needed) - limit, 0)]
        owned.delete(name for name in owned.run if name.partition("/")[0] in surplus)
        owned.save(self.folder)

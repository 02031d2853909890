"""Runs a recipe: reads its data, trains, evaluates and saves the model."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from autoprec.core.console import count, explained, note
from autoprec.core.files import write_atomically
from autoprec.errors import AutoPrecError
from autoprec.tools.recipe.model_swap import LABELS_FILE, new_model_in
from autoprec.tools.recipe.run_folder import RunFolder
from autoprec.tools.recipe.schema import Recipe

Metrics = dict[str, float]

_MEMORY_ADVICE = (
    "Lower training.per_device_train_batch_size and raise training.gradient_accumulation_steps to match, "
    "lower data.max_length, or add peft and quantization sections."
)


def run_recipe(recipe: Recipe, folder: RunFolder, resume_command: str) -> int:
    """Run the recipe and return the exit status."""
    # Each import takes seconds, so it waits until all that can be checked without it has been.
    import datasets

    from autoprec.tools.recipe.splits import load_splits

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    splits = load_splits(recipe.data, recipe.task)

    import torch

    from autoprec.frontends.transformers.checkpoints import checkpoint_to_resume
    from autoprec.tools.recipe.first_row import show_first_row
    from autoprec.tools.recipe.trainer_builder import build_trainer

    with (
        explained("the device ran out of memory", _MEMORY_ADVICE, (torch.OutOfMemoryError,)),
        explained(f"the run in {folder.path} cannot go on", kinds=(OSError,)),
    ):
        trainer = build_trainer(recipe, splits)
        # Dropping or packing rows moves the others.
        show_first_row(trainer, recipe.task, splits.first if len(trainer.train_dataset) == len(splits.train) else 0)
        # Trainer looks again, and gives the warnings.
        checkpoint_to_resume(trainer, folder.checkpoint, warn=lambda message: None)
        # Only now, so that a mistake in the new run never costs the old one.
        if trainer.args.should_save:
            folder.start(recipe)
        trainer.accelerator.wait_for_everyone()
        return _fit(trainer, recipe, folder, resume_command)


def _fit(trainer: Any, recipe: Recipe, folder: RunFolder, resume_command: str) -> int:
    from transformers import ProgressCallback

    from autoprec.tools.recipe.callbacks import AtFirstEvaluation, Progress, SaveOnSignal
    from autoprec.tools.recipe.checkpoints import OwnCheckpoints
    from autoprec.tools.recipe.sharding import end_sharded_run, is_sharded

    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(Progress)
    stopper = SaveOnSignal()
    trainer.add_callback(stopper)
    trainer.add_callback(OwnCheckpoints(trainer))

    # GRPO's loss is relative to each group's mean, and says nothing about progress.
    score = "eval_reward" if recipe.task == "grpo" else "eval_loss"
    before: Metrics = {}

    def evaluate() -> Metrics:
        # Earlier TRL adds its own figures only to the log.
        found, logged = trainer.evaluate(), trainer.state.log_history[-1]
        return {**{key: value for key, value in logged.items() if key.startswith("eval_")}, **found}

    def note_start(metrics: Metrics) -> None:
        _check_best_metric(trainer.args.metric_for_best_model, metrics)
        note(f"{score.replace('_', ' ')} before training: {metrics[score]:.4f}")
        before.update(metrics)

    if is_sharded(trainer.args):
        # The model is sharded only once training begins.
        trainer.args.eval_on_start = trainer.eval_dataset is not None and not folder.checkpoint
        trainer.add_callback(AtFirstEvaluation(note_start))
    elif trainer.eval_dataset is not None:
        # TRL checks some of its settings, such as loss_type, only when it first computes a loss.
        with explained("cannot evaluate the model", kinds=(ValueError,)):
            note_start(evaluate())
    with stopper.listening():
        results = trainer.train(resume_from_checkpoint=folder.checkpoint).metrics
        if stopper.stopped_by:
            launcher = ", under the same launcher" if trainer.args.world_size > 1 else ""
            note(f"stopped at step {trainer.state.global_step}. To go on{launcher}:\n  {resume_command}")
            return 128 + stopper.stopped_by
        with explained(f"cannot save the model in {folder.path}"):
            _save_model(trainer, recipe, folder.path)
    after = {} if trainer.eval_dataset is None else evaluate()
    # A sharded run that was resumed has that in its log.
    before = before or next((one for one in trainer.state.log_history if score in one and not one["step"]), {})
    trainer.save_state()
    if after:
        trainer.save_metrics("eval", {**after, f"{score}_before": before.get(score)})
    # Last, because this file marks the run as finished.
    trainer.save_metrics("train", results)
    if trainer.args.should_save:
        folder.finish()
    if trainer.is_world_process_zero():
        done = f"Trained for {count(trainer.state.global_step, 'step')}. The model is in {folder.path}"
        print(*_comparison(before, after if before else {}, score), done, sep="\n", flush=True)
    if is_sharded(trainer.args):
        end_sharded_run()
    return 0


def _save_model(trainer: Any, recipe: Recipe, folder: Path) -> None:
    from autoprec._compat.patching import patched
    from autoprec.tools.recipe.sharding import gather_when_saving

    args = trainer.args
    gather_when_saving(trainer)
    # Every process takes part in saving, and only some write.
    with new_model_in(folder) if args.should_save else tempfile.TemporaryDirectory() as draft:
        with patched(args, "push_to_hub", False):
            trainer.save_model(str(draft))
        if recipe.task == "classification":
            # An adapter is saved without the model's config, which would hold these.
            write_atomically(Path(draft, LABELS_FILE), json.dumps(trainer.model.config.id2label, indent=2))
    if args.push_to_hub:
        # It would save the model again, in place.
        with patched(trainer, "save_model", lambda **_: None):
            trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)


def _check_best_metric(name: str | None, metrics: Metrics) -> None:
    """Refuse a metric that the task does not measure. Trainer would fail at an evaluation, perhaps hours in."""
    if name is not None and f"eval_{name.removeprefix('eval_')}" not in metrics:
        known = ", ".join(key.removeprefix("eval_") for key in metrics)
        raise AutoPrecError(f"training.metric_for_best_model is {name!r}, but this task measures: {known}.")


def _comparison(before: Metrics, after: Metrics, score: str) -> list[str]:
    lines = [
        f"{key.replace('_', ' ')}: {before[key]:.4f} before, {after[key]:.4f} after"
        for key in (score, "eval_accuracy")
        if key in after
    ]
    if after and not (after[score] < before[score] if score == "eval_loss" else after[score] > before[score]):
        miss = "loss did not fall" if score == "eval_loss" else "reward did not rise"
        lines.append(f"The eval {miss}. Check the learning rate, the number of steps and the data.")
    return lines

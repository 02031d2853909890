"""Trainer's checkpoints: with plan and scaler in them, and resumed only when whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object

from autoprec._compat.features import Feature, lacking
from autoprec._compat.patching import patched_if_there
from autoprec.errors import name_some
from autoprec.frontends.transformers.base import TrainerPart
from autoprec.frontends.unmanaged import while_managed
from autoprec.persistence.checkpoints import Checkpoints, listing_files

# Trainer writes this file last.
_LAST_FILE = "trainer_state.json"
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_NOT_WEIGHTS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")


def checkpoint_to_resume(trainer: Any, asked: Any, warn: Callable[[str], None]) -> Any:
    """What `resume_from_checkpoint=asked` comes to: a checkpoint that the run can go on from, or an error."""
    checkpoints = _checkpoints_of(trainer, warn)
    if asked is True:
        return str(checkpoints.last_whole(Path(trainer.args.output_dir)))
    # Trainer has its own error for a path that is no folder.
    if asked and Path(asked).is_dir():
        checkpoints.check_named(Path(asked))
    return asked


def _checkpoints_of(trainer: Any, warn: Callable[[str], None]) -> Checkpoints:
    args = trainer.args
    gather = gather_object if args.save_on_each_node else list
    return Checkpoints("checkpoint-", lambda folder: _expected(folder, args), warn, trainer.is_fsdp_enabled, gather)


@while_managed
class CheckpointMixin(TrainerPart):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if reason := lacking(Feature.TRAINER_CHECKPOINTS):
            self._warn_of_checkpoint(f"a resumed run takes no plan from its checkpoint, and warms up again: {reason}.")
        resume_from_checkpoint = checkpoint_to_resume(self, resume_from_checkpoint, self._warn_of_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _warn_of_checkpoint(self, message: str) -> None:
        self._bound_session().journal.warn("resume", message)

    def _load_best_model(self) -> None:
        best = Path(str(self.state.best_model_checkpoint))
        # The best may be the checkpoint that rank 0 is still writing.
        self.accelerator.wait_for_everyone()
        faults = _checkpoints_of(self, self._warn_of_checkpoint).faults(best)
        if damaged := [str(fault) for fault in faults if _is_of_the_weights(fault.file)]:
            self._warn_of_checkpoint(
                f"the best checkpoint, {best}, cannot be loaded: {name_some(damaged)}. "
                "The model keeps the weights of the last step."
            )
            # Under save_total_limit=1, Trainer would now delete every other checkpoint.
            self.state.best_model_checkpoint = None
        else:
            super()._load_best_model()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self.accelerator.before_loading(Path(resume_from_checkpoint))
        # fp32 master weights would be rounded on their way into 16-bit parameters.
        self._bound_session().start(training=True)
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # On several CPU processes, transformers 5.17 asks torch.load for "cpu:0", which it refuses.
        device = self.args.device
        with patched_if_there(self.args, "_setup_devices", torch.device("cpu") if device.type == "cpu" else device):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            saved = self._bound_session().state
            saved.count_from(self.state.global_step)
            saved.resume(Path(checkpoint))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if lacking(Feature.TRAINER_CHECKPOINTS):
            return super()._save_checkpoint(model, trial)
        folder = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
        with contextlib.ExitStack() as stack:
            if self.args.should_save:
                # An older checkpoint of this name must not pass for whole while it is being overwritten.
                (folder / _LAST_FILE).unlink(missing_ok=True)
                stack.enter_context(listing_files(folder, mark_unfinished=False))
                self._bound_session().state.save(folder)
            super()._save_checkpoint(model, trial)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        # Of a model without `save_pretrained`, Trainer writes the weights itself.
        if self.args.should_save and not hasattr(self.model, "save_pretrained"):
            self._bound_session().state.save_plan(output_dir or self.args.output_dir, self.model)

    def _save_scaler(self, output_dir: str) -> None:
        # For a stock run to resume from. A stock bf16 run has no scaler, and fails on this file.
        if self._bound_session().status.scales_loss:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # Rank 0 writes the last file next, which must mean that every rank's files are there.
        self.accelerator.wait_for_everyone()


def _expected(folder: Path, args: Any) -> Iterator[str]:
    """The files that Trainer writes, going by the run's arguments and by what the folder still holds."""

    def holds(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    yield _LAST_FILE
    # The names of DeepSpeed's files depend on its settings. The list of files has them.
    is_deepspeeds = holds("global_step*", "latest")
    if is_deepspeeds:
        yield "latest"
    elif holds("optimizer_0", "pytorch_model_fsdp_0"):
        yield from ("pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata")
    elif holds("optimizer.bin", "pytorch_model_fsdp.bin"):
        yield from ("pytorch_model_fsdp.bin", "optimizer.bin")
    # A subclass may save its weights under any name. Adapters and shards have files that name theirs.
    elif not (holds("adapter_config.json", "*.index.json") or any(map(_could_be_weights, folder.rglob("*")))):
        yield "model.safetensors"
    if args.save_only_model and not holds("optimizer*", "scheduler.pt", "rng_state*"):
        return
    if not is_deepspeeds:
        yield from () if holds("optimizer_0", "optimizer.bin", "pytorch_model_fsdp*") else ["optimizer.pt"]
        yield "scheduler.pt"
    if args.world_size == 1:
        # A checkpoint of several processes may be resumed on one, and the reverse.
        if not holds("rng_state_*.pth"):
            yield "rng_state.pth"
    elif not holds("rng_state.pth"):
        ranks = [args.process_index] if args.save_on_each_node else range(args.world_size)
        yield from (f"rng_state_{rank}.pth" for rank in ranks)


def _is_of_the_weights(file: str) -> bool:
    return _could_be_weights(Path(file)) or file.endswith(".index.json") or file.startswith("pytorch_model_fsdp")


def _could_be_weights(path: Path) -> bool:
    return path.suffix in _TENSOR_SUFFIXES and not path.name.startswith(_NOT_WEIGHTS)

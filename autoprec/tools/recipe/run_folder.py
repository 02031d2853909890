"""The folder that a run writes to. An earlier run there is resumed or replaced only when the user asks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from autoprec.core.files import Untyped, as_typed, format_yaml, read_json, read_yaml, write_atomically
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.recipe.fields import guess
from autoprec.tools.recipe.model_swap import CONFIGS, WEIGHTS, recover_drafts
from autoprec.tools.recipe.owned_files import OwnedFiles, aside_places
from autoprec.tools.recipe.schema import Recipe

_RECIPE_FILE = "autoprec_recipe.yaml"
_RESULTS_FILE = "train_results.json"
_STATE_FILE = "trainer_state.json"
_CHECKPOINT_LIST = "autoprec_files.json"
_PLAN_FILE = "autoprec_plan.json"
# What a run writes straight into its folder.
_RUN_FILES = (
    _RECIPE_FILE,
    _RESULTS_FILE,
    _STATE_FILE,
    _PLAN_FILE,
    "eval_results.json",
    "all_results.json",
    "autoprec_events.jsonl",
)
_MODEL_FILES = (*CONFIGS, *WEIGHTS, "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
_ELSEWHERE = "To use another folder, pass training.output_dir=FOLDER."


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path
    checkpoint: str | bool | None
    """Trainer's `resume_from_checkpoint`."""
    continues: bool
    """Whether what the folder holds is this run's own earlier part."""

    def start(self, recipe: Recipe) -> None:
        """Clear away an earlier run, and save the recipe. Its model stays until the new one is saved."""
        recover_drafts(self.path)
        owned = OwnedFiles(self.path)
        if not owned.recorded and (self.path / _RECIPE_FILE).exists():
            # An earlier release's run. Its checkpoints list their own files.
            owned.add(name for checkpoint in _checkpoints(self.path) for name in checkpoint_files(checkpoint))
        if self.continues:
            owned.delete([_RESULTS_FILE])
            in_the_way = [_RESULTS_FILE, _RECIPE_FILE]
        else:
            owned.delete(owned.run)
            # Trainer would write over such a folder, or resume from it.
            in_the_way = [*_RUN_FILES, *(path.name for path in _checkpoints(self.path))]
        others = [name for name in in_the_way if os.path.lexists(self.path / name) and not owned.owns(name)]
        for name, place in aside_places(self.path, others).items():
            (self.path / name).rename(place)
        values = dataclasses.asdict(recipe)
        values["training"].pop("hub_token", None)
        owned.run |= dict.fromkeys(_RUN_FILES)
        owned.save(self.path)
        write_atomically(self.path / _RECIPE_FILE, format_yaml(values))
        owned.add([_RECIPE_FILE])

    def finish(self) -> None:
        """Record the results as they are, so that a later run can tell if the user has changed them."""
        owned = OwnedFiles(self.path)
        owned.add([name for name, fingerprint in owned.run.items() if fingerprint is None])


def is_unfinished(folder: Path) -> bool:
    """Whether a run has started there and not ended. A model in that folder is then an earlier one."""
    return (folder / _RECIPE_FILE).exists() and not (folder / _RESULTS_FILE).exists()


def checkpoint_step(name: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"checkpoint-([0-9]+)", name)) else None


def checkpoint_files(checkpoint: Path) -> list[str]:
    """What the save wrote there, by its own list, as paths from the run's folder. None of it, in a renamed copy."""
    with contextlib.suppress(AutoPrecError, OSError, ValueError, KeyError, TypeError, AttributeError):
        sizes = read_json(checkpoint / _CHECKPOINT_LIST, "list of files")["files"]
        # The state holds the whole log, and may be larger than `read_json` allows.
        if json.loads((checkpoint / _STATE_FILE).read_bytes())["global_step"] == checkpoint_step(checkpoint.name):
            present = {name: checkpoint / name for name in sizes if (checkpoint / name).is_file()}
            unchanged = [name for name, path in present.items() if sizes[name] in (0, path.stat().st_size)]
            return [f"{checkpoint.name}/{name}" for name in (*unchanged, "scaler.pt", _CHECKPOINT_LIST)]
    return []


def _checkpoints(folder: Path) -> list[Path]:
    """Those with Trainer's own names, oldest first. A folder of which only the user's notes are left is none."""
    steps = {path: step for path in folder.glob("checkpoint-*") if (step := checkpoint_step(path.name)) is not None}
    marks = (_STATE_FILE, _PLAN_FILE, *_MODEL_FILES)
    return sorted((path for path in steps if any((path / name).exists() for name in marks)), key=steps.__getitem__)


def choose_folder(recipe: Recipe, *, resume: bool, overwrite: bool) -> RunFolder:
    """The recipe's folder, unless the run would destroy something there unasked. It changes nothing."""
    folder = Path(recipe.training["output_dir"]).expanduser()
    _check_usable(folder, Path(recipe.model.name))
    # A record that cannot be read should stop the run before the model is loaded.
    OwnedFiles(folder)
    named = _named_checkpoint(recipe)
    if named is not None and named.resolve().parent == folder.resolve():
        return RunFolder(folder, str(named), continues=True)
    if resume:
        _check_resumable(folder, recipe)
        return RunFolder(folder, True, continues=True)
    if not overwrite:
        _check_unused(folder)
    return RunFolder(folder, None if named is None else str(named), continues=False)


def _check_usable(folder: Path, model: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise AutoPrecError(f"cannot write to {folder}: {existing} is not a writable folder. {_ELSEWHERE}")
    if model.is_dir() and model.resolve() in [path.resolve() for path in (folder, *_checkpoints(folder))]:
        raise AutoPrecError(f"the run would replace the model that it starts from, in {folder}. {_ELSEWHERE}")


def _named_checkpoint(recipe: Recipe) -> Path | None:
    """The checkpoint in `training.resume_from_checkpoint`, a setting that Trainer itself never reads."""
    named = recipe.training.get("resume_from_checkpoint")
    if named is None:
        return None
    path = Path(as_typed(named)).expanduser()
    if not path.is_dir() or _checkpoints(path):
        raise AutoPrecError(
            f"training.resume_from_checkpoint is {named}, which is not a checkpoint's folder. "
            "For the last checkpoint, pass --resume."
        )
    return path


def _check_resumable(folder: Path, recipe: Recipe) -> None:
    if not _checkpoints(folder):
        raise AutoPrecError(f"{folder} holds no checkpoint to resume. Leave out --resume to start afresh.")
    if not (folder / _RECIPE_FILE).exists():
        return
    # An override that was forgotten the second time would train the checkpoint on other data, silently.
    then, now = (
        _essentials(read_yaml(folder / _RECIPE_FILE, "recipe")),
        _essentials(dataclasses.asdict(recipe)),
    )
    changed = [key for key in then | now if _meaning(key, then.get(key)) != _meaning(key, now.get(key))]
    if changed:
        changes = name_some([f"{key} was {then.get(key)} and is {now.get(key)}" for key in changed])
        raise AutoPrecError(
            f"the run in {folder} began with another recipe: {changes}. Repeat its overrides, or, if the "
            f"change is meant, pass training.resume_from_checkpoint={folder}/checkpoint-N, not --resume."
        )


def _meaning(key: str, value: Any) -> Any:
    """The peft section is saved as it was typed, so `0.10` and `0.1` must count as the same."""
    if not key.startswith("peft."):
        return str(value)
    return guess(Untyped(value) if isinstance(value, str) else value)


def _essentials(values: dict[str, Any]) -> dict[str, Any]:
    sections = [name for name in ("model", "data", "peft", "quantization") if isinstance(values.get(name), dict)]
    keys = {f"{name}.{key}": value for name in sections for key, value in values[name].items()}
    # Recipes that earlier releases saved lack the last two.
    first = {"task": values.get("task"), "reward_funcs": values.get("reward_funcs") or [], "model.use_kernels": False}
    return first | keys


def _check_unused(folder: Path) -> None:
    if (folder / _RESULTS_FILE).exists():
        problem = "already holds a finished run. Pass --overwrite to replace it"
    elif _checkpoints(folder):
        problem = "holds an unfinished run. Pass --resume to go on with it, or --overwrite to replace it"
    elif found := [name for name in _MODEL_FILES if (folder / name).exists()]:
        problem = f"already holds a model's files ({name_some(found)}). Pass --overwrite to replace them"
    else:
        return
    raise AutoPrecError(f"{folder} {problem}. {_ELSEWHERE}")

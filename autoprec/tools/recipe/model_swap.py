"""Replaces the model in a folder, so that a kill at any moment loses neither model, and leaves no mix that loads.

A model is several files, and the folder may hold the user's own, so no single rename can do it. The new files are
written to `new` in a hidden draft folder, and the old ones are moved to `old` there. Renaming `new` to `current`
puts the new model in force. `_finish_swap` moves the files of the one in force into the folder, after a kill too.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from autoprec.core.files import read_json
from autoprec.errors import AutoPrecError
from autoprec.tools.recipe.owned_files import RECORD_FILE, OwnedFiles, aside_places, fingerprint, remove_empty_parents

# Earlier releases named export's drafts after the command.
DRAFT = re.compile(r"\.autoprec-(?:draft|export)-(\d+)")
LABELS_FILE = "id2label.json"
CONFIGS = ("config.json", "adapter_config.json")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
MODEL_CARD = "README.md"
# If one of these stayed, a loader would take it for a part of the new model.
_LOADED = (
    *CONFIGS,
    *WEIGHTS,
    LABELS_FILE,
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "preprocessor_config.json",
    "processor_config.json",
    "autoprec_plan.json",
)


@contextlib.contextmanager
def new_model_in(folder: Path) -> Iterator[Path]:
    """An empty folder to save a model in. If the block ends well, that model takes the place of the one in `folder`."""
    folder = folder.absolute()
    home = nearest_existing(folder)
    recover_drafts(home)
    draft = home / f".autoprec-draft-{os.getpid()}"
    try:
        (draft / "new").mkdir(parents=True)
        yield draft / "new"
        _swap(draft, folder)
    finally:
        _finish_swap(draft)


def recover_drafts(folder: Path) -> None:
    """Finish or undo the swaps of processes that were killed."""
    for path in list(folder.glob(".autoprec-*")):
        found = DRAFT.fullmatch(path.name)
        # In a container, every run may have the same process number.
        if found and (int(found[1]) == os.getpid() or not psutil.pid_exists(int(found[1]))):
            _finish_swap(path)


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))


def _swap(draft: Path, folder: Path) -> None:
    new, owned = draft / "new", OwnedFiles(folder)
    if os.path.lexists(folder / MODEL_CARD) and not owned.owns(MODEL_CARD):
        (new / MODEL_CARD).unlink(missing_ok=True)
    coming = _files(new)
    in_the_way = dict.fromkeys([*coming, *_LOADED, *_shards(folder)])
    present = [name for name in {**in_the_way, **owned.model} if os.path.lexists(folder / name)]
    ours = [name for name in present if owned.owns(name)]
    others = [name for name in present if name in in_the_way and name not in ours]

    owned.model = {name: fingerprint(new / name) for name in coming}
    owned.run = {name: mark for name, mark in owned.run.items() if name not in in_the_way}
    owned.save(new)
    for name in coming:
        with (new / name).open("rb+") as file:
            os.fsync(file.fileno())
    if draft.parent != folder:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # This fails if something has filled the folder in the meantime.
        new.rename(folder)
        return

    leaving = [*ours, *others, *([RECORD_FILE] if owned.recorded else [])]
    aside = aside_places(folder, others)
    # The config leaves first and comes last, so a kill leaves a folder that does not load until it is settled.
    # An index leaves after its shards, which nothing else names.
    for name in sorted(leaving, key=lambda name: (name not in CONFIGS, name.endswith(".index.json"))):
        (folder / name).rename(aside.get(name) or _with_parent(draft / "old" / name))
    new.rename(draft / "current")


def _finish_swap(draft: Path) -> None:
    """Put the files of the model that is in force in their places, and remove the draft. It can be repeated."""
    folder = draft.parent
    side = draft / "current" if os.path.lexists(draft / "current") else draft / "old"
    names = {*_files(side), *_files(draft / "old"), *_files(draft / "new")}
    for name in sorted(names, key=lambda name: (name in CONFIGS, name)):
        path = folder / name
        # The drafts of earlier releases were reached through links.
        if path.is_symlink() and draft.name in path.readlink().parts:
            path.unlink()
        if os.path.lexists(side / name) and not os.path.lexists(path):
            (side / name).replace(_with_parent(path))
        remove_empty_parents(folder, name)
    # Without `current`, what is left of the old model would count as in force.
    shutil.rmtree(draft / "old", ignore_errors=True)
    shutil.rmtree(draft, ignore_errors=True)


def _shards(folder: Path) -> list[str]:
    """They go with their index, so that a model that is moved aside stays whole."""
    with contextlib.suppress(AutoPrecError, KeyError, TypeError, AttributeError):
        shards = read_json(folder / "model.safetensors.index.json", "index")["weight_map"].values()
        return sorted(set(shards) & set(os.listdir(folder)))
    return []


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

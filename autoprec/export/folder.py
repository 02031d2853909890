"""The folder that an export goes to. Its files appear only once they are complete and checked."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from autoprec.console import explained
from autoprec.errors import AutoPrecError, name_some

_DRAFT = re.compile(r"\.autoprec-export-(\d+)")
_CONFIG = "config.json"
# What an earlier model may have left, and a loader would then take for this one's.
_LEFTOVERS = """config.json model.safetensors* model-*-of-*.safetensors pytorch_model*.bin* adapter_model.*
    adapter_config.json generation_config.json chat_template.* tokenizer.json tokenizer_config.json tokenizer.model
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt spiece.model preprocessor_config.json
    processor_config.json autoprec_plan.json"""


def check_folder(out: Path, overwrite: bool, sources: Sequence[str]) -> None:
    """Refuse a folder that cannot be written, or where writing would destroy something unasked."""
    existing = _nearest_existing(out)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise AutoPrecError(f"cannot write to {out}: {existing} is not a writable folder. Pass another --out.")
    if any(os.path.isdir(source) and Path(source).resolve() == out.resolve() for source in sources):
        raise AutoPrecError(f"the export would replace the model that it is made from, in {out}. Pass another --out.")
    found = sorted(path.name for path in out.iterdir() if not _DRAFT.fullmatch(path.name)) if out.is_dir() else []
    if found and not overwrite:
        raise AutoPrecError(
            f"{out} is not empty: it holds {name_some(found)}. Pass another --out, or --overwrite to replace the "
            "files of a model there and keep the rest."
        )


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder whose files move to `out` if the block ends well, and are deleted otherwise."""
    home = _nearest_existing(out)
    for path in home.glob(".*"):
        # Left by a process that was killed outright.
        if (found := _DRAFT.fullmatch(path.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(path, ignore_errors=True)
    draft = home / f".autoprec-export-{os.getpid()}"
    with _stopping_cleanly(), explained(f"cannot write to {out}", kinds=(OSError,)):
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
            _publish(draft, out, existed=home == out.absolute())
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, out: Path, existed: bool) -> None:
    if not existed:
        out.parent.mkdir(parents=True, exist_ok=True)
        # This fails if something has filled the folder in the meantime.
        draft.rename(out)
        return
    # The config goes first and comes last, so that a mix of two models never loads.
    for pattern in _LEFTOVERS.split():
        for path in list(out.glob(pattern)):
            path.unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name == _CONFIG):
        if path.is_dir():
            shutil.rmtree(out / path.name, ignore_errors=True)
        path.replace(out / path.name)


def _nearest_existing(out: Path) -> Path:
    return next(path for path in (out.absolute(), *out.absolute().parents) if os.path.lexists(path))


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat a request to terminate like Ctrl-C, which lets the draft be removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

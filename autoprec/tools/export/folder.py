"""The folder that an export goes to. Its files appear only once they are complete and checked."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoprec.core.console import explained
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.recipe.model_swap import DRAFT, nearest_existing, new_model_in
from autoprec.tools.recipe.owned_files import OwnedFiles


def check_folder(out: Path, overwrite: bool, sources: Sequence[str], advice: str = "Pass another --out") -> None:
    """Refuse a folder that cannot be written, or where writing would destroy something unasked."""
    existing = nearest_existing(out)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise AutoPrecError(f"cannot write to {out}: {existing} is not a writable folder. {advice}.")
    if any(os.path.isdir(source) and Path(source).resolve() == out.resolve() for source in sources):
        raise AutoPrecError(f"the result would replace the model that it is made from, in {out}. {advice}.")
    found = sorted(path.name for path in out.iterdir() if not DRAFT.fullmatch(path.name)) if out.is_dir() else []
    if found and not overwrite:
        raise AutoPrecError(
            f"{out} is not empty: it holds {name_some(found)}. {advice}, or --overwrite to replace the "
            "files of a model there and keep the rest."
        )
    # A record that cannot be read should stop the export before its work, not after.
    OwnedFiles(out)


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder whose files replace the model in `out` if the block ends well, and are deleted otherwise."""
    with _stopping_cleanly(), explained(f"cannot write to {out}", kinds=(OSError,)), new_model_in(out) as draft:
        yield draft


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

"""The record of the files that autoprec wrote in a folder. It deletes only those, and only if they are unchanged."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path

from autoprec.core.console import note
from autoprec.core.files import read_json, write_atomically
from autoprec.errors import AutoPrecError, name_some

RECORD_FILE = "autoprec_written.json"
RECORD_VERSION = 1
# Trainer uploads nothing that starts with an underscore.
_ASIDE = "_replaced"

_SAMPLE_BYTES = 1024 * 1024

Fingerprints = dict[str, str | None]
"""By path inside the folder. None stands for a file that a run is still writing."""


class OwnedFiles:
    """One folder's record: the files of its `model`, and the others of its `run`."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / RECORD_FILE
        self.model: Fingerprints = {}
        self.run: Fingerprints = {}
        self.recorded = path.exists()
        if self.recorded:
            self.model, self.run = _read(path)

    def owns(self, name: str) -> bool:
        path, known = self.folder / name, self.model | self.run
        # A damaged record, or a link that the user made, must not lead out of the folder.
        inside = ".." not in path.parts[len(self.folder.parts) :] and not Path(name).is_absolute()
        if name not in known or not inside or path.parent.resolve() != (self.folder.resolve() / name).parent:
            return False
        return path.is_file() and known[name] in (None, fingerprint(path))

    def add(self, names: Iterable[str]) -> None:
        """Record those of a run's files that exist, as they are now."""
        self.run |= {name: fingerprint(self.folder / name) for name in names if (self.folder / name).is_file()}
        self.save(self.folder)

    def add_to_model(self, names: Iterable[str]) -> None:
        self.model |= {name: fingerprint(self.folder / name) for name in names}
        self.save(self.folder)

    def delete(self, names: Iterable[str]) -> None:
        """Delete those that autoprec owns, and the subfolders that this empties."""
        for name in list(names):
            if self.owns(name):
                (self.folder / name).unlink()
                remove_empty_parents(self.folder, name)
            self.model.pop(name, None)
            self.run.pop(name, None)

    def save(self, folder: Path) -> None:
        record = {"version": RECORD_VERSION, "model": self.model, "run": self.run}
        write_atomically(folder / RECORD_FILE, json.dumps(record, indent=1) + "\n")


def fingerprint(path: Path) -> str:
    """The size and a digest of both ends: quick for weights, and unlike a time it survives copying the folder."""
    size = path.stat().st_size
    with path.open("rb") as file:
        digest = hashlib.blake2b(file.read(_SAMPLE_BYTES), digest_size=12)
        file.seek(max(size - _SAMPLE_BYTES, _SAMPLE_BYTES))
        digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}:{digest.hexdigest()}"


def aside_places(folder: Path, names: list[str]) -> dict[str, Path]:
    """A new place in `folder` for each of these, which are in the way but may be the user's. It tells the user."""
    if not names:
        return {}
    places = (folder / f"{_ASIDE}-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not any(os.path.lexists(place / name) for name in names))
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
    note(f"moving {name_some(names)} to {aside}: autoprec deletes only what it wrote and nobody has changed since")
    return {name: aside / name for name in names}


def remove_empty_parents(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _read(path: Path) -> tuple[Fingerprints, Fingerprints]:
    advice = "Delete it to go on; autoprec then moves the old files aside."
    try:
        saved = read_json(path, "record of files")
    except AutoPrecError as error:
        raise AutoPrecError(f"{error} {advice}") from None
    version, model, run = (saved.get(key) if isinstance(saved, dict) else None for key in ("version", "model", "run"))
    if isinstance(version, int) and version > RECORD_VERSION:
        raise AutoPrecError(f"{path} has version {version}, so a newer autoprec wrote it. Upgrade autoprec.")
    if not (version == RECORD_VERSION and isinstance(model, dict) and isinstance(run, dict)):
        raise AutoPrecError(f"{path} is not a record of files. {advice}")
    return model, run

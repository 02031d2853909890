"""The rows that a model is measured on: built-in ones, or the first of a user's text, images or recordings."""

from __future__ import annotations

import dataclasses
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.core.console import note
from autoprec.core.decoding import TextFile
from autoprec.errors import AutoPrecError
from autoprec.tools.inspection.media import AUDIO, IMAGE, Media, kind_of
from autoprec.tools.inspection.text import Pair, first_rows, sample_texts, text_length

_NOUNS = {IMAGE: "images", AUDIO: "recordings"}
# A folder of this many files is judged by its first ones.
_FILES_TO_LIST = 10_000
_LONGEST_CAPTION = 2000


@dataclasses.dataclass(frozen=True)
class Row:
    text: str
    target: str
    """May be empty."""
    seed: int
    """For the image or sound that is made where the row has none."""
    media: Media | None = None


def rows_of(texts: Sequence[Pair], first_seed: int = 0) -> list[Row]:
    return [Row(text, target, seed) for seed, (text, target) in enumerate(texts, first_seed)]


class UserData:
    """What `--data` names. It is read at once, so that a mistake shows before a model is loaded."""

    def __init__(self, source: str, limit: int) -> None:
        self.source, self._limit = source, limit
        self._media = list(itertools.islice(_media_rows(source), limit))
        self._texts = [] if self._media else sample_texts(source, limit)

    def rows(self, needed: str | None, reads_text: bool, captions: Sequence[Pair]) -> list[Row]:
        """Rows for a model that takes this kind of media, if any. `captions` serve where the files have no text."""
        fitting = [(media, text) for media, text in self._media if media.kind == needed]
        if fitting:
            pairs = zip(fitting, itertools.cycle(captions))
            return [Row(text or stand_in, "", 0, media) for (media, text), (_, stand_in) in pairs]
        if needed and (self._media or not reads_text):
            raise AutoPrecError(
                f"{self.source} holds no {_NOUNS[needed]}, and this model needs them. Pass a file, a folder of "
                "files or a table with a column of their paths, or leave out --data."
            )
        if self._media and not any(text for _, text in self._media):
            raise AutoPrecError(f"{self.source} holds {_NOUNS[self._media[0][0].kind]}, and this model reads text.")
        if needed:
            note(f"{self.source} holds no {_NOUNS[needed]}, so its text is paired with built-in ones")
        return rows_of(self._texts or [(text, "") for _, text in self._media if text])


def _media_rows(source: str) -> Iterator[tuple[Media, str]]:
    path = Path(source).expanduser()
    if kind_of(path.name) and not path.is_dir():
        if not path.is_file():
            raise AutoPrecError(f"the data file {source} does not exist. Check the path.")
        return _files([path])
    if path.is_dir():
        for table in (path / "metadata.jsonl", path / "metadata.csv"):
            if table.is_file():
                return _table(str(table))
        listed = sorted(itertools.islice(path.rglob("*.*"), _FILES_TO_LIST))
        files = [file for file in listed if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        media = [file for file in files if kind_of(file.name)]
        # A dataset of text may have a picture for its description.
        if 2 * len(media) > sum(file.suffix != ".txt" for file in files):
            return _files(media)
    return _table(source)


def _files(paths: Sequence[Path]) -> Iterator[tuple[Media, str]]:
    for path in paths:
        caption, text = path.with_suffix(".txt"), ""
        if caption.is_file():
            with TextFile(caption).open() as file:
                text = file.read(_LONGEST_CAPTION).strip()
        yield Media(kind_of(path.name) or "", str(path), path), text


def _table(source: str) -> Iterator[tuple[Media, str]]:
    """Each row's first file, with the longest of its other cells. Nothing, if the first row names no file."""
    folder = Path(source).expanduser().parent
    for number, row in enumerate(first_rows(source), start=1):
        found = {key: media for key, cell in row.items() if (media := _cell(cell, folder, f"row {number} of {source}"))}
        texts = [cell for key, cell in row.items() if key not in found and isinstance(cell, str)]
        if found:
            yield next(iter(found.values())), max(texts, key=text_length, default="")
        elif number == 1:
            return


def _cell(cell: Any, folder: Path, place: str) -> Media | None:
    # A dataset gives its images decoded.
    if hasattr(cell, "getpixel"):
        cell.convert("RGB").save(picture := io.BytesIO(), "BMP")
        return Media(IMAGE, f"in {place}", picture.getvalue())
    # The datasets library stores a file as its bytes and its name, which may be missing.
    if isinstance(cell, dict) and isinstance(content := cell.get("bytes"), bytes):
        is_sound = content[:4] in (b"fLaC", b"OggS") or content[8:12] == b"WAVE" or content[:3] == b"ID3"
        return Media(kind_of(cell.get("path") or "") or (AUDIO if is_sound else IMAGE), f"in {place}", content)
    name = cell.get("path") if isinstance(cell, dict) else cell
    if not isinstance(name, str) or len(name) > 1000 or not (kind := kind_of(name.strip())):
        return None
    path = folder / name.strip()
    # A sentence may end in a file's name too, but then it has spaces and is not on disk.
    if "://" in name or (" " in name.strip() and not os.path.isfile(path)):
        return None
    return Media(kind, f"{path}, which {place} names", path)

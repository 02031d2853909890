"""Opening a text file in whichever encoding it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, cast

from autoprec.console import note
from autoprec.errors import AutoPrecError

MAX_ROW_CHARACTERS = 64 * 1024 * 1024
# Decoding removes the one at the start of a file. Joined files have more, each at the start of a line.
BYTE_ORDER_MARK = "\ufeff"

_CHUNK = 1024 * 1024
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Western text has lone accents. Whole words of high bytes are Cyrillic, Greek or Asian code pages.
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}|[^\x00-\x7f\udc80-\udcff]")


def open_text(path: Path, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """The file's text, with every kind of line end read as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding, errors=errors)


def detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) < len(start) / 8 or min(even, odd) > max(even, odd) / 8:
            raise AutoPrecError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
        return "utf-16-be" if even > odd else "utf-16-le"
    return _utf8_or_windows(path)


def _utf8_or_windows(path: Path) -> str:
    line, stray_line, western = 1, None, True
    # The first accent may be on the last line, so the whole file decides.
    with open_text(path, "utf-8", errors="surrogateescape") as file:
        while chunk := file.read(_CHUNK):
            if not chunk.isascii():
                western = western and not _NOT_WESTERN.search(chunk)
                if stray_line is None and (stray := _STRAY_BYTE.search(chunk)):
                    stray_line = line + chunk.count("\n", 0, stray.start())
            line += chunk.count("\n")
    if stray_line is None:
        return "utf-8-sig"
    if not western:
        raise AutoPrecError(
            f"{path}, line {stray_line}: this is not UTF-8, and the file is not all Windows-1252 either, "
            "so its letters cannot be told. Save it as UTF-8."
        )
    note(f"{path} is not UTF-8 (line {stray_line}), so it is read as Windows-1252")
    return "cp1252"


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")

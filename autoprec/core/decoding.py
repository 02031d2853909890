"""The one place where the bytes of a user's file become text."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, cast

from autoprec.core.console import note
from autoprec.errors import AutoPrecError

_BLOCK = 4096
# UTF-32's first mark begins with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_UNDECODED = "[\udc80-\udcff]"
# Windows-1252 has a letter for nearly every byte, so other text comes out of it as a word of accents, or as `Ã©`.
_TRAIL = f"[{bytes(range(0x80, 0xC0)).decode('cp1252', 'ignore')}]"
_GARBLED = f"{_UNDECODED}|[À-ÿ]{{4}}|[Â-ÅÎ-Ñ×-Ù]{_TRAIL}|[à-ð](?!\xa0){_TRAIL}{{2}}"


class TextFile:
    """A text file, gzipped or not, that is known to decode. `content` is its bytes, if they have been read."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path, self.content = path, content
        with self._bytes() as file:
            self.encoding = _unicode_encoding(file.read(_BLOCK))
        if line := self._first_line_with(_UNDECODED, self.encoding):
            if self.encoding != "utf-8" or self._first_line_with(_GARBLED, "cp1252"):
                raise AutoPrecError(
                    f"{path}, line {line}: this is not UTF-8, and the file is not all UTF-16 or Windows-1252 either. "
                    "It mixes encodings, has another one, or is not text. Save it as UTF-8."
                )
            self.encoding = "cp1252"
            note(f"{path} is not UTF-8, so it is read as Windows-1252")

    def open(self) -> IO[str]:
        """The text, with every kind of line end read as a newline."""
        return io.TextIOWrapper(self._bytes(), self.encoding)

    def _bytes(self) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        return cast(IO[bytes], gzip.open(self.path)) if self.path.suffix.lower() == ".gz" else self.path.open("rb")

    def _first_line_with(self, pattern: str, encoding: str) -> int | None:
        line = 1
        with io.TextIOWrapper(self._bytes(), encoding, errors="surrogateescape") as file:
            try:
                while chunk := file.read(16 * _BLOCK):
                    if not chunk.isascii() and (found := re.search(pattern, chunk)):
                        return line + chunk.count("\n", 0, found.start())
                    line += chunk.count("\n")
            except UnicodeError:
                # Broken UTF-16 has bytes that cannot be escaped.
                return line
        return None


def _unicode_encoding(start: bytes) -> str:
    """The form of Unicode that a file with these first bytes has, if it has one."""
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in its ASCII: each comma, space and line end has a zero byte on the same side.
    first, second = start[::2].count(0), start[1::2].count(0)
    if max(first, second) > max(4 * min(first, second), len(start) // 100, 1):
        return "utf-16-be" if first > second else "utf-16-le"
    return "utf-8"

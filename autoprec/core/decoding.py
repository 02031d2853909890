"""The one place where the bytes of a user's file become text. chardet tells the encoding."""

from __future__ import annotations

import gzip
import io
import itertools
import re
from pathlib import Path
from typing import IO, cast

from autoprec.core.console import note
from autoprec.errors import AutoPrecError

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK, _SAMPLE_BLOCKS = 4096, 48
_UNDECODED = "[\udc80-\udcff]"
# Windows-1252 has a letter for nearly every byte, so other text comes out of it as a word of accents, or as `Ã©`.
_TRAIL = f"[{bytes(range(0x80, 0xC0)).decode('cp1252', 'ignore')}]"
_GARBLED = f"{_UNDECODED}|[À-ÿ]{{4}}|[Â-ÅÎ-Ñ×-Ù]{_TRAIL}|[à-ð](?!\xa0){_TRAIL}{{2}}"


class TextFile:
    """A text file, gzipped or not, that is known to decode. `content` is its bytes, if they have been read."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        # Imported here, so that a model can be trained from a checkout on a GPU host that lacks it.
        import chardet

        self.path, self.content = path, content
        with self._bytes() as file:
            start = file.read(_BLOCK)
            # The first accent may be on the last line, and plain ASCII after the start tells nothing.
            accented = (block for block in iter(lambda: file.read(_BLOCK), b"") if not block.isascii())
            sample = b"".join([start, *itertools.islice(accented, _SAMPLE_BLOCKS)])
        self.encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"
        self._check()

    def open(self) -> IO[str]:
        """The text, with every kind of line end read as a newline."""
        return io.TextIOWrapper(self._bytes(), self.encoding)

    def _bytes(self) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        return cast(IO[bytes], gzip.open(self.path)) if self.path.suffix.lower() == ".gz" else self.path.open("rb")

    def _check(self) -> None:
        """Refuse a file that would give wrong letters anywhere. No other encoding is tried."""
        is_windows = self.encoding == "cp1252"
        if line := self._first_line_with(_GARBLED if is_windows else _UNDECODED, self.encoding):
            # What the user has to mend is the line that is not UTF-8.
            line = self._first_line_with(_UNDECODED, "utf-8") if is_windows else line
            raise AutoPrecError(
                f"{self.path}, line {line}: this is not UTF-8, and the file is not all UTF-16 or Windows-1252 either. "
                "It mixes encodings, has another one, or is not text. Save it as UTF-8."
            )
        if is_windows:
            note(f"{self.path} is not UTF-8, so it is read as Windows-1252")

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

"""Rows of JSON and JSON Lines files, read a piece at a time. The content tells which, not the name."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from autoprec.core.decoding import TextFile
from autoprec.core.files import Untyped
from autoprec.errors import AutoPrecError
from autoprec.tools.data.columns import Layout, normalized
from autoprec.tools.data.json_wrappers import check_not_wrapper, unwrap
from autoprec.tools.data.limits import MAX_ROW_CHARACTERS, check_row, json_values

_ADVICE = "If it wraps the rows, save them as JSON Lines or as one top-level array."
_CHUNK = 64 * 1024
_GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(path: Path, layouts: Sequence[Layout], splits: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    with TextFile(path).open() as file:
        values = _Scanner(file, path, layouts).values()
        first = list(itertools.islice(values, 2))
        inner = unwrap(path, first[0][1], layouts, splits) if len(first) == 1 else None
        for number, value in itertools.chain(first, values) if inner is None else enumerate(inner, start=1):
            place = f"{'line' if inner is None else 'row'} {number}"
            if inner is None:
                check_not_wrapper(path, number, value, layouts)
            if not isinstance(value, dict | str | None):
                raise AutoPrecError(f'{path}, {place}: a row must be an object, such as {{"text": "..."}}.')
            yield place, {"text": value} if isinstance(value, str) else value or {}


class _Scanner:
    """Yields a file's values with their lines, taking the items of a top-level array one by one."""

    def __init__(self, file: IO[str], path: Path, layouts: Sequence[Layout]) -> None:
        self.file, self.path = file, path
        self.wanted = {normalized(name) for layout in layouts for name in layout.values()}
        # Numbers stay as typed, so that 1.50 is not trained on as 1.5. NaN is how pandas writes a missing value.
        self.decoder = json.JSONDecoder(
            parse_int=Untyped, parse_float=Untyped, parse_constant=lambda _: None, object_pairs_hook=self._object
        )
        self.text, self.position, self.line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while character := self._peek():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self.position + 1)
            elif character not in '{"n[':
                raise self._invalid(self.line, "expected a row in braces")
            else:
                yield self.line, self._decode()
        if in_array:
            raise self._invalid(self.line, "the file ends before its closing ]")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Python keeps the last value of a repeated key, which would lose the rows or the text of the first."""
        whole = dict(pairs)
        for key, value in pairs if len(whole) < len(pairs) else ():
            if value != whole[key] and (isinstance(value, list | dict) or normalized(key) in self.wanted):
                raise AutoPrecError(f"{self.path}, line {self.line}: an object has the key {key!r} twice. Keep one.")
        return whole

    def _peek(self) -> str:
        while True:
            gap = _GAP.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _decode(self) -> Any:
        while True:
            check_row(f"{self.path}, line {self.line}", 0, json_values(self.text, self.position), _ADVICE)
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError:
                raise self._invalid(self.line, "it is nested too deeply") from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                cut_short = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if not (cut_short and self._read_more()):
                    row = f", in the row that starts on line {self.line}" if line != self.line else ""
                    raise self._invalid(line, error.msg.removesuffix(" at").lower() + row) from None
            else:
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        check_row(f"{self.path}, line {self.line}", len(rest), advice=_ADVICE)
        # Doubling keeps the repeated attempts at a long value linear in its length.
        more = self.file.read(min(max(_CHUNK, len(rest)), MAX_ROW_CHARACTERS + 1 - len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)

    def _invalid(self, line: int, cause: str) -> AutoPrecError:
        return AutoPrecError(f"{self.path}, line {line}: not valid JSON: {cause}. Correct or remove the row.")

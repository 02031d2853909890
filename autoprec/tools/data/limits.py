"""How large one row may be. Its text is measured before it is parsed, since values take far more memory than text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO

from autoprec.errors import AutoPrecError

MAX_ROW_CHARACTERS = 64 * 1024 * 1024
MAX_ROW_VALUES = 2_000_000

_JSON_MARK = re.compile(r'\\.|["\[\]{},]')


def check_row(place: str, characters: int, values: int = 0, advice: str = "Split it, or remove it.") -> None:
    for size, limit, unit in ((characters, MAX_ROW_CHARACTERS, "characters"), (values, MAX_ROW_VALUES, "values")):
        if size > limit:
            raise AutoPrecError(f"{place}: the row is larger than the limit of {limit:,} {unit}. {advice}")


def limited_lines(file: IO[str], name: object, delimiter: str = "") -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_VALUES:
            check_row(f"{name}, line {number}", len(line), line.count(delimiter) if delimiter else 0)
        yield line


def json_values(text: str, start: int = 0) -> int:
    """The values inside the JSON value at `start`, counted no further than the limit. 0 if it cannot be near that."""
    values, depth, in_text = 0, 0, False
    for mark in _JSON_MARK.finditer(text, start) if len(text) - start > MAX_ROW_VALUES else ():
        in_text ^= mark[0] == '"'
        if not in_text:
            values += mark[0] in ",[{"
            depth += (mark[0] in "[{") - (mark[0] in "]}")
            if depth <= 0 or values > MAX_ROW_VALUES:
                break
    return values

"""Rows of CSV and TSV files. Every cell stays the text that was typed."""

from __future__ import annotations

import csv
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.data.columns import Layout, find_layout, fold, missing_columns
from autoprec.data.encoding import MAX_ROW_CHARACTERS, detect_encoding, open_text
from autoprec.errors import AutoPrecError

MAX_TITLE_LINES = 30

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool

    @property
    def width(self) -> int:
        return sum(bool(name) for name in self.names)


def table_rows(path: Path, layouts: Sequence[Layout]) -> Iterator[tuple[str, dict[str, Any]]]:
    encoding = detect_encoding(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        header = _find_header(path, itertools.islice(file, MAX_TITLE_LINES + 1), layouts)
    if header is None:
        return
    quoted = header.delimiter != "\t" or _quotes_pair_up(path, encoding, header)
    for line, cells in _records(path, encoding, header, quoted):
        # Joined exports repeat their header.
        if not "".join(cells).strip() or _names(cells) == header.names:
            continue
        if "".join(cells[len(header.names) :]).strip():
            raise AutoPrecError(
                f"{path}, line {line}: {len(cells)} fields under {len(header.names)} column names. "
                f"Put double quotes around text that holds {header.delimiter!r}."
            )
        yield f"line {line}", dict(itertools.zip_longest(header.names, cells[: len(header.names)]))


def _find_header(path: Path, lines: Iterable[str], layouts: Sequence[Layout]) -> _Header | None:
    """The line that names the wanted columns. It settles the delimiter too, and what is above is a title."""
    candidates = []
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if names:
                used = delimiter if delimiter in line else _NO_DELIMITER
                candidates.append(_Header(number, names, used, spaced=f"{delimiter} " in line))
    if not candidates:
        return None
    matching = [header for header in candidates if find_layout(layouts, header.names)]
    if not matching:
        raise missing_columns(str(path), layouts, _likeliest(candidates).names)
    header = max(matching, key=lambda header: header.width)
    wanted = {fold(name) for name in (find_layout(layouts, header.names) or {}).values()}
    for name in header.names:
        if fold(name) in wanted and header.names.count(name) > 1:
            raise AutoPrecError(f"{path}, line {header.line}: two columns are named {name!r}. Rename one.")
    return header


def _likeliest(candidates: list[_Header]) -> _Header:
    """The header to show in a message: the first line of several fields, if it is near the top."""
    first = next((header.line for header in candidates if header.width > 1), candidates[0].line)
    return max((header for header in candidates if header.line == first), key=lambda header: header.width)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().lstrip("\ufeff") for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _records(path: Path, encoding: str, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    with open_text(path, encoding) as file:
        reader = csv.reader(
            itertools.islice(file, header.line, None),
            delimiter=header.delimiter,
            skipinitialspace=header.spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        line = header.line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise AutoPrecError(
                f"{path}, line {line}: the quotes do not pair up ({error}). "
                'Close the field, and write a quote inside it as "".'
            ) from None


def _quotes_pair_up(path: Path, encoding: str, header: _Header) -> bool:
    """Spreadsheets quote the fields of a TSV file. Scripts mostly do not, and their quotes are text."""
    try:
        for _ in _records(path, encoding, header, quoted=True):
            pass
    except AutoPrecError:
        return False
    return True

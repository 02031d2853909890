"""Rows of CSV and TSV files. Every cell stays the text that was typed."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.core.decoding import TextFile
from autoprec.tools.data.columns import BYTE_ORDER_MARK, Layout
from autoprec.tools.data.headers import DELIMITERS, MAX_TITLE_LINES, Header, Record, Table, is_blank, names_in
from autoprec.tools.data.limits import MAX_ROW_CHARACTERS, limited_lines
from autoprec.tools.data.quoting import is_quoted, plain_records, quoted_records

# How far to look for the end of a quoted cell that starts in the first lines.
_HEAD_CHARACTERS = 1024 * 1024
# The delimiter is not known yet, so a quoted cell may stand between any two.
_OPENING = re.compile(f'(?:^|[{DELIMITERS}]) *"|\n', re.MULTILINE)
_AFTER_CLOSING = re.compile(f" *(?:[{DELIMITERS}\n]|$)")
_QUOTES = re.compile('"+')


def table_rows(path: Path, layouts: Sequence[Layout]) -> Iterator[tuple[str, dict[str, Any]]]:
    source = TextFile(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with source.open() as file:
        head = list(_first_lines(file.read(_HEAD_CHARACTERS)))

    quoting: dict[tuple[int, str], bool] = {}

    def lines(header: Header) -> Iterator[str]:
        with source.open() as file:
            yield from itertools.islice(limited_lines(file, path, header.delimiter), _last_line(header), None)

    def records(header: Header) -> Iterator[Record]:
        start = _last_line(header) + 1
        if (key := (header.line, header.delimiter)) not in quoting:
            quoting[key] = is_quoted(path, header, start, lambda: lines(header))
        if not quoting[key]:
            return plain_records(lines(header), header, start)
        return ((line, cells) for line, cells, _ in quoted_records(path, lines(header), header, start))

    def above(header: Header) -> list[Record]:
        split = [(line, _split(text, header.delimiter)) for line, text in head if line < header.line]
        return [(line, cells) for line, cells in split if not is_blank(cells)]

    candidates = [
        Header(line, names, delimiter, text)
        for line, text in head
        for delimiter in [delimiter for delimiter in DELIMITERS if delimiter in text] or [""]
        if (names := names_in(_split(text, delimiter, trim=True)))
    ]
    yield from Table(str(path), "line", layouts, records, above).rows(candidates)


def _last_line(header: Header) -> int:
    return header.line + header.text.count("\n")


def _split(text: str, delimiter: str, trim: bool = False) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter or "\x1f", skipinitialspace=trim), [])
    except csv.Error:
        # The text has a line break, in a cell that is quoted only under another delimiter.
        return [text]


def _first_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that could be the header, by number. A line inside a quoted cell is part of the one before."""
    line, start = 1, 0
    while start < len(text) and line <= MAX_TITLE_LINES + 1:
        start += text.startswith(BYTE_ORDER_MARK, start)
        end = _end_of_record(text, start)
        yield line, text[start:end]
        line, start = line + text.count("\n", start, end) + 1, end + 1


def _end_of_record(text: str, position: int) -> int:
    while found := _OPENING.search(text, position):
        if found[0] == "\n":
            return found.start()
        position = found.end()
        # Inside a cell, quotes come in pairs. The first that does not is the cell's end, if a delimiter follows.
        closing = next((run for run in _QUOTES.finditer(text, position) if len(run[0]) % 2), None)
        if closing and _AFTER_CLOSING.match(text, closing.end()):
            position = closing.end()
    return len(text)

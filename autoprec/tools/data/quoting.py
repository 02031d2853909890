"""The two ways to read a table's quotes, and which of them a file supports.

A spreadsheet puts quotes around a cell that holds a delimiter, a quote or a line break. A script often just joins
cells with tabs, and then a quote is text. Read the wrong way, one stray quote swallows every row up to the next.
"""

from __future__ import annotations

import csv
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from autoprec.core.console import note
from autoprec.errors import AutoPrecError
from autoprec.tools.data.columns import BYTE_ORDER_MARK
from autoprec.tools.data.headers import Header, Record, is_blank, is_prose, overflows
from autoprec.tools.data.limits import check_row

_NO_DELIMITER = "\x1f"
# Files with commas or semicolons follow the CSV standard, which has quotes. These have no standard.
_OFTEN_UNQUOTED = ("\t", "|")


def plain_records(lines: Iterable[str], header: Header, start: int) -> Iterator[Record]:
    """One record a line, with quotes as text. `start` is the number of the first line."""
    for number, line in enumerate(lines, start):
        yield number, _split(line, header)


def quoted_records(
    path: Path, lines: Iterable[str], header: Header, start: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Records by the rules of CSV, each with the lines that it was read from."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = values = 0
        for line in lines:
            size, values = (size + len(line), values + line.count(delimiter) + 1) if taken else (len(line), 0)
            check_row(f"{path}, line {start}", size, values, "Check that its quotes pair up.")
            # Before a quote, the mark would make the quote text.
            taken.append(line if taken else line.lstrip(BYTE_ORDER_MARK))
            yield taken[-1]

    delimiter = header.delimiter or _NO_DELIMITER
    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=_is_spaced(header), strict=True):
            yield start, cells, taken.copy()
            start += len(taken)
            taken.clear()
    except csv.Error as error:
        raise AutoPrecError(
            f"{path}, line {start}: the quotes do not pair up ({error}). "
            'Close the field, and write a quote inside it as "".'
        ) from None


def is_quoted(path: Path, header: Header, start: int, lines: Callable[[], Iterable[str]]) -> bool:
    """Whether to read the file by the rules of CSV. Where that is in doubt, it says so or stops."""
    if any(name.lstrip().startswith('"') for name in _split(header.text, header)):
        return True
    signs = _Signs()
    signs.gather(quoted_records(path, lines(), header, start), header)
    if header.delimiter not in _OFTEN_UNQUOTED:
        if signs.swallows and not signs.needed:
            if signs.bare:
                raise _unclear(path, signs.swallows)
            first, last = signs.swallows
            note(f"{path}, line {first}: a quote joins lines {first} to {last} into one row")
        return True
    if not (signs.first_quoted or signs.broken):
        return True
    shapes = {_shape(cells, header) for _, cells in plain_records(lines(), header, start)}
    plain_fits = shapes <= {"full", "blank"}
    if plain_fits and (signs.bare or signs.ragged or (signs.needless and not signs.needed)):
        return False
    if signs.broken:
        # A spreadsheet's file that is damaged gets its error, where plain reading would leave quotes in every cell.
        return signs.needed
    if signs.swallows and (plain_fits or signs.bare or not signs.needed):
        raise _unclear(path, signs.swallows)
    if plain_fits:
        note(f"{path}, line {signs.first_quoted}: the quotes around a cell are read as CSV's, and not as text")
    return True


@dataclasses.dataclass
class _Signs:
    """What a file, read by the rules of CSV, shows about the program that wrote it."""

    broken: bool = False
    """The rules do not hold to the end of the file."""
    first_quoted: int = 0
    """The first line with a quoted cell."""
    needed: bool = False
    """Some cell has quotes for a reason: a line break, the delimiter or a doubled quote."""
    needless: bool = False
    """Some cell has quotes for no reason, in a column where others have none."""
    bare: bool = False
    """Some cell holds a quote and has none around it, which no writer of CSV would leave."""
    ragged: bool = False
    """Some record with quotes has too few cells or too many."""
    swallows: tuple[int, int] | None = None
    """The first and last line of the first record whose lines look like rows of their own."""

    def gather(self, records: Iterator[tuple[int, list[str], list[str]]], header: Header) -> None:
        idly_quoted: set[int] = set()
        unquoted: set[int] = set()
        try:
            for line, cells, lines in records:
                text = "".join(lines)
                if '"' not in text:
                    unquoted.update(column for column, cell in enumerate(cells) if cell)
                    continue
                self.ragged |= len(cells) < len(header.names) or overflows(cells, header)
                swallows = len(lines) > 1 and _look_like_rows(lines, header)
                if swallows and not self.swallows:
                    self.swallows = line, line + len(lines) - 1
                for column, (cell, quoted) in enumerate(_with_quoting(cells, text, header)):
                    if not quoted:
                        self.bare |= '"' in cell
                        if cell:
                            unquoted.add(column)
                        continue
                    self.first_quoted = self.first_quoted or line
                    if '"' in cell or (not swallows and ("\n" in cell or (header.delimiter or ",") in cell)):
                        self.needed = True
                    # Excel also quotes a cell for a comma or a semicolon, and R for being empty.
                    elif not swallows and cell and "," not in cell and ";" not in cell:
                        idly_quoted.add(column)
                if self.needed and header.delimiter not in _OFTEN_UNQUOTED:
                    break
        except AutoPrecError:
            self.broken = True
        self.needless = not idly_quoted.isdisjoint(unquoted)


def _with_quoting(cells: list[str], text: str, header: Header) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it stands in quotes in `text`, from which the cells were read."""
    position, spaced = 0, _is_spaced(header)
    for cell in cells:
        while spaced and text.startswith(" ", position):
            position += 1
        quoted = text.startswith('"', position)
        position += len(cell) + 1 + (cell.count('"') + 2 if quoted else 0)
        yield cell, quoted


def _look_like_rows(lines: list[str], header: Header) -> bool:
    split = [_split(line, header) for line in lines if line.strip()]
    # Indented code has tabs too, and sentences have commas.
    rows = [cells for cells in split if _shape(cells, header) == "full" and not is_prose(cells, header)]
    begun = sum(bool(cells[0].strip()) for cells in rows)
    return len(rows) == len(split) or 2 * begun > len(split)


def _shape(cells: list[str], header: Header) -> str:
    if is_blank(cells):
        return "blank"
    return "long" if overflows(cells, header) else "short" if len(cells) < len(header.names) else "full"


def _split(line: str, header: Header) -> list[str]:
    cells = line.lstrip(BYTE_ORDER_MARK).removesuffix("\n").split(header.delimiter or _NO_DELIMITER)
    return [cell.lstrip(" ") for cell in cells] if _is_spaced(header) else cells


def _is_spaced(header: Header) -> bool:
    return bool(header.delimiter) and f"{header.delimiter} " in header.text


def _unclear(path: Path, lines: tuple[int, int]) -> AutoPrecError:
    first, last = lines
    return AutoPrecError(
        f"{path}, line {first}: a quote here joins lines {first} to {last} into one row, but they look like rows of "
        "their own. If they are one row, put the header's names in quotes to show that the file uses them. "
        'If the quote is text, put its cell in quotes and write it as "", or save the rows as JSON Lines.'
    )

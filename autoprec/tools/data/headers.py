"""The header of a table, in a text file or a spreadsheet: which line it is, and the rows under it."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from autoprec.core.console import count, note
from autoprec.errors import AutoPrecError
from autoprec.tools.data.columns import ANY_COLUMNS, Layout, find_layout, missing_columns, normalized

MAX_TITLE_LINES = 30
DELIMITERS = ",;\t|"

Record = tuple[int, list[str]]
"""The cells of one row, with the number of the line that it starts on."""

_ANY_DELIMITER = re.compile(f"[{DELIMITERS}]")
_MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?\s*)+")


@dataclasses.dataclass(frozen=True)
class Header:
    """A line, read as the names of the columns."""

    line: int
    names: list[str]
    delimiter: str = ""
    """Empty in a spreadsheet, and where the line has none."""
    text: str = ""
    """The line as it stands in a text file."""

    @property
    def width(self) -> int:
        return sum(bool(name) for name in self.names)


@dataclasses.dataclass(frozen=True)
class Table:
    """A table to read, whatever kind of file holds it."""

    source: str
    unit: str
    """What messages call a place in it: "line" or "row"."""
    layouts: Sequence[Layout]
    records: Callable[[Header], Iterable[Record]]
    """Reads the records under a header. Each call starts anew."""
    above: Callable[[Header], list[Record]]
    """The records above a header that are not blank, each as the header's delimiter would split it."""

    def rows(self, candidates: Sequence[Header]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The rows under the true header. `candidates` are all the ways to read the first lines as one."""
        if not candidates:
            return
        header = self._choose(candidates)
        wanted = {normalized(name) for name in (find_layout(self.layouts, header.names) or {}).values()}
        for name in header.names:
            if normalized(name) in wanted and header.names.count(name) > 1:
                raise self._error(header.line, f"two columns are named {name!r}. Rename one.")
        self._check_title(header)
        is_repeat = self._repeat_finder(header, wanted)
        repeats, first_repeat = 0, 0
        for line, cells in self.records(header):
            if is_blank(cells):
                continue
            if header.delimiter == "|" and line == header.line + 1 and _MARKDOWN_RULE.fullmatch(" ".join(cells)):
                continue
            if is_repeat(line, cells):
                repeats, first_repeat = repeats + 1, first_repeat or line
                continue
            # A spreadsheet's cells cannot slip, so what stands beside its table is only a remark.
            if header.text and overflows(cells, header):
                raise self._error(
                    line,
                    f"{len(cells)} fields under {len(header.names)} column names. "
                    f"Put double quotes around text that holds {header.delimiter!r}.",
                )
            yield f"{self.unit} {line}", dict(itertools.zip_longest(header.names, cells[: len(header.names)]))
        if repeats:
            note(f"{self.source}, {self.unit} {first_repeat}: passed over {count(repeats, 'repeat')} of the header")

    def _choose(self, candidates: Sequence[Header]) -> Header:
        """The first line that names the wanted columns, unless the table shows that line to be a title."""
        matching = [header for header in candidates if find_layout(self.layouts, header.names)]
        if not matching and ANY_COLUMNS in self.layouts:
            return _first_below_title(candidates)
        if not matching:
            raise missing_columns(self.source, self.layouts, _likeliest(candidates).names)
        first, *others = sorted(matching, key=lambda header: (header.line, -header.width))
        for later in others:
            if (later.delimiter, len(later.names)) == (first.delimiter, len(first.names)):
                continue
            above = self.above(dataclasses.replace(first, line=later.line))
            between = [cells for line, cells in above if line > first.line]
            has_rows = first.width > 1 and any(_has_delimiter(cells, first) for cells in between)
            if has_rows or not self._fits(later):
                continue
            # Any lines at all fit under a single word, so there a blank line is what marks it as a title.
            set_apart = first.width == 1 and not between and later.line > first.line + 1
            if self._fits(first) and not (set_apart and later.width > 1):
                raise self._error(
                    first.line,
                    f"the header could be {first.names} here or {later.names} in {self.unit} {later.line}, which "
                    f"give different rows. Remove the {self.unit} that is not the header.",
                )
            first = later
        return first

    def _fits(self, header: Header) -> bool:
        """Whether the whole table reads under `header`, with most rows as wide as it is."""
        full = short = 0
        try:
            for _, cells in self.records(header):
                if overflows(cells, header):
                    return False
                if not is_blank(cells):
                    full += len(cells) >= len(header.names)
                    short += len(cells) < len(header.names)
        except AutoPrecError:
            return False
        return full > short

    def _check_title(self, header: Header) -> None:
        """Say what is left out above the header, and refuse if it looks like rows of the table."""
        above = [record for record in self.above(header) if not record[1][0].lower().startswith(("sep=", "#"))]
        if not above:
            return
        line, cells = above[-1]
        # One column's rows look like any title, so it takes two of them to raise doubt.
        is_row = len(names_in(cells)) == len(header.names) > 1 or (header.width == 1 < len(above))
        if is_row and line == header.line - 1 and not is_prose(cells, header):
            raise self._error(
                header.line,
                f"this names the columns, but {self.unit} {line} above it looks like a row. Put the header first "
                f"and check its names, or leave a blank {self.unit} between the title and the header.",
            )
        start = (header.delimiter or " ").join(names_in(above[0][1]))[:60]
        note(
            f"{self.source}: the header is {self.unit} {header.line}. "
            f"Passed over a title of {count(len(above), self.unit)} that starts {start!r}"
        )

    def _repeat_finder(self, header: Header, wanted: set[str]) -> Callable[[int, list[str]], bool]:
        """Joined exports repeat their header. The test that this gives refuses one with other columns."""
        own = [normalized(name) for name in header.names]
        longest = max(map(len, header.names)) + 16

        def is_repeat(line: int, cells: list[str]) -> bool:
            short = [normalized(cell) if len(cell) <= longest else None for cell in names_in(cells)]
            if short == own:
                return True
            if len(cells) == 1 and len(cells[0]) <= longest * len(own):
                short = [normalized(part).strip('"') for part in _ANY_DELIMITER.split(cells[0])]
            if (len(wanted) > 1 and wanted <= set(short)) or (len(own) > 1 and set(own) == set(short)):
                raise self._error(
                    line,
                    f"this looks like a second header, unlike the one in {self.unit} {header.line}. "
                    "Give joined tables the same columns, in the same order.",
                )
            return False

        return is_repeat

    def _error(self, line: int, cause: str) -> AutoPrecError:
        return AutoPrecError(f"{self.source}, {self.unit} {line}: {cause}")


def names_in(cells: list[str]) -> list[str]:
    """The cells as column names: trimmed, and without the empty ones at the end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def overflows(cells: list[str], header: Header) -> bool:
    return not is_blank(cells[len(header.names) :])


def is_prose(cells: list[str], header: Header) -> bool:
    """Whether the line's delimiters are punctuation: each has a space after it, and the header's have none."""
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)
    return spaced and header.delimiter in (",", ";") and f"{header.delimiter} " not in header.text


def _has_delimiter(cells: list[str], header: Header) -> bool:
    # A stray quote can keep a row's cells in one.
    return len(names_in(cells)) > 1 or (header.delimiter or "\0") in cells[0]


def _likeliest(candidates: Sequence[Header]) -> Header:
    """The header to show in a message: the first line of several fields whose delimiter the next line has too."""
    seen = {(header.line, header.delimiter) for header in candidates}
    wide = (header.line for header in candidates if header.width > 1 and (header.line + 1, header.delimiter) in seen)
    first = next(wide, candidates[0].line)
    return max((header for header in candidates if header.line == first), key=lambda header: header.width)


def _first_below_title(candidates: Sequence[Header]) -> Header:
    """The header when no name is known: the first line, unless a blank line parts it from a wider one."""
    first, wide = max(candidates, key=lambda header: (-header.line, header.width)), _likeliest(candidates)
    return wide if all(header.line != wide.line - 1 for header in candidates) else first

"""Rows of Excel workbooks, through openpyxl. Each cell becomes text."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.core.console import count, explained, note
from autoprec.errors import AutoPrecError
from autoprec.tools.data.columns import Layout, find_layout, normalized
from autoprec.tools.data.headers import MAX_TITLE_LINES, Header, Record, Table, is_blank, names_in

# Sheets stream, but their texts are in a part of the file that is held in memory.
MAX_UNPACKED_BYTES = 1024**3

_ADVICE = "Save it again as an Excel workbook with no password, or as CSV."
# Excel writes control characters in this form, and openpyxl leaves them so.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")


def spreadsheet_rows(
    path: Path, layouts: Sequence[Layout], splits: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of the sheet that is named as one of `splits`, or else of the only one with the wanted columns."""
    with explained(f"cannot read {path} as an Excel workbook", _ADVICE), contextlib.ExitStack() as books:
        _check_size(path)
        book = books.enter_context(_open(path, results=False))
        sheets = {sheet.title: _Sheet(path, sheet, books) for sheet in book.worksheets}
        name = _choose_sheet(path, sheets, layouts, splits)
        sheet, source = sheets[name], f"{path}, sheet {name!r}" if len(sheets) > 1 else str(path)
        if len(sheets) > 1:
            note(f"reading the sheet {name!r} of {path}")
        yield from Table(source, "row", layouts, sheet.under, sheet.above).rows(sheet.candidates)
        if sheet.formulas:
            note(
                f"{source}, cell {sheet.first_formula}: read the saved results of {count(sheet.formulas, 'formula')}. "
                "One that has none is empty; to compute it, save the workbook in a spreadsheet program"
            )


class _Sheet:
    """One sheet's cells as text. A formula gives the result that was saved with it."""

    def __init__(self, path: Path, sheet: Any, books: contextlib.ExitStack) -> None:
        self.path, self.sheet, self.books = path, sheet, books
        self.formulas, self.first_formula = 0, ""
        self._with_results: Any = None
        self.head = list(itertools.islice(self._records(), MAX_TITLE_LINES + 1))
        self.candidates = [Header(row, names_in(cells)) for row, cells in self.head if not is_blank(cells)]

    def under(self, header: Header) -> Iterator[Record]:
        return itertools.islice(self._records(), header.line, None)

    def above(self, header: Header) -> list[Record]:
        return [(row, cells) for row, cells in self.head[: header.line - 1] if not is_blank(cells)]

    def _records(self) -> Iterator[Record]:
        self.formulas, self.first_formula = 0, ""
        results = self._results()
        for number, cells in _numbered(self.sheet):
            if formulas := [cell for cell in cells if cell.data_type == "f"]:
                self.formulas += len(formulas)
                self.first_formula = self.first_formula or formulas[0].coordinate
                cells = next(saved for row, saved in results if row == number)
            yield number, [_text(cell) for cell in cells]

    def _results(self) -> Iterator[tuple[int, Any]]:
        # openpyxl gives either formulas or their results, so a sheet with formulas is read twice.
        if self._with_results is None:
            self._with_results = self.books.enter_context(_open(self.path, results=True))[self.sheet.title]
        yield from _numbered(self._with_results)


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    # Some programs state a wrong size, and openpyxl would stop there.
    sheet.reset_dimensions()
    return enumerate(sheet.iter_rows(), start=1)


def _open(path: Path, results: bool) -> contextlib.closing[Any]:
    import openpyxl

    with warnings.catch_warnings():
        # They are about styles and extensions that would be lost on saving.
        warnings.simplefilter("ignore")
        return contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=results, keep_links=False))


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        held = [part for part in archive.infolist() if not re.match("xl/(worksheets|media)/", part.filename)]
    if sum(part.file_size for part in held) > MAX_UNPACKED_BYTES:
        raise AutoPrecError(f"{path} holds more than the limit of 1 GiB of text. Save the sheet as CSV.")


def _choose_sheet(path: Path, sheets: dict[str, _Sheet], layouts: Sequence[Layout], splits: Sequence[str]) -> str:
    for split in splits:
        if named := [name for name in sheets if normalized(name) == normalized(split)]:
            return named[0]
    filled = [name for name, sheet in sheets.items() if sheet.candidates]
    shown = [name for name in filled if sheets[name].sheet.sheet_state == "visible"] or filled
    matching = [name for name in shown if any(find_layout(layouts, row.names) for row in sheets[name].candidates)]
    if len(matching) > 1:
        raise AutoPrecError(
            f"{path} has the wanted columns in the sheets {', '.join(map(repr, matching))}, and none is named "
            f"{' or '.join(map(repr, splits))}. Rename one, or choose the one to train on with data.split=NAME."
        )
    return (matching or shown or list(sheets))[0]


def _text(cell: Any) -> str:
    value = cell.value
    # An error such as #N/A is a missing value.
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, number_format: str) -> str:
    """A sheet stores `007`, `1.50` and `5%` as numbers, with a format that shows them as they were typed."""
    fixed = _FIXED_DIGITS.fullmatch(number_format)
    if fixed:
        value *= 100 if fixed[3] else 1
        decimals = len(fixed[2] or "")
        shown = f"{value:0{len(fixed[1]) + bool(decimals) + decimals + (value < 0)}.{decimals}f}"
        # A format that rounds would lose digits that the cell holds.
        if f"{float(shown):.15g}" == f"{value:.15g}":
            return shown + fixed[3]
    return (str(value) if isinstance(value, int) else f"{value:.15g}") + (fixed[3] if fixed else "")

"""From a source's rows to examples: the wanted columns, checked, and a word on what is left out."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autoprec.core.console import count, note
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.data.columns import Layout, find_layout, missing_columns, normalized
from autoprec.tools.data.sources import source_rows

Example = dict[str, Any]
"""A value for each role of a layout."""
Converter = Callable[[Any, str], Any]
"""Gives the value of a cell in the named column, or None if it is empty. A ValueError refuses the row."""

# JSON rows may leave out an empty field, so the first row alone does not show the columns.
_ROWS_TO_FIND_COLUMNS = 100
_NOT_TEXT = "Join it or choose another column. Chat messages need a role each, and a task such as sft."


def as_text(cell: Any, column: str) -> str | None:
    if isinstance(cell, list | dict) and cell:
        raise ValueError(f"{column!r} holds a {type(cell).__name__}, not text. {_NOT_TEXT}")
    if cell in (None, [], {}) or (isinstance(cell, float) and math.isnan(cell)):
        return None
    text = cell.decode() if isinstance(cell, bytes) else json.dumps(cell) if isinstance(cell, bool) else str(cell)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of an escaped character, such as \\ud83d. Remove it.") from None
    return text if text.strip() else None


class Row:
    """One row's cells. It notes which of them have been read."""

    def __init__(self, cells: dict[str, Any], convert: Converter) -> None:
        self.cells, self.unread, self._convert = cells, dict(cells), convert

    def read(self, column: str, convert: Converter | None = None) -> Any:
        key = normalized(column)
        alike = [column] if column in self.cells else [name for name in self.cells if normalized(name) == key]
        if len(alike) > 1:
            raise ValueError(f"{name_some([repr(name) for name in alike])} could each be {column!r}. Rename one.")
        name = alike[0] if alike else column
        self.unread.pop(name, None)
        return (convert or self._convert)(self.cells.get(name), column)


def _by_role(layout: Layout, columns: set[str], row: Row) -> Example | None:
    example = {role: value for role, column in layout.items() if (value := row.read(column)) is not None}
    return example if len(example) == len(layout) else None


def read_examples(
    source: str,
    layouts: Sequence[Layout],
    *,
    splits: Sequence[str] = ("train",),
    subset: str | None = None,
    convert: Converter = as_text,
    make: Callable[[Layout, set[str], Row], Example | None] = _by_role,
) -> Iterator[Example]:
    """The examples in `source`, by the first layout that fits. Rows of which `make` makes none are reported."""
    rows = source_rows(source, layouts, splits, subset)
    first = list(itertools.islice(rows, _ROWS_TO_FIND_COLUMNS))
    if not first:
        raise AutoPrecError(f"{source} holds no rows. Check that it is the right file.")
    names = list(dict.fromkeys(name for _, row in first for name in row))
    layout = find_layout(layouts, names)
    if layout is None:
        raise missing_columns(source, layouts, names)

    present, unused = {normalized(name) for name in names}, dict[str, None]()
    kept, skipped, places = 0, 0, []
    for place, cells in itertools.chain(first, rows):
        try:
            example = make(layout, present, row := Row(cells, convert))
        except (ValueError, RecursionError) as error:
            raise AutoPrecError(f"{source}, {place}: {error}") from None
        if example is not None:
            kept += 1
            unused.update((repr(name[:40]), None) for name, cell in row.unread.items() if cell not in (None, "", []))
            yield example
        elif (skipped := skipped + 1) <= 5:
            places.append(place)

    columns = ", ".join(role if role.startswith("{") else f"{role} {name!r}" for role, name in layout.items())
    if not kept:
        raise AutoPrecError(f"every row of {source} has an empty field among {columns}. Check the columns.")
    left = f". Not used: {name_some(list(unused), limit=40)}" if unused else ""
    note(f"read {count(kept, 'row')} of {source} ({columns}){left}")
    if skipped:
        more = ", ..." if skipped > len(places) else ""
        note(f"skipped {count(skipped, 'row')} with an empty or null field: {', '.join(places)}{more}")

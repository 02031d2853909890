"""From a source's rows to examples: the wanted columns, checked, as text or chat messages."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autoprec.core.console import count, note
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.data.columns import Layout, find_layout, missing_columns, normalized
from autoprec.tools.data.sources import source_rows

Messages = list[dict[str, str]]
Example = dict[str, str | Messages]
"""A value for each role of a layout."""
Reader = Callable[[str], str | Messages | None]
"""Gives one row's value in a column, or None if it is empty."""

# JSON rows may leave out an empty field, so the first row alone does not show the columns.
_ROWS_TO_FIND_COLUMNS = 100
_SPEAKERS = {"human": "user", "gpt": "assistant"}


def _by_role(layout: Layout, columns: set[str], read: Reader) -> Example | None:
    example = {role: value for role, column in layout.items() if (value := read(column)) is not None}
    return example if len(example) == len(layout) else None


def read_examples(
    source: str,
    layouts: Sequence[Layout],
    *,
    splits: Sequence[str] = ("train",),
    subset: str | None = None,
    allow_chat: bool = False,
    make: Callable[[Layout, set[str], Reader], Example | None] = _by_role,
) -> Iterator[Example]:
    """The examples in `source`, by the first layout that fits. Rows of which `make` makes none are reported."""
    rows = source_rows(source, layouts, splits, subset)
    first = [row for _, row in zip(range(_ROWS_TO_FIND_COLUMNS), rows, strict=False)]
    if not first:
        raise AutoPrecError(f"{source} holds no rows. Check that it is the right file.")
    names = list(dict.fromkeys(name for _, row in first for name in row))
    layout = find_layout(layouts, names)
    if layout is None:
        raise missing_columns(source, layouts, names)

    kinds: dict[str, type] = {}
    present = {normalized(name) for name in names}
    kept, skipped, places = 0, 0, []
    for part in (first, rows):
        for place, row in part:
            try:
                example = make(layout, present, functools.partial(_read, row, kinds, allow_chat))
            except ValueError as error:
                raise AutoPrecError(f"{source}, {place}: {error}") from None
            if example is not None:
                kept += 1
                yield example
            elif (skipped := skipped + 1) <= 5:
                places.append(place)

    columns = ", ".join(role if role.startswith("{") else f"{role} {name!r}" for role, name in layout.items())
    if not kept:
        raise AutoPrecError(f"every row of {source} has an empty field among {columns}. Check the columns.")
    note(f"read {count(kept, 'row')} of {source} ({columns})")
    if skipped:
        more = ", ..." if skipped > len(places) else ""
        note(f"skipped {count(skipped, 'row')} with an empty or null field: {', '.join(places)}{more}")


def _read(row: dict[str, Any], kinds: dict[str, type], allow_chat: bool, column: str) -> str | Messages | None:
    value = _value(_cell(row, column), column, allow_chat)
    if value is not None and kinds.setdefault(column, type(value)) is not type(value):
        raise ValueError(f"{column!r} holds text in some rows and chat messages in others. Use one form.")
    return value


def _cell(row: dict[str, Any], column: str) -> Any:
    if column in row:
        return row[column]
    alike = [name for name in row if normalized(name) == normalized(column)]
    if len(alike) > 1:
        raise ValueError(f"{name_some([repr(name) for name in alike])} could each be {column!r}. Rename one.")
    return row[alike[0]] if alike else None


def _value(cell: Any, column: str, allow_chat: bool) -> str | Messages | None:
    if allow_chat and isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = _messages_in_text(cell, column) or cell
    if not isinstance(cell, list | dict):
        return _text(cell)
    if not cell:
        return None
    if not _is_chat(cell):
        raise ValueError(f"{column!r} holds a {type(cell).__name__}, not text. Join it or choose another column.")
    if not allow_chat:
        raise ValueError(f"{column!r} holds chat messages, which only the tasks sft, dpo and reward take.")
    messages = [_message(turn, column) for turn in cell]
    # Exports often hold a system turn with nothing in it.
    messages = [turn for turn in messages if turn["content"] or turn["role"] != "system"]
    return messages if messages and all(turn["content"] for turn in messages) else None


def _text(cell: Any) -> str | None:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    text = cell.decode() if isinstance(cell, bytes) else json.dumps(cell) if isinstance(cell, bool) else str(cell)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of an escaped character, such as \\ud83d. Remove it.") from None
    return text if text.strip() else None


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in cell)


def _messages_in_text(text: str, column: str) -> Any:
    """The messages that a table's cell holds as JSON, if it does."""
    with contextlib.suppress(ValueError, RecursionError):
        if _is_chat(value := json.loads(text)):
            return value
    if normalized(column) == "messages" and text.strip() != "[]":
        raise ValueError(f'{column!r} is not JSON of the form [{{"role": "user", "content": "..."}}].')
    return None


def _message(turn: dict[str, Any], column: str) -> dict[str, str]:
    speaker = (_text(turn.get("role", turn.get("from"))) or "").strip().lower()
    content = turn.get("content", turn.get("value"))
    if not speaker or isinstance(content, list | dict) or turn.get("tool_calls"):
        raise ValueError(f"each message of {column!r} needs a role and text content, with no images or tool calls.")
    return {"role": _SPEAKERS.get(speaker, speaker), "content": _text(content) or ""}

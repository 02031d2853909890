"""The rows inside a JSON file that is one object: a wrapper such as `{"data": [...]}`, or a table by columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.core.console import note
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.data.columns import Layout, find_layout, normalized

_WRAPPER_KEYS = ("data", "rows", "records", "examples", "samples", "instances", "dataset", "train")
_MAX_WRAPPERS = 4

Keys = tuple[str, ...]
"""The way to a value, through nested objects."""


def unwrap(path: Path, value: Any, layouts: Sequence[Layout], splits: Sequence[str]) -> list[Any] | None:
    """The rows inside `value`, or None if it is a row itself."""
    if not isinstance(value, dict):
        return None
    if (rows := _table(value, layouts)) is not None:
        return rows
    found = dict(_inner_rows(value, layouts))
    is_row = bool(find_layout(layouts, value))
    if not found:
        # With no wanted column anywhere, the rows' own names make the better message.
        lists = {key: item for key, item in value.items() if _holds_objects(item)}
        if is_row:
            return next((item for key, item in lists.items() if normalized(key) in _WRAPPER_KEYS), None)
        return next(iter(lists.values())) if len(lists) == 1 else _columns(value)
    named = next((fits for split in splits if (fits := [keys for keys in found if split in keys])), list(found))
    places = name_some([repr(".".join(keys)) for keys in named])
    if len(named) > 1:
        raise AutoPrecError(f"{path} holds rows under each of {places}. Choose with data.split=NAME.")
    if is_row and normalized(named[0][0]) not in (*_WRAPPER_KEYS, *splits):
        raise AutoPrecError(
            f"{path} could be one row, or the rows under {places}. For those, pass data.split={named[0][0]}. "
            "For the one row, remove that key."
        )
    if is_row or len(found) > 1:
        note(f"{path}: reading the rows under {places}, and passing over its other keys")
    return found[named[0]]


def check_not_wrapper(path: Path, line: int, row: Any, layouts: Sequence[Layout]) -> None:
    """In a file of several objects, each is a row. Refuse one that looks like a wrapper, as after joining files."""
    if isinstance(row, dict):
        inside = {key: item for key, item in row.items() if isinstance(item, list) and normalized(key) in _WRAPPER_KEYS}
        for keys, rows in _inner_rows(inside, layouts) if inside else ():
            if isinstance(rows[0], dict):
                raise AutoPrecError(
                    f"{path}, line {line}: this is one of several objects, and holds rows of its own under "
                    f"{keys[0]!r}. Put all rows in one array, or rename that key if the outer objects are the rows."
                )


def _inner_rows(value: dict[str, Any], layouts: Sequence[Layout], keys: Keys = ()) -> Iterator[tuple[Keys, list[Any]]]:
    """Each collection of rows with the wanted columns inside `value`, other than in its own wanted columns."""
    own = {normalized(name) for name in (find_layout(layouts, value) or {}).values()}
    for key, item in value.items():
        if normalized(key) in own:
            continue
        if isinstance(item, list):
            # JSON rows may leave out an empty field, so the first alone does not show the columns.
            names = {name for row in item[:100] if isinstance(row, dict) for name in row}
            if normalized(key) in _WRAPPER_KEYS and item and all(isinstance(row, str) for row in item):
                names = {"text"}
            if find_layout(layouts, names):
                yield (*keys, key), item
        elif isinstance(item, dict):
            rows = _table(item, layouts)
            if rows is not None:
                yield (*keys, key), rows
            elif len(keys) + 1 < _MAX_WRAPPERS:
                yield from _inner_rows(item, layouts, (*keys, key))


def _table(value: dict[str, Any], layouts: Sequence[Layout]) -> list[Any] | None:
    """The rows of an object with a list or a mapping for each column, or with a row under each key."""
    if find_layout(layouts, value):
        return _columns(value)
    fits = (isinstance(row, dict) and find_layout(layouts, row) and _columns(row) is None for row in value.values())
    return list(value.values()) if len(value) > 1 and all(fits) else None


def _columns(value: dict[str, Any]) -> list[Any] | None:
    items = list(value.values())
    if items and all(isinstance(column, dict) for column in items):
        index = dict.fromkeys(key for column in items for key in column)
        return [{name: column.get(key) for name, column in value.items()} for key in index]
    is_column = [isinstance(item, list) and item and not _holds_objects(item) for item in items]
    if all(is_column) and len({len(column) for column in items}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*items, strict=True)]
    return None


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)

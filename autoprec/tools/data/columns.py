"""Matching the columns that a task needs to the names that a file uses."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from autoprec.errors import AutoPrecError, did_you_mean, name_some

Layout = Mapping[str, str]
"""A column's name for each role, such as {"input": "text", "target": "summary"}. A template's roles are in braces."""

ANY_COLUMNS: Layout = {}
"""Last among the layouts, it lets a table that has none of their names be read under its own."""

# Decoding removes the one at the start of a file. Joined files have more, each at the start of a line.
BYTE_ORDER_MARK = "\ufeff"


def normalized(name: str) -> str:
    """The name without its case, spaces and separators: ` Input Text` and `input_text` are one column."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


def find_layout(layouts: Sequence[Layout], names: Iterable[str]) -> Layout | None:
    """The first layout whose columns are all among `names`."""
    present = {normalized(name) for name in names}
    return next((layout for layout in layouts if {normalized(name) for name in layout.values()} <= present), None)


def missing_columns(source: str, layouts: Sequence[Layout], names: Sequence[str]) -> AutoPrecError:
    present = {normalized(name) for name in names}
    nearest = max(layouts, key=lambda layout: sum(normalized(name) in present for name in layout.values()))
    missing = {role: name for role, name in nearest.items() if normalized(name) not in present}
    unused = [name for name in names if normalized(name) not in map(normalized, nearest.values())]
    hint = did_you_mean(next(iter(missing.values())), unused)
    found = name_some([repr(name[:40]) for name in names], limit=40) or "none"
    keys = " ".join(f"data.{role}_column=NAME" for role in missing if not role.startswith("{"))
    advice = f" Choose with {keys}." if keys else ""
    if any(role.startswith("{") for role in missing):
        advice += " In data.template, {name} is a column, and {{name}} is that text in braces."
    return AutoPrecError(
        f"{source} has no column {' or '.join(map(repr, missing.values()))}. Its columns are {found}.{hint}{advice}"
    )

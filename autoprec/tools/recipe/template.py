"""`data.template`: the text that a row's columns are put in to make its input."""

from __future__ import annotations

import re
from collections.abc import Sequence

from autoprec.errors import AutoPrecError
from autoprec.tools.data.columns import Layout, normalized
from autoprec.tools.data.examples import Example, Row, as_text
from autoprec.tools.recipe.messages import Messages, as_data, as_json
from autoprec.tools.recipe.schema import DataSection
from autoprec.tools.recipe.tasks import ALPACA, TASKS

_BRACES = re.compile(r"(\{+)([^{}]+)(\}+)")
_LAST = re.compile(r"\{([^{}]+)\}\s*$")
# Braces around anything else are JSON, a set, LaTeX or the like.
_NAME = re.compile(r"""(?=.*[^\W\d])[^"'`:,;=|\\<>%#\n]+""")
_INPUT = "input"
_BLANK_LINE = "\n\n"
_BESIDE = {"system": as_text, "tools": as_json, "chat_template_kwargs": as_json}


class Template:
    """Chooses the columns that a recipe reads, and makes each row's example of them."""

    def __init__(self, data: DataSection, task: str) -> None:
        self.data, self.task, self.text = data, task, data.template
        self._kinds: dict[str, type] = {}
        marks = list(_BRACES.finditer(self.text))
        if {mark[0] for mark in marks if _NAME.fullmatch(mark[2])} == {"{{input}}"}:
            # Before doubled braces were text, this gave the input in braces.
            self.text = self.text.replace("{{input}}", "{{{input}}}")
        inside = [mark[2] for mark in _BRACES.finditer(self.text) if _depth(mark) % 2]
        names = [name for name in inside if _NAME.fullmatch(name)] or inside
        if not names:
            raise AutoPrecError(
                f"data.template is {data.template!r}; it must hold {{input}}, where the text goes, or a column's "
                "name in single braces."
            )
        self.names = {normalized(name): name.strip() for name in names}

    def layouts(self) -> list[Layout]:
        """The task's layouts, with the recipe's own columns. The role of a template's column is `{name}`."""
        usual: Sequence[Layout] = TASKS[self.task].layouts
        named = self.data.named_columns()
        if ALPACA["input"] in [*self.names, normalized(named.get("input", ""))]:
            usual = sorted(usual, key=lambda layout: len(layout) == 1)
        elif "target" not in named:
            # Some Alpaca tables also have the whole of each row as `text`, which is then what is read.
            usual = sorted(usual, key=lambda layout: layout == ALPACA)
        layouts = [self._with_columns(layout) for layout in _with_names(usual, named)]
        # With no input column to tell them apart, a layout without a target would fit every table.
        return layouts if _INPUT in self.names else sorted(layouts, key=len, reverse=True)

    def example(self, layout: Layout, columns: set[str], row: Row) -> Example | None:
        """One row's example, or None if it has no input or lacks a reply. `columns` are the data's, folded."""
        replies = {role: name for role, name in layout.items() if role != _INPUT and not role.startswith("{")}
        values = {role: row.read(name) for role, name in replies.items()}
        if len(replies) < len(layout):
            values = {_INPUT: self._input(layout, replies, columns, row), **values}
        if self._is_alpaca(layout) and self.text == DataSection.template:
            # For where the target follows the input directly.
            values["separator"] = _BLANK_LINE
        filled = {role: value for role, value in values.items() if value is not None}
        for role, value in filled.items():
            # Text among messages is most often JSON that has been damaged.
            if self._kinds.setdefault(role, type(value)) is not type(value):
                raise ValueError(f"{layout[role]!r} holds text in some rows and chat messages in others. Use one form.")
        return filled | self._beside(row) if len(filled) == len(values) else None

    def _beside(self, row: Row) -> Example:
        """What TRL's tasks take from a row's other columns."""
        unread = row.unread.items() if TASKS[self.task].trl_prefix else ()
        # A `tools` column of plain words is some other column of that name.
        left = {normalized(name) for name, cell in unread if normalized(name) == "system" or _looks_like_json(cell)}
        found = {key: row.read(key, convert) for key, convert in _BESIDE.items() if normalized(key) in left}
        if isinstance(found.get("tools"), dict):
            found["tools"] = [found["tools"]]
        for key, kind, words in (("tools", list, "a list"), ("chat_template_kwargs", dict, "an object")):
            if not isinstance(found.get(key), kind | None):
                raise ValueError(f"{key!r} must be {words} in JSON.")
        if self.task == "grpo":
            # The reward functions get them all.
            found["columns"] = {name: row.read(name, as_data) for name in row.cells if name}
        return {key: value for key, value in found.items() if value is not None}

    def _with_columns(self, layout: Layout) -> Layout:
        # Where the template names the input's column itself, as in Alpaca's, `{input}` is a column like any other.
        named_itself = normalized(layout.get(_INPUT, _INPUT)) in self.names.keys() - {_INPUT}
        has_role = _INPUT in self.names and not named_itself and (_INPUT in layout or len(self.names) == 1)
        own = {f"{{{key}}}": name for key, name in self.names.items() if not (has_role and key == _INPUT)}
        return {**own, **{role: name for role, name in layout.items() if has_role or role != _INPUT}}

    def _is_alpaca(self, layout: Layout) -> bool:
        return layout.get(_INPUT) == ALPACA["input"] and not self.data.input_column

    def _input(self, layout: Layout, replies: Layout, columns: set[str], row: Row) -> str | Messages | None:
        read = row.read
        values = {role.strip("{}"): read(name) for role, name in layout.items() if role not in replies}
        if _INPUT in layout and len(values) == 1 and isinstance(values[_INPUT], list):
            return values[_INPUT]
        if self._is_alpaca(layout):
            values[_INPUT] = _BLANK_LINE.join(filter(None, [_text(values[_INPUT]), _text(read(_INPUT))]))
        targets = {normalized(name) for name in replies.values()} - (layout.keys() & {_INPUT})

        def fill(mark: re.Match[str]) -> str:
            key, inside, depth = normalized(mark[2]), mark[2], _depth(mark)
            if not (key in values or (key and key in columns) or _NAME.fullmatch(inside)):
                return mark[0]
            if depth % 2 and key in targets:
                raise ValueError(
                    f"data.template puts {inside!r} in the input, but that column is what the model is to learn. "
                    f"Remove it, or write {{{{{inside}}}}} for that text in braces."
                )
            if depth % 2:
                inside = _text(values[key] if key in values else read(inside))
            dropped = depth - depth // 2
            return mark[1][dropped:] + inside + mark[3][dropped:]

        # The target follows the input in any case, so a template may end with it.
        last = _LAST.search(self.text)
        text = _BRACES.sub(fill, self.text[: last.start()] if last and normalized(last[1]) in targets else self.text)
        return text if any(value for key, value in values.items() if key not in targets) else None


def _with_names(layouts: Sequence[Layout], named: Layout) -> Sequence[Layout]:
    """The usual layouts, with the columns that the user named in place of theirs."""
    merged = [{**layout, **named} for layout in layouts if named.keys() <= layout.keys()]
    distinct = [layout for layout in merged if len({normalized(name) for name in layout.values()}) == len(layout)]
    return distinct or merged


def _looks_like_json(cell: object) -> bool:
    return isinstance(cell, list | dict) or str(cell).lstrip().startswith(("[", "{"))


def _depth(mark: re.Match[str]) -> int:
    return min(len(mark[1]), len(mark[3]))


def _text(value: str | Messages | None) -> str:
    if isinstance(value, list):
        raise ValueError("chat messages cannot be joined with other columns. Remove those from data.template.")
    return value or ""

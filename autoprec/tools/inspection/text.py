"""The text that the doctor measures on: its own, or the first rows of a user's data."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

from autoprec.core.console import explained, note
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.data.columns import ANY_COLUMNS, Layout, find_layout
from autoprec.tools.data.examples import Example, read_examples
from autoprec.tools.data.sources import source_rows
from autoprec.tools.recipe.messages import as_text_or_messages
from autoprec.tools.recipe.tasks import TASKS

Pair = tuple[str, str]
"""An input and its target, which may be empty."""

# Outliers gather on punctuation, digits and line breaks, so the text has some of each.
BUILT_IN: tuple[Pair, ...] = (
    (
        "Summarize: The harbour bridge reopened on Tuesday after 14 months of repairs. Engineers replaced "
        "212 corroded cables, and the work cost $38.5 million, a tenth more than the council had set aside.",
        "The bridge is open again after repairs that ran over budget.",
    ),
    (
        "Question: A baker makes 96 rolls and packs them in bags of 8. She sells all but 3 bags, at $2.50 "
        "each. How much money does she take in?\nAnswer:",
        "She fills 96 / 8 = 12 bags and sells 9, so she takes in $22.50.",
    ),
    (
        "Give this abstract a title. We study how moss recovers from drought (n = 140 plots, 2011-2019). "
        "Shaded plots regained their cover twice as fast as open ones; soil type made no difference.",
        "Shade speeds the recovery of moss after drought",
    ),
    (
        'Is this review positive or negative? "I wanted to love this kettle, but the lid broke within a '
        "week, and nobody answered my emails. It does boil quickly, I'll give it that!\"",
        "Negative: the lid broke, and support never replied.",
    ),
    (
        "Explain what this function does.\n\ndef middle(values):\n    ordered = sorted(values)\n"
        "    return ordered[len(ordered) // 2]\n",
        "It sorts a list and returns the item in the middle, the median.",
    ),
    (
        "Translate to German: My grandmother kept bees behind the old station. Every August we carried the "
        "honey to market, and she let me count the coins on the way home.",
        "Meine Großmutter hielt Bienen hinter dem alten Bahnhof.",
    ),
)

_ROWS_TO_GUESS_FROM = 100
# The columns that training looks for, pairs first. A class label is no text to predict.
_USUAL: list[Layout] = sorted(
    (
        {role: name for role, name in layout.items() if role != "rejected" and name != "label"}
        for key, task in TASKS.items()
        if key != "grpo"
        for layout in task.layouts
    ),
    key=len,
    reverse=True,
)


def sample_texts(source: str, limit: int = len(BUILT_IN)) -> list[Pair]:
    layout = _choose_columns(source)
    note(f"using the column{'s' * (len(layout) > 1)} {' and '.join(map(repr, layout.values()))} of {source}")
    examples = read_examples(source, [layout], convert=as_text_or_messages)
    return [_pair(example) for example in itertools.islice(examples, limit)]


def first_rows(source: str) -> list[dict[str, Any]]:
    """Rows with all their columns, enough of them to tell what each column holds."""
    found = source_rows(source, [*_USUAL, ANY_COLUMNS], ("train",), None)
    # The datasets library needs further packages to decode some kinds of column.
    with explained(f"cannot read {source}", kinds=(ImportError,)):
        return [row for _, row in itertools.islice(found, _ROWS_TO_GUESS_FROM)]


def _choose_columns(source: str) -> Layout:
    """The usual columns if the data has them, and otherwise the one or two that hold most text."""
    rows = first_rows(source)
    names = list(dict.fromkeys(name for row in rows for name in row))
    if not rows:
        raise AutoPrecError(f"{source} holds no rows. Check that it is the right file.")
    if layout := find_layout(_USUAL, names):
        return layout
    lengths: Counter[str] = Counter()
    for row in rows:
        lengths.update({name: text_length(cell) for name, cell in row.items()})
    longest = [name for name, length in lengths.most_common(2) if length]
    if not longest:
        columns = name_some([repr(name[:40]) for name in names], limit=12)
        raise AutoPrecError(
            f"{source} has no column of text. Its columns are {columns}. "
            "Name the one to use 'text', or leave out --data."
        )
    # A second column is a target only if it holds sentences, and not ids or labels.
    paired = all(" " in cell.strip() for row in rows if isinstance(cell := row.get(longest[-1]), str) and cell)
    chosen = sorted(longest, key=names.index) if paired else longest[:1]
    return dict(zip(("input", "target"), chosen, strict=False))


def text_length(cell: object) -> int:
    is_dialogue = isinstance(cell, list) and all(isinstance(turn, dict) for turn in cell)
    return sum(map(str.isalpha, str(cell)[:2000])) if isinstance(cell, str) or is_dialogue else 0


def _pair(example: Example) -> Pair:
    """The last of an example's texts or chat turns is the target."""
    parts = [
        text
        for value in example.values()
        for text in ([value] if isinstance(value, str) else [str(turn["content"]) for turn in value])
    ]
    return ("\n".join(parts[:-1]), parts[-1]) if len(parts) > 1 else (parts[0], "")

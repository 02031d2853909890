"""The classes of a classification task."""

from __future__ import annotations

import re
from collections.abc import Mapping

from autoprec.errors import AutoPrecError
from autoprec.tools.recipe.splits import Splits

MAX_LABELS = 10_000

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0+)?")


def find_labels(splits: Splits, source: str) -> list[str]:
    """The labels of both splits, whole numbers by value and words by alphabet."""
    spellings: dict[int | str, str] = {}
    for rows in filter(None, (splits.train, splits.eval)):
        for batch in rows.select_columns("target").iter(batch_size=1000):
            for label in dict.fromkeys(cell.strip() for cell in batch["target"]):
                number = _WHOLE_NUMBER.fullmatch(label)
                other = spellings.setdefault(int(number[1]) if number else label.casefold(), label)
                if other != label:
                    raise AutoPrecError(
                        f"{source} has the labels {other!r} and {label!r}, which may be one class or two. "
                        "Spell them alike, or more differently."
                    )
            if len(spellings) > MAX_LABELS:
                break
    if not 2 <= len(spellings) <= MAX_LABELS:
        found = f"only the label {next(iter(spellings.values()))!r}" if len(spellings) < 2 else "too many labels"
        raise AutoPrecError(
            f"{source} has {found}; classification takes 2 to {MAX_LABELS:,}. Check data.target_column."
        )
    return [spellings[key] for key in sorted(spellings, key=lambda key: (isinstance(key, str), key))]


def number_labels(labels: list[str], known: Mapping[str, int] | None) -> dict[str, int]:
    """A number for each label. A model that knows these labels keeps its numbers, so that its head still fits."""
    if known and set(labels) <= known.keys():
        return {label: int(number) for label, number in known.items()}
    return {label: number for number, label in enumerate(labels)}

"""The one exception that autoprec raises, and the wording that its messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


class AutoPrecError(RuntimeError):
    """A problem that the user can fix. The message says what happened, why, and what to do."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice; empty when none is near."""
    # Comparing takes time and memory for each character, and a damaged file can hold a word of any length.
    nearest = difflib.get_close_matches(word[:300], list(choices), n=1, cutoff=0.4)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def name_some(names: Sequence[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more

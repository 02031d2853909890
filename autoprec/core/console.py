"""What the commands tell the user, including other libraries' complaints about the user's input."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from autoprec.errors import AutoPrecError


def note(message: str) -> None:
    """A line of progress, once however many processes run. It goes to stderr: stdout is for results."""
    if os.environ.get("RANK", "0") == "0":
        print(f"autoprec: {message}", file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def explained(what: str, advice: str = "", kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Turn a library's error about the user's input into a message with no traceback."""
    try:
        yield
    except AutoPrecError:
        raise
    except kinds as error:
        cause = str(error).strip() or type(error).__name__
        # Some messages go on to list every model class that transformers has.
        cause = cause if len(cause) <= 700 else f"{cause[:700]} ..."
        raise AutoPrecError(f"{what}: {cause}\n{advice}".strip()) from error

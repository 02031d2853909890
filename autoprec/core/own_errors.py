"""Telling a bug in autoprec from an exception that the model, the data or the device has caused.

A run survives a measuring pass that raises, and so it would survive a bug in one. With AUTOPREC_STRICT=1, as in all
tests, such a bug is raised instead.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

_PACKAGE = "autoprec."
# Python itself raises these, in the frame that is at fault.
_PYTHONS = (NameError, AttributeError, KeyError, AssertionError, ZeroDivisionError, StopIteration, ImportError)
# torch's kernels raise these too, in the frame that has only passed a call on to them.
_SHARED = (TypeError, ValueError, IndexError)


def is_own(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith(_PACKAGE)]
    if not (own and isinstance(error, (*_PYTHONS, *_SHARED))):
        return False
    # Planning calls none of the user's code.
    if own[-1].f_globals["__name__"].startswith((f"{_PACKAGE}precision.planning.", f"{_PACKAGE}core.plan.")):
        return True
    return own[-1] is frames[-1] and (isinstance(error, _PYTHONS) or "args" not in own[-1].f_code.co_varnames)


def raise_if_own(error: BaseException) -> None:
    """Call wherever an exception is about to be taken for a finding."""
    if os.environ.get("AUTOPREC_STRICT") == "1" and is_own(error):
        raise error


@contextlib.contextmanager
def tolerated() -> Iterator[None]:
    """For a pass that may fail. The run's own pass meets the same fault, and deals with it."""
    try:
        yield
    except Exception as error:
        raise_if_own(error)

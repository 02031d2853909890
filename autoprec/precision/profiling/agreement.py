"""Making a measuring pass fail on every rank or on none."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from autoprec.backends.shards import LocalMode
from autoprec.core.memory import is_out_of_memory
from autoprec.core.ranks import Ranks
from autoprec.errors import AutoPrecError

_KINDS = (AutoPrecError, RuntimeError, ValueError, TypeError, AssertionError)
# The other operators of torch.distributed wait, or concern only two ranks.
_COLLECTIVES = ("reduce", "gather", "scatter", "broadcast", "alltoall", "all_to_all", "barrier")


class FailedElsewhereError(RuntimeError):
    """Takes a healthy rank out of a pass."""


@contextlib.contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """If the block raises on one rank, it raises on all, with the same message.

    The block may have collectives of its own: FSDP's, or those of a loss that gathers. A rank that has failed
    would never come to them. So before each one, and at the end, the ranks ask whether any has failed.
    """
    if ranks.size == 1:
        yield
        return
    roll, own = _RollCall(ranks), None
    try:
        with roll:
            yield
    except Exception as error:
        own = None if roll.has_failed else error
        # These frames hold the pass's tensors, and the roll call may need a little memory.
        traceback.clear_frames(error.__traceback__)
    if not roll.has_failed and not roll.call(failed=own is not None):
        return
    told = None if own is None else (_kind(own), str(own))
    # More memory would not cure another error, so that one goes first.
    kind, message = min(filter(None, ranks.gather(told)), key=lambda one: one[0] is torch.OutOfMemoryError)
    if isinstance(own, kind) and told == (kind, message):
        raise own
    raise kind(message) from own


def _kind(error: Exception) -> type[Exception]:
    """A class that every rank can raise, and for which all callers do what they do for `error`."""
    if is_out_of_memory(error):
        return torch.OutOfMemoryError
    return next(kind for kind in (*_KINDS, Exception) if isinstance(error, kind))


class _RollCall(LocalMode):
    sees_all = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or the compiler would leave a layer as it is."""
        return True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.has_failed = False
        self._ranks = ranks
        self._flag = torch.zeros(1, device=ranks.device)

    def call(self, failed: bool) -> bool:
        """Whether any rank has failed. After that, no rank calls again."""
        self._ranks.reduce(self._flag.fill_(failed))
        self.has_failed = bool(self._flag.tolist()[0])
        return self.has_failed

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        collective = "c10d" in func.namespace and any(word in func.overloadpacket.__name__ for word in _COLLECTIVES)
        if collective and (self.has_failed or self.call(failed=False)):
            raise FailedElsewhereError("this pass has failed on another rank.")
        return func(*args, **kwargs)

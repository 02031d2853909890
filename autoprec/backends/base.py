"""`Backend`: all that the rest of autoprec asks of the engine that a run trains on."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch

from autoprec.core.ranks import Ranks


class Backend:
    """The default: one process, or several that share no gradients."""

    # Whether each rank holds the same weights.
    replicates = False
    # Whether it keeps and sums a gradient in its weight's dtype.
    accumulates_in_weight_dtype = False
    # Whether a rank has no room for all the gradients.
    shards_gradients = False
    # Whether an engine keeps the master weights and the gradients, so that no real backward pass can be taken back.
    has_engine = False
    # Whether it swaps the modules' weights, and frees and refills their memory, in its own time.
    moves_weights = False
    # Whether a forward pass that builds a graph must be followed by one backward pass, and by no more.
    expects_backward = False

    @property
    def calls_need_all_ranks(self) -> bool:
        """Whether every call of a model does, so that no rank can run or leave a pass by itself."""
        return False

    @property
    def engine(self) -> Any:
        """The `Engine` that trains, if there is one."""
        return None

    @property
    def averages_this_pass(self) -> bool:
        """Whether the real pass under way ends in an average that a replay has to make up for, with `average`."""
        return False

    @property
    def ranks_may_differ(self) -> bool:
        """Whether the other ranks need not be making the pass under way."""
        return False

    @property
    def can_abandon_a_pass(self) -> bool:
        """Whether the models can be used again after a pass that has raised."""
        return True

    @property
    def unsupported(self) -> str | None:
        """Why the run cannot go on, if it cannot."""
        return None

    def prepare(self) -> None:
        """Call on all ranks before a plan is put on the models."""

    def before_backward(self) -> None:
        """Have the gradients of this pass arrive in `grad`, where they can be checked or discarded."""

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Surrounds a pass that is not the script's own."""
        self.before_backward()
        yield

    def measuring(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds one whose gradients are thrown away."""
        return self.replaying()

    def average(self, ranks: Ranks) -> None:
        """Do for the gradients of a replay what it does for those of a real pass."""

    def after_failed_pass(self, is_real: bool) -> None:
        """Call after a pass that has raised, before another is made."""

    def after_upcasting(self, upcast: Container[torch.Tensor]) -> None:
        """Call when weights may have changed their dtype. `upcast` has all that ever did."""

"""`Script`: what is known of an unchanged script's optimizers, and its loop if it has one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec._compat.patching import intercepted
from autoprec.core import registry

# autoprec's entry in an optimizer's state_dict, which stock optimizers ignore.
STATE_KEY = "autoprec"


@dataclasses.dataclass
class OptimizerInfo:
    # Its place in the order in which optimizers were made or loaded.
    number: int
    # autoprec's part of the checkpoint that it was loaded from.
    state: Any = None
    has_served: bool = False
    # Why autoprec keeps away from it.
    unsupported: str | None = None
    is_judged: bool = False


class Script:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, OptimizerInfo] = weakref.WeakKeyDictionary()
        self.numbers = itertools.count()
        # They last until `disable`.
        self.patches = contextlib.ExitStack()
        # The models own their loop, so that a script which drops them gets its memory back.
        self._loop: Callable[[], Any] = lambda: None

    @property
    def loop(self) -> Any:
        """The `Loop` that is in force, or None."""
        loop = self._loop()
        return loop if loop is not None and loop.session.status.in_force else None

    @loop.setter
    def loop(self, loop: Any) -> None:
        self._loop = weakref.ref(loop)

    def add(self, optimizer: Optimizer, state: Any = None) -> None:
        self.optimizers[optimizer] = OptimizerInfo(next(self.numbers), state)

    def other_sessions(self) -> list[Any]:
        """Those of the other front ends."""
        loop, owners = self._loop(), (models.owner for models in registry.runs())
        return [session for session in owners if session is not None and (loop is None or session is not loop.session)]

    def intercept(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        self.patches.enter_context(intercepted(owner, name, handler))


def weights_of(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """By their ids."""
    return {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}

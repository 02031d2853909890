"""The registry of this process's runs. It keeps none of them alive."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# The attribute under which each module of a protected model has its protection.
PROTECTION = "_autoprec_protection"

# And that under which a module has its region, if a plan gives it one.
REGION = "_autoprec_region"

# The `Models` of each run, from the one that was least recently at work.
_runs: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_left_alone = WeakIdKeyDictionary()
_listeners: list[Callable[[Any, nn.Module], None]] = []


@contextlib.contextmanager
def on_new_model(listener: Callable[[Any, nn.Module], None]) -> Iterator[None]:
    """`listener` gets the session and the model, just before any session takes one in."""
    _listeners.append(listener)
    yield
    _listeners.remove(listener)


def announce_model(session: Any, model: nn.Module) -> None:
    for listener in _listeners[::-1]:
        listener(session, model)


def register(models: Any) -> None:
    """Enter a run's `Models`, as those that were last at work."""
    _runs.pop(models, None)
    _runs[models] = None


def runs() -> list[Any]:
    """The `Models` of every run, from the one that was last at work."""
    return list(_runs)[::-1]


def in_force() -> list[Any]:
    """Those that have their plan on. Two runs may share a model, as in a GAN."""
    return [models for models in _runs if models.in_force]


def active() -> Any:
    """Those to which a model belongs that is called outside every run's passes. None if no run is training."""
    return next((models for models in runs() if models.is_training), None)


def is_measuring() -> bool:
    """Whether any run has a plan on trial, or is in a pass in fp32."""
    return any(models.trials for models in _runs)


def is_auxiliary(module: nn.Module) -> bool:
    return any(module in one.members for models in in_force() for one in models.auxiliaries)


def drop_abandoned() -> None:
    """Call before giving a model to a run for good.

    A script ends a run by dropping it, as when a notebook's cell runs again. The run and its models refer to each
    other, so nothing but a collection can tell such a run from one that is between two steps.
    """
    gc.collect()


def leave_alone(model: nn.Module) -> None:
    """A front end has stood aside for `model`, and has said so. No other takes it."""
    _left_alone.update(dict.fromkeys(model.parameters()))


def is_left_alone(weight: Any) -> bool:
    return weight in _left_alone

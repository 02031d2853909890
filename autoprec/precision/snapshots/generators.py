"""Random generators that a program has made for itself: finding them, and rewinding them."""

from __future__ import annotations

import itertools
import random
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from autoprec.core.references import references

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

# The search goes outwards until it has followed this many references, or ten for each that the models hold.
_REFERENCES = 30_000
_OPAQUE = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, types.ModuleType, torch.optim.Optimizer)
# The attributes that every module has.
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def identity(generator: Any) -> int:
    """The same for all Python objects that stand for one of torch's generators."""
    return getattr(generator, "_cdata", id(generator))


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def has_drawn(generator: Any, state: Any) -> bool:
    """Whether `generator` has moved on from `state`."""
    return _plain(state_of(generator)) != _plain(state)


def reachable(function: Callable[[], Any], modules: Collection[torch.nn.Module]) -> list[Any]:
    """The generators that `function` or `modules` can get at through closures, global names and attributes.

    torch's generators also show when they are used. Those of numpy and Python can only be found this way.
    """
    # A model's own code and attributes are searched wherever in it they lie.
    own = (value for module in modules for name, value in vars(module).items() if name not in MODULE_FIELDS)
    nearest = [function, *{type(module) for module in modules}, *own]
    seen: dict[int, Any] = {id(module): module for module in modules}
    left = max(_REFERENCES, 10 * len(nearest))
    while nearest:
        new = {id(value): value for value in nearest if id(value) not in seen and not issubclass(type(value), _OPAQUE)}
        seen |= new
        nearest = list(itertools.islice(itertools.chain.from_iterable(map(references, new.values())), left))
        left -= len(nearest)
    return [value for value in seen.values() if _can_rewind(type(value))]


def _can_rewind(kind: type) -> bool:
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def _plain(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_plain(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state

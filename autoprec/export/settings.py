"""The epsilons that a model's config holds. A folding can scale those, since the config is saved with it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers

from autoprec.export.exponents import Epsilon


@dataclasses.dataclass(frozen=True)
class Setting:
    """A number in a config, by the keys that lead to it."""

    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.path)

    def multiply(self, config: Any, factor: float) -> None:
        holder = functools.reduce(getattr, self.path[:-1], config)
        setattr(holder, self.path[-1], getattr(holder, self.path[-1]) * factor)


def find_settings(model: Any, epsilons: Collection[Epsilon]) -> dict[Epsilon, Setting]:
    """The setting that each epsilon comes from, if any.

    An equal value proves nothing, as some norms have theirs in the code. So each candidate is doubled in an
    empty copy of the model, to see which modules get the new value.
    """
    found = {}
    for setting in _candidates(model.config, {epsilon.value for epsilon in epsilons}):
        config = copy.deepcopy(model.config)
        setting.multiply(config, 2.0)
        with torch.device("meta"):
            changed = type(model)(config)
        for epsilon in epsilons:
            old, new = (vars(each.get_submodule(epsilon.module)) for each in (model, changed))
            keys = [key for key, value in old.items() if isinstance(value, float) and value == epsilon.value]
            if any(new.get(key) == 2 * epsilon.value for key in keys):
                found[epsilon] = setting
    return found


def _candidates(config: Any, values: set[float], path: tuple[str, ...] = ()) -> Iterator[Setting]:
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _candidates(value, values, (*path, key))
        elif isinstance(value, float) and value in values:
            yield Setting((*path, key))

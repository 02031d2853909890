"""The epsilons that a model's config holds. A folding can scale those, since the config is saved with it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from autoprec._compat.patching import patched
from autoprec.tools.export.rules import LARGEST_EPSILON

# Far too little to change an fp32 result.
_MARK = 2.0**-40


@dataclasses.dataclass(frozen=True)
class Setting:
    """A number in a config, by the keys that lead to it."""

    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.path)

    def holder(self, config: Any) -> Any:
        return functools.reduce(getattr, self.path[:-1], config)

    def read(self, config: Any) -> float:
        return getattr(self.holder(config), self.path[-1])

    def write(self, config: Any, value: float) -> None:
        setattr(self.holder(config), self.path[-1], value)


@contextlib.contextmanager
def marked_settings(model: Any) -> Iterator[dict[float, Setting]]:
    """Give each small number in the config a value that nothing else has, and yield the setting for each value.

    An epsilon that merely equals a setting may come from the model's code. One with a marked value cannot.
    """
    config, marks = copy.deepcopy(model.config), {}
    for number, setting in enumerate(_small_numbers(config), start=1):
        setting.write(config, setting.read(config) * (1 + number * _MARK))
        marks[setting.read(config)] = setting
    # Most modules copy their settings when they are built, so an empty model shows where each one goes.
    with torch.device("meta"):
        outline = dict(type(model)(config).named_modules())
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            for key, value in vars(outline.get(name, module)).items():
                if isinstance(value, float) and value in marks and key in vars(module):
                    undo.enter_context(patched(module, key, value))
        for value, setting in marks.items():
            undo.callback(setting.write, model.config, setting.read(model.config))
            setting.write(model.config, value)
        yield marks


def _small_numbers(config: Any, path: tuple[str, ...] = ()) -> Iterator[Setting]:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            yield from _small_numbers(value, (*path, key))
        elif isinstance(value, float) and 0 < value < LARGEST_EPSILON:
            yield Setting((*path, key))

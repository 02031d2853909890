"""Patches for libraries that the program may never import, and so should not have to pay for."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def when_imported(actions: Mapping[str, Callable[[ModuleType], None]]) -> Iterator[None]:
    """Give each named module to its action: now if it is loaded, and otherwise right after it has been."""
    finder: Any = _Finder({name: action for name, action in actions.items() if name not in sys.modules})
    sys.meta_path.insert(0, finder)
    try:
        for name in actions.keys() - finder.waiting.keys():
            actions[name](sys.modules[name])
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, waiting: dict[str, Callable[[ModuleType], None]]) -> None:
        self.waiting = waiting
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        # Libraries also look a module up only to see if it is installed, so the action waits for the loader.
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.waiting)
        return spec


class _Loader:
    def __init__(self, loader: Any, waiting: dict[str, Callable[[ModuleType], None]]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if action := self._waiting.pop(name, None):
            action(module)

"""What a Python object refers to, found without running any of its code."""

from __future__ import annotations

import functools
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

# A longer list or dict is data, and is not searched.
_LONGEST = 256
# Their code keeps no state of the user's, and is not searched.
_LIBRARIES = {"torch", "numpy", "transformers", "accelerate", "peft", "trl", "autoprec", *sys.stdlib_module_names}
_LIBRARIES |= {"diffusers", "lightning", "pytorch_lightning", "lightning_fabric"}


def references(value: Any) -> Iterator[Any]:
    """What `value` refers to. None of its own code runs: it may be a proxy, or compute its attributes."""
    kind = type(value)
    if kind in (dict, OrderedDict, defaultdict, list, tuple):
        yield from () if len(value) > _LONGEST else list(value.values() if issubclass(kind, dict) else value)
    elif kind is types.FunctionType:
        yield from _variables(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(kind, type):
        yield from (item for base in value.__mro__ if not is_library(base) for item in vars(base).values())
    else:
        yield kind
        try:
            yield from list(object.__getattribute__(value, "__dict__").values())
        except AttributeError:
            return


def _variables(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not is_library(function):
        names = set(_names(function.__code__))
        for value in [function.__globals__.get(name) for name in names]:
            # As in `utils.rng.normal()`.
            yield from map(vars(value).get, names) if type(value) is types.ModuleType else (value,)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, types.CodeType) else ()


def is_library(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES

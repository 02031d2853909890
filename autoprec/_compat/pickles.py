"""How the parts that autoprec puts on a model are pickled, and how those of earlier releases are found.

A pickle names only `restore`, with a version and the part's kind, so the classes can move and change their names.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

VERSION = 1
_KINDS = {
    "policy": "planning.policy:Policy",
    "wrapper": "runtime.wrapper:Wrapper",
    "region": "runtime.regions:Region",
    "region spec": "runtime.resolver:RegionSpec",
    "run precision": "runtime.resolver:RunPrecision",
    "skipped cast": "runtime.wrapper:Wrapper",
    "auxiliary guard": "runtime.auxiliary:CopiedGuard",
    "gradient source": "tuning.audit:_GradientSource",
    "plan saver": "storage.plan_saving:PlanSaver",
    "saved plan": "storage.plan_saving:_SavedPlan",
    "merger": "weights.merging:Merger",
    "unmerger": "weights.merging:Unmerger",
    "protection": "integrations.protect.protection:Protection",
    "protected guard": "integrations.protect.guards:ProtectedGuard",
    "move hook": "integrations.protect.guards:MoveHook",
    "cpu norm": "integrations.protect.guards:CpuNorm",
}
# The first two releases named each class by its path. For each such module, the names that it no longer has.
_MOVED = {
    "guard": {},
    "guard.audit": {"_require_gradient": "tuning.audit:_require_gradient"},
    "runtime.regions": {"Setting": "runtime.resolver:RunPrecision", "Spec": "runtime.resolver:RegionSpec"},
    "runtime.casts": {"_NoRoundTrip": "runtime.wrapper:Wrapper"},
    "runtime.helpers": {"CopiedDoor": "runtime.auxiliary:CopiedGuard"},
    "session.audit": {"_require_gradient": "tuning.audit:_require_gradient"},
    "session.shipping": {"PlanSaver": "storage.plan_saving:PlanSaver", "_SavedPlan": "storage.plan_saving:_SavedPlan"},
    "integrations.protection": {"Protection": "integrations.protect.protection:Protection"},
    "integrations.protected_calls": {
        "CallEntrance": "integrations.protect.guards:ProtectedGuard",
        "PartEntrance": "integrations.protect.guards:ProtectedGuard",
        "GenerateEntrance": "integrations.protect.guards:ProtectedGuard",
        "MoveWatch": "integrations.protect.guards:MoveHook",
        "CpuNorm": "integrations.protect.guards:CpuNorm",
    },
}


class Pickled:
    """A base for the classes in the table of kinds."""

    def __reduce__(self) -> Any:
        return reduced(type(self), self.__getstate__() if "__getstate__" in vars(type(self)) else vars(self))


def reduced(cls: type, state: Any, *value: Any) -> Any:
    """What a `__reduce__` returns for a `cls` with this `state`, or for the member of an enum with this `value`."""
    path = f"{cls.__module__.removeprefix('autoprec.')}:{cls.__name__}"
    kind = next((kind for kind, home in _KINDS.items() if home == path), None)
    # Any other class is on a model only during a pass, in which a copy may still be made.
    return (restore, (VERSION, kind, *value), state) if kind else (object.__new__, (cls,), state)


def restore(version: int, kind: str, *value: Any) -> Any:
    if version > VERSION:
        from autoprec.errors import AutoPrecError

        raise AutoPrecError(
            f"this model was pickled by a later autoprec (format {version}). Upgrade autoprec to load it."
        )
    cls = _found(_KINDS[kind])
    return cls(*value) if value else object.__new__(cls)


def current_region_fields(state: dict[str, Any]) -> dict[str, Any]:
    fields = {"precision" if key == "setting" else key: value for key, value in state.items()}
    if fields.pop("centres_keys", False):
        fields["attention"] = restore(VERSION, "policy", "centred-keys")
    # Such a region only cast the result of an upcast norm, as the next layer does too.
    if fields.pop("keeps_dtype", False) and not fields["fused"]:
        fields["follows_caller"] = False
    return fields


def old_names_in(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`."""
    return functools.partial(_old_name, module)


def register_old_modules() -> None:
    """Unpickling imports `autoprec` first, and then finds these already loaded."""
    for name in _MOVED.keys() - {"runtime.regions"}:
        module = sys.modules[f"autoprec.{name}"] = types.ModuleType(f"autoprec.{name}")
        vars(module)["__getattr__"] = old_names_in(name)


def _old_name(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module 'autoprec.{module}' has no attribute {name!r}")
    return _found(_MOVED[module][name])


def _found(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"autoprec.{module}"), name)

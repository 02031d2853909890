"""How the parts that autoprec puts on a model are pickled, and how those of earlier releases are found.

A pickle names only `restore`, with a version and the part's kind, so the classes can move and change their names.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

VERSION = 1
_KINDS = {
    "policy": "core.plan.policy:Policy",
    "wrapper": "core.wrapper:Wrapper",
    "region": "precision.regions.regions:Region",
    "region spec": "precision.regions.resolver:RegionSpec",
    "run precision": "precision.regions.resolver:RunPrecision",
    "skipped cast": "core.wrapper:Wrapper",
    "auxiliary guard": "precision.regions.auxiliary:CopiedGuard",
    "gradient source": "precision.tuning.audit:_GradientSource",
    "plan saver": "persistence.plan_saving:PlanSaver",
    "saved plan": "persistence.plan_saving:_SavedPlan",
    "merger": "weights.merging:Merger",
    "unmerger": "weights.merging:Unmerger",
    "protection": "frontends.protect.protection:Protection",
    "protected guard": "frontends.protect.guards:ProtectedGuard",
    "move hook": "frontends.protect.guards:MoveHook",
    "cpu norm": "frontends.protect.guards:CpuNorm",
}
# Earlier releases named a class by its path: the first two on models, and all three in a plan or a config by itself.
_OLD_MODULES = """config guard guard.audit integrations integrations.protected_calls integrations.protection planning
    planning.fusions planning.plan planning.policy planning.weight_storage runtime runtime.casts runtime.helpers
    runtime.regions runtime.resolver runtime.wrapper session.audit session.shipping"""
_OLD_NAMES = {
    **{home.partition(":")[2]: home for home in _KINDS.values()},
    **{name: f"core.plan.plan:{name}" for name in ("Plan", "Entry", "Layer", "ModelId", "Estimate", "Measured")},
    **{name: f"core.plan.weight_storage:{name}" for name in ("Storage", "Updates")},
    **dict.fromkeys(("CallEntrance", "PartEntrance", "GenerateEntrance"), _KINDS["protected guard"]),
    "AutoPrecConfig": "core.config:AutoPrecConfig",
    "Fusion": "core.plan.fusions:Fusion",
    "Setting": _KINDS["run precision"],
    "Spec": _KINDS["region spec"],
    "CopiedDoor": _KINDS["auxiliary guard"],
    "MoveWatch": _KINDS["move hook"],
    "_NoRoundTrip": _KINDS["wrapper"],
    "_require_gradient": "precision.tuning.audit:_require_gradient",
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


def register_old_modules() -> None:
    """Unpickling imports `autoprec` first, and then finds these already loaded."""
    for name in _OLD_MODULES.split():
        module = sys.modules[f"autoprec.{name}"] = types.ModuleType(f"autoprec.{name}")
        vars(module)["__getattr__"] = _old_name


def _old_name(name: str) -> Any:
    if name not in _OLD_NAMES:
        raise AttributeError(name)
    return _found(_OLD_NAMES[name])


def _found(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"autoprec.{module}"), name)

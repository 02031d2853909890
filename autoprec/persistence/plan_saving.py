"""Putting the plan beside the weights whenever a model is saved, for as long as the plan is in force on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.pickles import Pickled, reduced
from autoprec.core.files import read_json, write_atomically
from autoprec.core.journal import EVENTS_FILE, logger
from autoprec.core.plan.names import OTHER_MODEL, bare
from autoprec.core.plan.plan import PLAN_FILE, Entry, Layer, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.ranks import Ranks
from autoprec.core.wrapper import Wrapper
from autoprec.errors import AutoPrecError
from autoprec.persistence.state import STATE_FILE
from autoprec.precision.regions.models import Models, Role
from autoprec.precision.regions.resolver import RunPrecision

# A loaded adapter does not know its folder. Of its config, PEFT keeps this one free-form field, so a copy goes there.
ADAPTER_FIELD, ADAPTER_KEY = "auto_mapping", "autoprec_plan"
_ADAPTER_CONFIG = "adapter_config.json"
_SAVER = "_autoprec_saver"
# What `save_pretrained(push_to_hub=True)` ends with, in Transformers and in Diffusers.
_UPLOADS = ("_upload_modified_files", "_upload_folder")

T = TypeVar("T", Entry, Layer)


class PlanSource(Protocol):
    @property
    def plan(self) -> Plan | None:
        """The plan as it is now."""


class PlanSaver(Wrapper):
    """Stands in for `save_pretrained`, which `push_to_hub` and Trainer call too.

    It does not hold the run, whose optimizers a script must be able to free while it keeps the model.
    """

    source: PlanSource | None = None
    # The module's name in the source's plan.
    name = ""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("save_directory")
        plan = self.source.plan if self.source and kwargs.get("is_main_process", True) else None
        if plan is None or not isinstance(folder, str | os.PathLike):
            return self.call_inner(*args, **kwargs)
        save = functools.cache(lambda: save_beside(folder, plan, self.module, self.name))

        def upload(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
            save()
            return stock(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for method in (one for one in _UPLOADS if hasattr(type(self.module), one)):
                stock = getattr(self.module, method)
                stack.enter_context(patched(self.module, method, functools.partial(upload, stock)))
            result = self.call_inner(*args, **kwargs)
        save()
        return result

    def __reduce__(self) -> Any:
        # A copy of the model keeps its regions, so it keeps the plan that they stand for.
        plan = self.source and self.source.plan
        return reduced(PlanSaver, {**vars(self), "source": plan and _SavedPlan(plan.to_dict())})


@dataclasses.dataclass(frozen=True)
class _SavedPlan(Pickled):
    data: dict[str, Any]

    @property
    def plan(self) -> Plan:
        return Plan.from_dict(self.data)


def put_savers_on(models: Models, source: PlanSource) -> None:
    """On each model and sub-model that can save itself. Merging an adapter hands out the model inside PEFT's."""
    for module in (one for model in models.all for one in model.modules()):
        if hasattr(type(module), "save_pretrained") and module in models.names:
            if _SAVER not in vars(module):
                vars(module)[_SAVER] = PlanSaver(module, "save_pretrained")
            saver = vars(module)[_SAVER]
            saver.source, saver.name = source, models.names[module]


def take_savers_off(model: nn.Module, source: PlanSource | None) -> None:
    """Those of `source`, or with None of any."""
    for module in model.modules():
        if (saver := vars(module).get(_SAVER)) is not None and source in (None, saver.source):
            # One that another library has since wrapped stays, and passes calls through.
            saver.source = None
            saver.remove()
            del vars(module)[_SAVER]


def plan_in_force(module: nn.Module) -> Plan | None:
    """The plan that `module` would be saved with."""
    saver = vars(module).get(_SAVER)
    if saver is None or saver.source is None or saver.source.plan is None:
        return None
    return _own_plan(saver.source.plan, module, saver.name)


def save_beside(folder: str | os.PathLike[str], plan: Plan, module: nn.Module, name: str) -> None:
    """After the weights of `module`, which `plan` calls `name`, went to `folder`. A failure only warns."""
    folder = Path(folder)
    if not (Ranks(torch.device("cpu")).is_first and folder.is_dir()):
        return
    # The plan in a run's or a checkpoint's own folder covers every model, and a part must not replace it.
    if not _is_first_model(name) and any((folder / file).exists() for file in (STATE_FILE, EVENTS_FILE)):
        return
    plan = _own_plan(plan, module, name)
    # PEFT gives each adapter a folder of its own, except the one called "default".
    places = [folder, *(folder / adapter for adapter in getattr(module, "peft_config", None) or ())]
    adapters = [place for place in places if hasattr(module, "peft_config") and (place / _ADAPTER_CONFIG).is_file()]
    try:
        for place in dict.fromkeys([folder, *adapters]):
            plan.save(place / PLAN_FILE)
        for place in adapters:
            _put_in_adapter_config(place / _ADAPTER_CONFIG, plan)
    except AutoPrecError as error:
        logger.warning(f"autoprec: the weights are saved, but not their plan: {error}")


def inside(items: Iterable[T], name: str) -> tuple[T, ...]:
    """The entries or layers of the module `name` and all in it, under the names that it has for them."""
    start = f"{name}." if name else ""
    own = [one for one in items if f"{one.module}.".startswith(start) or one.module == EVERYWHERE]
    own = [one for one in own if name or not one.module.startswith(OTHER_MODEL)]
    return tuple(x if x.module == EVERYWHERE else dataclasses.replace(x, module=x.module[len(start) :]) for x in own)


def as_models(module: nn.Module) -> Models:
    """For the names and the identity of `module` by itself. It is not touched."""
    models = Models(None, RunPrecision("cpu", Policy.FP32))
    models.add(module, Role.TRAINED)
    return models


def _is_first_model(name: str) -> bool:
    return not bare(name)


def _own_plan(plan: Plan, module: nn.Module, name: str) -> Plan:
    """The first model gets the whole plan, from which a run can start again. Any other gets its own part."""
    if _is_first_model(name):
        return plan
    models = as_models(module)
    known = {EVERYWHERE, *map(bare, models.modules)}
    entries = tuple(entry for entry in inside(plan.entries, name) if bare(entry.module) in known)
    return Plan(plan.dtype, models.identity(), entries, layers=inside(plan.layers, name))


def _put_in_adapter_config(path: Path, plan: Plan) -> None:
    config = read_json(path, "adapter config")
    short = Plan(plan.dtype, plan.model, inside(plan.entries, ""))
    config[ADAPTER_FIELD] = {**(config.get(ADAPTER_FIELD) or {}), ADAPTER_KEY: short.to_dict()}
    write_atomically(path, json.dumps(config, indent=2, sort_keys=True))

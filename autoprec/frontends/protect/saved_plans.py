"""Finding the plan that was saved with a model, and fitting it to the format that the model is in now."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from torch import nn

from autoprec.core.journal import logger
from autoprec.core.plan.plan import PLAN_FILE, Entry, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.trees import named_modules
from autoprec.errors import AutoPrecError
from autoprec.persistence.plan_saving import ADAPTER_FIELD, ADAPTER_KEY, as_models, inside, plan_in_force

_WITHOUT = "The model is profiled on its first call instead."
# The causes that bf16's range does away with.
_OF_RANGE = ("overflow", "underflow", "clamp")


def fitted(plan: Plan, model: nn.Module) -> Plan:
    """`plan` under the names in `model`, less what it says of a run's other models. Raises if it is for another."""
    return as_models(model).adopt(Plan(plan.dtype, plan.model, inside(plan.entries, "")))


def in_format(plan: Plan, dtype: Policy) -> Plan:
    """What `plan` can tell a model that runs in the 16-bit format `dtype`."""
    if plan.dtype is dtype:
        return plan
    entries = [entry for entry in plan.entries if entry.policy not in (Policy.FP16, Policy.BF16)]
    needed = [entry for entry in entries if dtype is Policy.FP16 or entry.cause not in _OF_RANGE]
    return Plan(dtype, plan.model, tuple(needed))


def find_plan(model: nn.Module) -> Plan | None:
    """The plan of `model`, or else those of the models inside it. One that cannot be used only warns."""
    parts: dict[str, Plan | None] = {}
    for name, module in named_modules(model).items():
        if any(not outer or name.startswith(f"{outer}.") for outer in parts):
            continue
        if (plan := _first_usable(module)) is not None or _origin(module):
            parts[name] = plan
    found = {name: plan for name, plan in parts.items() if plan is not None}
    if not found or "" in found:
        return found.get("")
    dtype, entries = next(iter(found.values())).fast, list[Entry]()
    for name, plan in found.items():
        own = (entry for entry in in_format(plan, dtype).entries if entry.module != EVERYWHERE)
        entries += [dataclasses.replace(entry, module=f"{name}.{entry.module}".rstrip(".")) for entry in own]
    return Plan(dtype, as_models(model).identity(), tuple(entries))


def _first_usable(module: nn.Module) -> Plan | None:
    for place, load in _places(module):
        try:
            # The plan of a run in fp32 has measured nothing.
            if (plan := load()) is None or plan.dtype is Policy.FP32:
                continue
            plan = fitted(plan, module)
        except AutoPrecError as error:
            problem = str(error).removesuffix(" Leave out `plan` to make a new one.")
            logger.warning(f"autoprec: passing over the plan {place}: {problem} {_WITHOUT}")
        else:
            logger.info(f"autoprec: the {type(module).__name__} starts from the {plan.dtype} plan {place}.")
            return plan
    return None


def _places(module: Any) -> Iterator[tuple[str, Callable[[], Plan | None]]]:
    """Where a plan may be, with a function that reads it. The latest word on these weights comes first."""
    yield "that is in force on it", lambda: plan_in_force(module)
    configs = getattr(module, "peft_config", None)
    for name, config in configs.items() if isinstance(configs, dict) else ():
        field = getattr(config, ADAPTER_FIELD, None)
        if isinstance(field, dict) and ADAPTER_KEY in field:
            yield f"of the adapter {name!r}", lambda data=field[ADAPTER_KEY]: Plan.from_dict(data)  # type: ignore[misc]
    if origin := _origin(module):
        yield f"in {origin}", lambda: _plan_in(origin)


def _origin(module: nn.Module) -> str:
    """The folder or Hub repository that Transformers or Diffusers loaded `module` from."""
    origin = getattr(getattr(module, "config", None), "_name_or_path", "")
    return os.fspath(origin) if hasattr(type(module), "save_pretrained") and isinstance(origin, str | Path) else ""


def _plan_in(origin: str) -> Plan | None:
    if os.path.exists(origin):
        return Plan.load(origin) if os.path.exists(os.path.join(origin, PLAN_FILE)) else None
    try:
        # The cache has a folder for each commit. Naming the weights' own also spares all later requests.
        config = huggingface_hub.try_to_load_from_cache(origin, "config.json")
        commit = Path(config).parent.name if isinstance(config, str) else None
        known = huggingface_hub.try_to_load_from_cache(origin, PLAN_FILE, revision=commit) if commit else None
        path = known or huggingface_hub.hf_hub_download(origin, PLAN_FILE, revision=commit)
    except errors.LocalEntryNotFoundError:
        logger.info(f"autoprec: no plan of {origin} is cached, and the Hub gives none. {_WITHOUT}")
        return None
    # A name that is no repository's is that of a folder which has gone.
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    # Each HTTP library has errors of its own.
    except Exception as error:
        raise AutoPrecError(f"it cannot be fetched ({type(error).__name__}: {error}).") from None
    return Plan.load(path) if isinstance(path, str) else None

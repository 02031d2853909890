"""autoprec's part of a checkpoint: one file with the plan, the scaler and the run's progress."""

from __future__ import annotations

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

from autoprec.core.files import read_json, write_atomically
from autoprec.core.plan.plan import PLAN_FILE, Plan
from autoprec.core.plan.policy import Policy
from autoprec.core.progress import Progress
from autoprec.errors import AutoPrecError
from autoprec.precision.planning.loss_scale import is_usable

STATE_FILE = "autoprec_state.json"
STATE_VERSION = 2


def pack(plan: Plan, scaler: dict[str, Any], progress: Progress) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "scaler": scaler,
        "progress": dataclasses.asdict(progress),
        "plan": plan.to_dict(),
    }


def unpack(state: Any, dtype: Policy) -> tuple[Plan, dict[str, Any], Progress]:
    """The parts of a state, for a run whose fast format is `dtype`."""
    try:
        plan, scaler, progress = _parts(state)
    except AutoPrecError as error:
        raise AutoPrecError(f"the saved state cannot be used: {error}") from None
    if plan.dtype is not dtype:
        raise AutoPrecError(f"the saved state is from a run in {plan.dtype}, and this one is in {dtype}.")
    return plan, scaler, progress


def _parts(state: Any) -> tuple[Plan, dict[str, Any], Progress]:
    version = state.get("version") if isinstance(state, dict) else None
    if version not in range(1, STATE_VERSION + 1):
        raise AutoPrecError(f"its format version is {version!r}, and this autoprec reads up to {STATE_VERSION}.")
    saved, blank = state.get("progress"), dataclasses.asdict(Progress())
    if not isinstance(saved, dict) or any(type(saved.get(key, v)) is not type(v) for key, v in blank.items()):
        raise AutoPrecError("its `progress` is damaged.")
    if not is_usable(state.get("scaler")):
        raise AutoPrecError("its `scaler` holds no usable loss scale.")
    progress = Progress(**{key: copy.copy(saved[key]) for key in blank.keys() & saved.keys()})
    # An earlier state has this key instead, for one step.
    progress.steps_in_doubt += saved.get("scale_in_doubt") is True
    return Plan.from_dict(state.get("plan")), state["scaler"], progress


def write(folder: Path, state: dict[str, Any]) -> None:
    """The plan gets a file of its own, so that it can be applied to the checkpoint's model."""
    Plan.from_dict(state["plan"]).save(folder / PLAN_FILE)
    write_atomically(folder / STATE_FILE, json.dumps({k: v for k, v in state.items() if k != "plan"}, indent=1))


def read(folder: Path) -> dict[str, Any]:
    if not ((folder / STATE_FILE).exists() or (folder / PLAN_FILE).exists()):
        raise AutoPrecError("it was written without autoprec.")
    state = read_json(folder / STATE_FILE, "state file")
    if not isinstance(state, dict):
        raise AutoPrecError(f"{folder / STATE_FILE} is not an autoprec state file.")
    return {**state, "plan": Plan.load(folder / PLAN_FILE).to_dict()}

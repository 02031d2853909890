"""autoprec's part of a checkpoint: one file with the plan, the scaler and the run's progress."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from autoprec.errors import AutoPrecError
from autoprec.files import read_json, write_atomically
from autoprec.planning.plan import PLAN_FILE, Plan
from autoprec.runtime.scaler import is_usable
from autoprec.session.tuner import Progress

STATE_FILE = "autoprec_state.json"
STATE_VERSION = 1


def pack(plan: Plan, scaler: dict[str, Any], progress: Progress) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "scaler": scaler,
        "progress": dataclasses.asdict(progress),
        "plan": plan.to_dict(),
    }


def unpack(state: Any) -> tuple[Plan, dict[str, Any], Progress]:
    version = state.get("version") if isinstance(state, dict) else None
    if version != STATE_VERSION:
        raise AutoPrecError(f"its format version is {version!r}, and this autoprec reads version {STATE_VERSION}.")
    saved, blank = state.get("progress"), dataclasses.asdict(Progress())
    if not isinstance(saved, dict) or any(type(saved.get(key)) is not type(v) for key, v in blank.items()):
        raise AutoPrecError("its `progress` is incomplete.")
    if not is_usable(state.get("scaler")):
        raise AutoPrecError("its `scaler` holds no usable loss scale.")
    return Plan.from_dict(state.get("plan")), state["scaler"], Progress(**{key: saved[key] for key in blank})


def write(folder: Path, state: dict[str, Any]) -> None:
    """The plan gets a file of its own, so that it can be applied to the checkpoint's model."""
    Plan.from_dict(state["plan"]).save(folder / PLAN_FILE)
    write_atomically(folder / STATE_FILE, json.dumps({k: v for k, v in state.items() if k != "plan"}, indent=1))


def read(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint that autoprec did not write."""
    if not ((folder / STATE_FILE).exists() or (folder / PLAN_FILE).exists()):
        return None
    state = read_json(folder / STATE_FILE, "state file")
    if not isinstance(state, dict):
        raise AutoPrecError(f"{folder / STATE_FILE} is not an autoprec state file.")
    return {**state, "plan": Plan.load(folder / PLAN_FILE).to_dict()}

"""Where a run starts from: its format, and the plan that its settings or a saved plan give it."""

from __future__ import annotations

import dataclasses
import logging

import torch
from torch import nn

from autoprec.config import AutoPrecConfig
from autoprec.errors import AutoPrecError
from autoprec.hardware import Hardware
from autoprec.planning.names import match_overrides
from autoprec.planning.plan import Plan
from autoprec.planning.planner import with_overrides
from autoprec.planning.policy import Policy
from autoprec.runtime.models import Models
from autoprec.session.journal import Journal


def device_of(model: nn.Module) -> torch.device:
    devices = [weight.device for weight in model.parameters()]
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def saved_plan(config: AutoPrecConfig) -> Plan | None:
    return config.plan if config.plan is None or isinstance(config.plan, Plan) else Plan.load(config.plan)


def fast_format(config: AutoPrecConfig, saved: Plan | None, hardware: Hardware, journal: Journal) -> Policy:
    requested = str(saved.dtype) if saved and config.dtype == "auto" else config.dtype
    name, note = hardware.fast_format(requested)
    if note:
        journal.once("format", note, logging.INFO if requested in ("auto", name) else logging.WARNING)
    if saved and saved.dtype.value != name:
        raise AutoPrecError(
            f"the plan was made for {saved.dtype}, and this run is in {name}. Leave out `plan` to make a new one."
        )
    if config.allow_bf16 is True and not hardware.runs_bf16:
        journal.once("format", f"allow_bf16 is ignored: {hardware.name} only emulates bf16.", logging.WARNING)
    return Policy(name)


def settled_plan(plan: Plan, models: Models, config: AutoPrecConfig, hardware: Hardware, journal: Journal) -> Plan:
    """`plan` on these models and this device, under the config's overrides."""
    plan = with_overrides(models.adopt(plan), match_overrides(config.overrides, models.modules), config.overrides)
    if hardware.runs_bf16 or Policy.BF16 not in plan.policies.values():
        return plan
    message = f"{hardware.name} only emulates bf16, so the modules set to bf16 get its range from fp32."
    journal.once("format", message, logging.WARNING)
    entries = [dataclasses.replace(e, policy=Policy.FP32) if e.policy is Policy.BF16 else e for e in plan.entries]
    return dataclasses.replace(plan, entries=tuple(entries))

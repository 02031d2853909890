"""`Placement`: a plan under the names that the run's models have now, on this device, with the overrides."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping

from torch import nn

from autoprec.core.config import AutoPrecConfig
from autoprec.core.hardware import Hardware
from autoprec.core.journal import Journal
from autoprec.core.plan.names import OTHER_MODEL, is_found, match_overrides
from autoprec.core.plan.plan import ModelId, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.errors import AutoPrecError
from autoprec.precision.planning.planner import with_overrides
from autoprec.precision.regions.models import Models


class Placement:
    """A plan is about the run's first model, and names the modules of the others with a prefix.

    The model that trains comes first. It may arrive after an auxiliary one, whose entries then move to a prefix.
    """

    def __init__(self, config: AutoPrecConfig, hardware: Hardware, journal: Journal) -> None:
        self._config, self._hardware, self._journal = config, hardware, journal
        self._saved = config.plan if config.plan is None or isinstance(config.plan, Plan) else Plan.load(config.plan)
        self._saved = self._saved and dataclasses.replace(self._saved, updates=None, storage=(), update_error=None)
        self._prefixes: dict[nn.Module, str] = {}
        self._withheld = False
        # Until there is a model.
        self.first_plan: Plan = self._saved or Plan(Policy.FP32, ModelId("", 0, ""))
        self.first_plan = dataclasses.replace(self.first_plan, dtype=self._fast_format())

    def place(self, plan: Plan, models: Models, training: bool) -> Plan:
        if not models.roots:
            return plan
        # Until training starts, the saved plan and the overrides may be meant for a model that is still to come.
        strict, overrides = training or models.first_is_certain, self._config.overrides
        plan = models.adopt(self._following(plan, models, strict))
        if plan.fusions and not self._config.fuse:
            plan = dataclasses.replace(plan, fusions=(), estimate=None, measured=None, timing=None)
        self._prefixes = models.prefixes
        plan = with_overrides(plan, match_overrides(overrides, models.every_module(), strict), overrides)
        if self._hardware.runs_bf16 or Policy.BF16 not in plan.policies.values():
            return plan
        message = f"{self._hardware.name} only emulates bf16, so the modules set to bf16 get its range from fp32."
        self._journal.once("format", message, logging.WARNING)
        entries = [dataclasses.replace(e, policy=Policy.FP32) if e.policy is Policy.BF16 else e for e in plan.entries]
        return dataclasses.replace(plan, entries=tuple(entries))

    def _following(self, plan: Plan, models: Models, strict: bool) -> Plan:
        """`plan` after a change in the order of the models."""
        first, prefixes = models.roots[0], models.prefixes
        if not self._prefixes and plan.model is self.first_plan.model:
            start = self._start_for(models, strict)
            # AuxiliaryFinder may have been called before there was a model.
            found = [entry for entry in plan.entries if is_found(entry.module)]
            return start if plan is self.first_plan else start.widened(found)
        moves = {old: prefixes[model] for model, old in self._prefixes.items() if prefixes[model] != old}
        if not moves and not (strict and self._withheld):
            return plan
        entries = tuple(dataclasses.replace(one, module=_moved(one.module, moves)) for one in plan.entries)
        layers = tuple(dataclasses.replace(one, module=_moved(one.module, moves)) for one in plan.layers)
        if self._prefixes.get(first) == "" and not (strict and self._withheld):
            return dataclasses.replace(plan, entries=entries, layers=layers)
        start = self._start_for(models, strict)
        return dataclasses.replace(start.widened(entries), layers=start.layers or layers)

    def _start_for(self, models: Models, strict: bool) -> Plan:
        identity = models.identity()
        self._withheld = self._saved is not None and not strict and identity.digest != self._saved.model.digest
        if self._withheld:
            self._journal.once("audit", f"the plan does not fit this {identity.name}, and waits for another model.")
        elif self._saved:
            return self._saved
        return Plan(self.first_plan.dtype, identity)

    def _fast_format(self) -> Policy:
        config, saved, hardware = self._config, self._saved, self._hardware
        requested = str(saved.dtype) if saved and config.dtype == "auto" else config.dtype
        name, note = hardware.fast_format(requested)
        if note:
            self._journal.once("format", note, logging.INFO if requested in ("auto", name) else logging.WARNING)
        if saved and saved.dtype.value != name:
            raise AutoPrecError(
                f"the plan was made for {saved.dtype}, and this run is in {name}. Leave out `plan` to make a new one."
            )
        if config.allow_bf16 is True and not hardware.runs_bf16:
            self._journal.once("format", f"allow_bf16 is ignored: {hardware.name} only emulates bf16.", logging.WARNING)
        return Policy(name)


def _moved(name: str, moves: Mapping[str, str]) -> str:
    if name == EVERYWHERE:
        return name
    prefix, _, rest = name.partition(".") if name.startswith(OTHER_MODEL) else ("", "", name)
    return ".".join(filter(None, (moves.get(prefix, prefix), rest)))

"""`Plan`: which modules leave the fast format, and why."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.files import read_json, write_atomically
from autoprec.planning.names import fold, role
from autoprec.planning.policy import Policy, width

PLAN_FILE = "autoprec_plan.json"
PLAN_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One module's policy. It covers the module's own arithmetic, not the linear layers inside it."""

    module: str
    policy: Policy
    # "overflow", "underflow", "clamp", "accuracy" or "override"
    cause: str
    reason: str
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The measured ranges of a module. A tenth of the values lie below `low`; gradients are unscaled."""

    module: str
    linear: bool
    flops: float
    activation_low: float
    activation_peak: float
    gradient_low: float
    gradient_peak: float


@dataclasses.dataclass(frozen=True)
class ModelId:
    """Enough to tell that a plan was made for another model."""

    name: str
    linear_layers: int
    digest: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """An immutable precision plan. Modules without an entry run in `dtype`."""

    dtype: Policy
    model: ModelId
    entries: tuple[Entry, ...] = ()
    loss_scale: float | None = None
    gradient_error: float | None = None
    layers: tuple[Layer, ...] = dataclasses.field(default=(), repr=False)

    @property
    def policies(self) -> dict[str, Policy]:
        return {entry.module: entry.policy for entry in self.entries}

    @property
    def share_16bit(self) -> float | None:
        """The share of the FLOPs of all products that run in a 16-bit format; None before a profile."""
        policies = self.policies
        total = sum(layer.flops for layer in self.layers)
        wide = sum(x.flops for x in self.layers if policies.get(x.module, self.dtype) is Policy.FP32)
        return 1 - wide / total if total else None

    def widened(self, entries: Iterable[Entry]) -> Plan:
        """This plan, with those of `entries` that are wider than what it has. An override stays."""

        def weight(entry: Entry) -> tuple[int, float]:
            # At one width, the reason with the higher peak is the one to show.
            return width(entry.policy, self.dtype), entry.figures.get("peak", 0.0)

        merged = {entry.module: entry for entry in self.entries}
        for entry in entries:
            old = merged.get(entry.module)
            if old is None or (old.cause != "override" and weight(entry) > weight(old)):
                merged[entry.module] = entry
        return dataclasses.replace(self, entries=tuple(merged.values()))

    def __str__(self) -> str:
        lines = [f"autoprec: {self._headline()}", *(f"  {line}" for line in describe(self.entries))]
        if self.gradient_error is not None:
            lines.append(f"  gradient error against fp32: {percent(self.gradient_error)}")
        return "\n".join(lines)

    def _headline(self) -> str:
        if self.share_16bit is None:
            return f"{self.dtype}" + ("" if self.dtype is Policy.FP32 else ", not profiled")
        policies = self.policies
        kept = {self.dtype, Policy.RESCALED} if self.dtype is Policy.FP16 else {self.dtype}
        linears = [layer for layer in self.layers if layer.linear]
        fast = sum(policies.get(layer.module, self.dtype) in kept for layer in linears)
        scale = f", loss scale {number(self.loss_scale)}" if self.loss_scale else ""
        work = f"{math.floor(100 * self.share_16bit + 1e-9)}% of the work in 16 bits"
        return f"{self.dtype} for {fast} of {len(linears)} linear layers ({work}){scale}"

    def to_dict(self) -> dict[str, Any]:
        """The saved form, described in docs/formats.md."""
        fields = dataclasses.asdict(self)
        layers = fields.pop("layers")
        plain = {"version": PLAN_VERSION, **fields, "share_16bit": self.share_16bit, "layers": layers}
        result: dict[str, Any] = json.loads(json.dumps(plain))
        return result

    @classmethod
    def from_dict(cls, data: Any) -> Plan:
        if not isinstance(data, dict) or "version" not in data:
            raise AutoPrecError("this is not an autoprec plan: it has no version.")
        if data["version"] != PLAN_VERSION:
            raise AutoPrecError(
                f"the plan has format version {data['version']!r}, and this autoprec reads version "
                f"{PLAN_VERSION}. Upgrade autoprec, or make the plan again."
            )
        try:
            plan = cls(
                dtype=_policy(data["dtype"]),
                model=ModelId(**data["model"]),
                entries=tuple(_entry(entry) for entry in data["entries"]),
                loss_scale=None if data.get("loss_scale") is None else _finite(data["loss_scale"]),
                gradient_error=None if data.get("gradient_error") is None else _finite(data["gradient_error"]),
                layers=tuple(_layer(layer) for layer in data.get("layers", ())),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise AutoPrecError(f"the plan is damaged: {problem}. Restore it, or make it again.") from None
        if plan.dtype is Policy.RESCALED:
            raise AutoPrecError("the plan's dtype must be fp16, bf16 or fp32.")
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """The plan in a file, or in a run's or a checkpoint's folder."""
        if os.path.isdir(path):
            path = os.path.join(path, PLAN_FILE)
        data = read_json(path, "plan")
        try:
            return cls.from_dict(data)
        except AutoPrecError as error:
            raise AutoPrecError(f"{path}: {error}") from None


def describe(entries: Iterable[Entry]) -> list[str]:
    """A line for each group of alike entries, with the reason of its worst member."""
    groups: dict[tuple[str, Policy, str], list[Entry]] = {}
    for entry in entries:
        alike = entry.reason if entry.cause == "override" else role(entry.module)
        groups.setdefault((alike, entry.policy, entry.cause), []).append(entry)
    rows = []
    for (_, policy, _), members in groups.items():
        names = fold(entry.module for entry in members)
        label = names[0] if len(names) == 1 else f"{names[0]} and all inside or alike"
        worst = max(members, key=lambda entry: max(entry.figures.values(), default=0.0))
        rows.append((label, str(policy), worst.reason))
    left, middle = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [f"{label:<{left}}   {policy:<{middle}}   {reason}" for label, policy, reason in rows]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1 <= value < 1e10 else f"{value:.3g}"


def percent(fraction: float) -> str:
    return f"{fraction:,.0%}" if fraction >= 0.1 else f"{fraction:.1%}" if fraction >= 5e-4 else "under 0.1%"


def _policy(value: Any) -> Policy:
    names = [policy.value for policy in Policy]
    if value not in names:
        raise AutoPrecError(f"{value!r:.80} is not one of {', '.join(names)}.{did_you_mean(str(value), names)}")
    return Policy(value)


def _finite(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{value!r} is negative or not finite")
    return float(value)


def _entry(data: dict[str, Any]) -> Entry:
    figures = {str(key): _finite(value) for key, value in data.get("figures", {}).items()}
    cause, reason = str(data.get("cause", "override")), str(data.get("reason", "set in the plan file"))
    return Entry(str(data["module"]), _policy(data["policy"]), cause, reason, figures)


def _layer(data: dict[str, Any]) -> Layer:
    figures = (_finite(data[field.name]) for field in dataclasses.fields(Layer)[2:])
    return Layer(str(data["module"]), bool(data["linear"]), *figures)

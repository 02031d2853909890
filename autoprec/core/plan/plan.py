"""`Plan`: which modules leave the fast format, and why."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from autoprec.core.figures import against_stock, percent
from autoprec.core.files import read_json, write_atomically
from autoprec.core.plan import summary
from autoprec.core.plan.fusions import SPEEDUPS, Fusion
from autoprec.core.plan.policy import EVERYWHERE, FORMATS, Policy, fast_format, width
from autoprec.core.plan.weight_storage import Storage, Updates
from autoprec.errors import AutoPrecError, did_you_mean

# More than autoprec writes in a plan of the largest size.
MAX_ENTRIES = 80_000
PLAN_FILE = "autoprec_plan.json"
PLAN_VERSION = 2
# fp32 counts as about as fast as a plan up to this factor, if the plan takes the second factor over stock.
_ABOUT_AS_FAST = 1.1
_NOTICEABLE = 1.05
# The keys that a saved plan has only if there is something to say.
_OPTIONAL = ("measured", "timing", "updates", "storage", "update_error", "fusions")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One module's policy. It covers the module's own arithmetic, not the linear layers inside it."""

    module: str
    policy: Policy
    # "overflow", "underflow", "clamp", "accuracy", "ties" or "override"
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
class Estimate:
    """What a forward and backward pass under a plan costs, from the kernels that one such pass launched."""

    # The GPU whose peak rates gave the times.
    card: str
    # As multiples of stock mixed precision's time: under the plan, and with everything in fp32.
    cost: float
    fp32_cost: float
    share_16bit: float
    # The same as `cost`, without the plan's fusions. None if it has none, or no pass has run with them.
    unfused_cost: float | None = None

    @property
    def fp32_is_as_fast(self) -> bool:
        """Whether the plan costs so much that the run may as well be in fp32."""
        return self.cost > _NOTICEABLE and self.fp32_cost <= self.cost * _ABOUT_AS_FAST

    def __str__(self) -> str:
        own, in_fp32 = against_stock(self.cost), against_stock(self.fp32_cost)
        return f"By an estimate for the {self.card}, a pass takes {own} stock's, and one in fp32 {in_fp32} that."


@dataclasses.dataclass(frozen=True)
class Timing:
    """What warm-up has measured of a step under the plan, and of the same step in stock, in seconds."""

    device: str
    passes: float
    stock_passes: float
    update: float = 0.0
    stock_update: float = 0.0
    # The passes are timed on one batch. A step has so many.
    batches: float = 1.0

    @property
    def step(self) -> float:
        """As a multiple of stock's time."""
        return (self.batches * self.passes + self.update) / (self.batches * self.stock_passes + self.stock_update or 1)

    def __str__(self) -> str:
        return f"A step takes {against_stock(self.step)} stock's (measured on this {self.device})."


@dataclasses.dataclass(frozen=True)
class Measured:
    """What the run's steady steps have taken on a GPU."""

    card: str
    # The median time from one optimizer step to the next.
    step_seconds: float
    # The allocator's peak in this process, warm-up included.
    peak_bytes: float

    def __str__(self) -> str:
        seconds, gib = self.step_seconds, self.peak_bytes / 2**30
        time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
        memory = f"{gib:.1f} GiB" if gib >= 1 else f"{gib * 2**10:.1f} MiB"
        return f"measured on {self.card}: {time} a step, and {memory} of memory at the peak"


@dataclasses.dataclass(frozen=True)
class Plan:
    """An immutable precision plan. Modules without an entry run in `fast`."""

    # The format that the run asked for.
    dtype: Policy
    model: ModelId
    entries: tuple[Entry, ...] = ()
    loss_scale: float | None = None
    gradient_error: float | None = None
    layers: tuple[Layer, ...] = dataclasses.field(default=(), repr=False)
    estimate: Estimate | None = None
    # What the last check had in place of a verification, or what it left out.
    unverified: str | None = None
    # Times differ between ranks and between repeats of a run, whose plans are equal all the same.
    measured: Measured | None = dataclasses.field(default=None, compare=False)
    timing: Timing | None = dataclasses.field(default=None, compare=False)
    # These three follow from this run's optimizer and learning rate, so a run from a saved plan finds them anew.
    updates: Updates | None = dataclasses.field(default=None, compare=False)
    storage: tuple[Storage, ...] = dataclasses.field(default=(), compare=False, repr=False)
    # How far the update of the weights that stay in 16 bits is from fp32's, with their extra bits.
    update_error: float | None = dataclasses.field(default=None, compare=False)
    fusions: tuple[Fusion, ...] = ()

    @property
    def fused(self) -> tuple[str, ...]:
        """The kinds of fusion that are on."""
        return tuple(fusion.kind for fusion in self.fusions if fusion.dropped is None)

    @property
    def policies(self) -> dict[str, Policy]:
        """Each entry's module and its policy."""
        return {entry.module: entry.policy for entry in self.entries}

    @property
    def fast(self) -> Policy:
        """The format of the modules without an entry: `dtype`, unless a bf16 run has gone over to fp16."""
        return fast_format(self.policies, self.dtype)

    @property
    def needs_scale(self) -> bool:
        """Whether any gradient is rounded to fp16 as it comes, so that the loss has to be scaled."""
        return Policy.FP16 in (self.dtype, *self.policies.values())

    @property
    def share_16bit(self) -> float | None:
        """The share of the FLOPs of all products that run in a 16-bit format; None before a profile."""
        if self.estimate is not None:
            return self.estimate.share_16bit
        # No pass has run under these very entries, so go by what they say.
        policies = self.policies
        total = sum(layer.flops for layer in self.layers)
        wide = sum(x.flops for x in self.layers if policies.get(x.module, self.dtype) is Policy.FP32)
        return 1 - wide / total if total else None

    def widened(self, entries: Iterable[Entry]) -> Plan:
        """This plan, with those of `entries` that are wider than what it has. An override stays."""

        def weight(entry: Entry) -> tuple[int, float]:
            # At one width, the reason with the higher peak is the one to show.
            return width(entry.policy, fast), entry.figures.get("peak", 0.0)

        fast = self.fast
        merged = {entry.module: entry for entry in self.entries}
        for entry in entries:
            old = merged.get(entry.module)
            if old is None or (old.cause != "override" and weight(entry) > weight(old)):
                merged[entry.module] = entry
        return self.with_entries(merged.values())

    def with_entries(self, entries: Iterable[Entry]) -> Plan:
        """This plan with other entries. Its estimate and times stay only if every policy does."""
        plan = dataclasses.replace(self, entries=tuple(entries))
        return (
            plan
            if plan.policies == self.policies
            else dataclasses.replace(plan, estimate=None, measured=None, timing=None)
        )

    @property
    def verdict(self) -> str | None:
        """One sentence on how the run would have gone without autoprec. None if nothing has been measured."""
        return summary.verdict(self)

    def __str__(self) -> str:
        return summary.text(self)

    @property
    def overridden(self) -> set[str]:
        """The modules whose policy the user has set, which no search may change."""
        return {entry.module for entry in self.entries if entry.cause == "override"}

    @property
    def details(self) -> str:
        """All that the summary leaves out: each entry with its reason, the fusions and the storage."""
        return summary.details(self)

    def _repr_html_(self) -> str:
        return summary.html(self)

    def to_dict(self) -> dict[str, Any]:
        """The saved form, described in docs/formats.md."""
        fields = dataclasses.asdict(self)
        layers = fields.pop("layers")
        if self.estimate is not None and self.estimate.unfused_cost is None:
            del fields["estimate"]["unfused_cost"]
        fields = {key: value for key, value in fields.items() if value not in (None, ()) or key not in _OPTIONAL}
        plain = {"version": PLAN_VERSION, **fields, "share_16bit": self.share_16bit, "layers": layers}
        result: dict[str, Any] = json.loads(json.dumps(plain))
        return result

    @classmethod
    def from_dict(cls, data: Any) -> Plan:
        """The plan whose saved form is `data`, in any version so far."""
        if not isinstance(data, dict) or "version" not in data:
            raise AutoPrecError("this is not an autoprec plan: it has no version.")
        if data["version"] not in range(1, PLAN_VERSION + 1):
            raise AutoPrecError(
                f"the plan has format version {data['version']!r}, and this autoprec reads up to version "
                f"{PLAN_VERSION}. Upgrade autoprec, or make the plan again."
            )
        if isinstance(data.get("entries"), list) and len(data["entries"]) > MAX_ENTRIES:
            raise AutoPrecError(f"the plan holds more than the limit of {MAX_ENTRIES:,} entries.")
        try:
            plan = cls(
                dtype=_policy(data["dtype"]),
                model=ModelId(**data["model"]),
                entries=tuple(_entry(entry) for entry in data["entries"]),
                loss_scale=None if data.get("loss_scale") is None else _finite(data["loss_scale"]),
                gradient_error=None if data.get("gradient_error") is None else _finite(data["gradient_error"]),
                layers=tuple(_layer(layer) for layer in data.get("layers", ())),
                estimate=_of_card(Estimate, data.get("estimate")),
                measured=_of_card(Measured, data.get("measured")),
                timing=_of_card(Timing, data.get("timing")),
                updates=_updates(data.get("updates")),
                fusions=tuple(_fusion(one) for one in data.get("fusions", ())),
                storage=tuple(_storage(one) for one in data.get("storage", ())),
                update_error=None if data.get("update_error") is None else _finite(data["update_error"]),
                unverified=None if data.get("unverified") is None else str(data["unverified"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise AutoPrecError(f"the plan is damaged: {problem}. Restore it, or make it again.") from None
        if plan.dtype not in FORMATS:
            raise AutoPrecError("the plan's dtype must be fp16, bf16 or fp32.")
        if EVERYWHERE in plan.policies and (plan.dtype, plan.fast) != (Policy.BF16, Policy.FP16):
            raise AutoPrecError(
                f"the entry for {EVERYWHERE!r} can only put a bf16 plan in fp16. For a glob, use `overrides`."
            )
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to the file `path`."""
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


def rounding_reason(error: float, of_outputs: bool = False) -> str:
    """The reason of an entry that a search has added to cure `error`."""
    size = percent(min(error, 1e6))
    effect = f"the outputs were {size} off" if of_outputs else f"the gradient error was {size}"
    return f"sensitive to rounding; {effect}"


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


def _of_card(kind: Any, data: dict[str, Any] | None) -> Any:
    if data is None:
        return None
    card, *figures = dataclasses.fields(kind)
    names = (one.name for one in figures if one.default is not None or one.name in data)
    return kind(str(data[card.name]), *(_finite(data[name]) for name in names))


def _fusion(data: dict[str, Any]) -> Fusion:
    if data["kind"] not in SPEEDUPS:
        raise ValueError(f"the fusion {data['kind']!r:.80} is not one of {', '.join(SPEEDUPS)}")
    dropped = None if data.get("dropped") is None else str(data["dropped"])
    return Fusion(data["kind"], int(_finite(data["modules"])), dropped)


def _updates(data: dict[str, Any] | None) -> Updates | None:
    if data is None:
        return None
    kept = None if data.get("kept") is None else _finite(data["kept"])
    return Updates(_policy(data["dtype"]), int(_finite(data["weights"])), kept)


def _storage(data: dict[str, Any]) -> Storage:
    elements, bits = (int(_finite(data[key])) for key in ("elements", "extra_bits"))
    weight, gradient = _policy(data["weight"]), _policy(data["gradient"])
    return Storage(str(data["name"]), elements, weight, bits, gradient, str(data["state"]), str(data["reason"]))


def _layer(data: dict[str, Any]) -> Layer:
    figures = (_finite(data[field.name]) for field in dataclasses.fields(Layer)[2:])
    return Layer(str(data["module"]), bool(data["linear"]), *figures)

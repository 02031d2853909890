"""What `autoprec doctor` found, as plain values."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import number, percent
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import FP16_MAX, Policy

DIAGNOSIS_VERSION = 3
_CARD_GIGABYTES = (16, 24, 40, 80)
# What CUDA's context and the allocator leave of a card.
_USABLE = 0.9


class Verdict(str, enum.Enum):
    """How a format fares under plain autocast, without autoprec."""

    OK = "ok"
    OVERFLOWS = "overflows"
    INEXACT = "inexact"


@dataclasses.dataclass(frozen=True)
class Finding:
    dtype: Policy
    verdict: Verdict
    # The median gradient error under plain autocast. None where the gradients are not finite.
    error: float | None
    guilty: tuple[str, ...]
    # None where no plan keeps the values finite.
    plan: Plan | None
    tolerance: float

    @property
    def fixed(self) -> bool:
        error = self.plan.gradient_error if self.plan else None
        return error is not None and error <= self.tolerance

    @property
    def explanation(self) -> str:
        if self.error is None:
            return f"Plain {self.dtype} autocast gives NaN or an overflow error, which no loss scale prevents."
        error = f"gradient error against fp32 is {percent(self.error)}"
        if self.verdict is Verdict.OVERFLOWS:
            return f"Values overflow under plain {self.dtype} autocast, and the model hides it. The {error}."
        return f"Under plain {self.dtype} autocast the {error}; the tolerance is {percent(self.tolerance)}."

    @property
    def advice(self) -> str | None:
        """The sentence that introduces the plan. None where there is nothing to change."""
        if self.plan is None:
            return "No plan that was tried keeps the values finite. Train in another format."
        if self.verdict is not Verdict.OK:
            return "This plan fixes it:" if self.fixed else "The best plan found is still above the tolerance:"
        if not self.plan.entries:
            return None
        peak = max(entry.figures.get("peak", 0.0) for entry in self.plan.entries)
        near = f"A value reaches {number(peak)} of fp16's {number(FP16_MAX)}" if peak else "Little room is left"
        return f"{near}, so other data or further training may go out of range. This plan adds a margin:"


@dataclasses.dataclass(frozen=True)
class InferenceFinding:
    """How the model runs after `.half()`, with no autocast and no autoprec."""

    # Of the outputs against fp32's. None where they are not finite.
    error: float | None
    # The share of positions with fp32's top prediction. None for a model without logits.
    same_top: float | None
    # The largest activation that fp16 would have to hold.
    peak: float
    guilty: tuple[str, ...]
    tolerance: float

    @property
    def verdict(self) -> Verdict:
        if self.error is None or self.guilty:
            return Verdict.OVERFLOWS
        return Verdict.INEXACT if self.error > self.tolerance else Verdict.OK

    @property
    def headline(self) -> str:
        return "plain fp16 inference: " + ("safe" if self.verdict is Verdict.OK else f"unsafe, {self.verdict.value}")

    @property
    def explanation(self) -> str:
        peak = f"The largest activation is {number(self.peak)}, and fp16 ends at {number(FP16_MAX)}."
        if self.error is None:
            return f"After .half() the model gives NaN or an overflow error. {peak}"
        error = f"error against fp32 is {percent(self.error)}; the tolerance is {percent(self.tolerance)}"
        return f"After .half() the outputs' {error}. {peak}"

    @property
    def advice(self) -> str | None:
        if self.guilty:
            return "`autoprec export` can write a copy that is safe. Where it cannot, call autoprec.protect(model)."
        if self.verdict is not Verdict.OK:
            return "Call autoprec.protect(model), or run the model in fp32."
        if self.peak * AutoPrecConfig().headroom > FP16_MAX:
            return "Other inputs may go out of range. `autoprec export` can write a copy with a margin."
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "safe": self.verdict is Verdict.OK,
            "verdict": self.verdict.value,
            "output_error": self.error,
            "tolerance": self.tolerance,
            "same_top_predictions": self.same_top,
            "largest_activation": self.peak,
            "guilty_modules": list(self.guilty),
        }


@dataclasses.dataclass(frozen=True)
class StorageFinding:
    """An estimate for a run with AdamW whose weights are loaded in bf16."""

    learning_rate: float
    # The share of each update that stock's weights would keep. None where only adapters train, which are fp32.
    kept: float | None
    # For weights, gradients, the optimizer's state, and the activations of one of the sample's batches.
    bytes: int
    stock_bytes: int

    @property
    def headline(self) -> str:
        return f"bf16 weights with AdamW at a learning rate of {self.learning_rate:g}"

    @property
    def lines(self) -> list[str]:
        lost = "Only adapters train, in fp32, so stock loses no update."
        if self.kept is not None:
            lost = f"Stock bf16 would keep about {self.kept:.0%} of each update. Under autoprec, small ones add up."
        return [
            lost,
            f"autoprec needs about {_gigabytes(self.bytes)}, and stock {_gigabytes(self.stock_bytes)}, for a batch "
            "like the sample's. Larger batches need more.",
            cards_for(self.bytes),
        ]

    def to_dict(self) -> dict[str, Any]:
        fits = {str(size): _fits(self.bytes, size) for size in _CARD_GIGABYTES}
        return {**dataclasses.asdict(self), "fits_gigabytes": fits}


def cards_for(needed: float) -> str:
    return (
        "Fits a card of " + ", ".join(f"{n} GB: {'yes' if _fits(needed, n) else 'no'}" for n in _CARD_GIGABYTES) + "."
    )


def _fits(needed: float, gigabytes: int) -> bool:
    return needed <= _USABLE * gigabytes * 2**30


def _gigabytes(count: float) -> str:
    return f"{max(count / 2**30, 0.1):,.1f} GB"


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    model: str
    # What was measured, as in "3 batches of built-in text".
    sample: str
    device: str
    findings: tuple[Finding, ...]
    # None where it could not be measured.
    inference: InferenceFinding | None
    storage: StorageFinding | None = None

    @property
    def conditions(self) -> str:
        return f"Measured against fp32 on {self.sample}, on {self.device}."

    def to_dict(self) -> dict[str, Any]:
        """The form that `--json` prints, described in docs/formats.md."""
        formats: dict[str, Any] = {
            finding.dtype.value: {
                "gradient_error": finding.error,
                "tolerance": finding.tolerance,
                "guilty_modules": list(finding.guilty),
                "plan_within_tolerance": finding.fixed,
                # The ranges of every layer would bury the rest. A saved plan has them.
                "plan": finding.plan and {**finding.plan.to_dict(), "layers": []},
            }
            for finding in self.findings
        }
        return {
            "version": DIAGNOSIS_VERSION,
            "model": self.model,
            "sample": self.sample,
            "device": self.device,
            "verdicts": {finding.dtype.value: finding.verdict.value for finding in self.findings},
            "formats": formats,
            "fp16_inference": self.inference and self.inference.to_dict(),
            "bf16_weights": self.storage and self.storage.to_dict(),
        }

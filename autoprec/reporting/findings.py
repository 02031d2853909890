"""What `autoprec doctor` found, as plain values."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from autoprec.planning.plan import Plan, number, percent
from autoprec.planning.policy import FP16_MAX, Policy

DIAGNOSIS_VERSION = 1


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
class Diagnosis:
    model: str
    # What was measured, as in "3 batches of built-in text".
    sample: str
    device: str
    findings: tuple[Finding, ...]

    @property
    def conditions(self) -> str:
        return f"Measured against fp32 on {self.sample}, on {self.device}."

    def to_dict(self) -> dict[str, Any]:
        """The form that `--json` prints, described in docs/doctor-and-report.md."""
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
        }

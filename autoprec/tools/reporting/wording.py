"""The words that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable

from autoprec.core.figures import number, percent
from autoprec.core.plan.names import abbreviate
from autoprec.core.plan.plan import Plan
from autoprec.tools.reporting.history import History

_TALLIES = {"skip": "skipped", "fp32_step": "redone in fp32", "plan_change": "widened the plan"}


def printable(text: object) -> str:
    """Control characters spelt out, so that a name cannot move the cursor or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def module_name(name: str) -> str:
    return name or "(the model)"


def abbreviated(names: Iterable[str], limit: int) -> list[str]:
    """Alike names as one each, and at most `limit` lines."""
    return shortened(abbreviate(names), limit, "groups of modules")


def shortened(lines: list[str], limit: int, what: str) -> list[str]:
    return lines if len(lines) <= limit else [*lines[: limit - 1], f"and {len(lines) - limit + 1:,} more {what}"]


def run_facts(history: History) -> dict[str, str]:
    """The figures that sum up a run."""
    facts = {}
    if history.points:
        tallies = {what: history.steps_with(kind) for kind, what in _TALLIES.items()}
        troubles = ", ".join(f"{steps:,} {what}" for what, steps in tallies.items() if steps)
        facts["steps"] = f"{history.points[-1].step:,} ({troubles or 'none skipped'})"
    if losses := [point.loss for point in history.points if point.loss is not None]:
        facts["loss"] = f"{losses[0]:.4g} at first, {losses[-1]:.4g} at last"
    scales = [point.loss_scale for point in history.points if point.loss_scale]
    # A bf16 or fp32 run records a scale of 1.
    if set(scales) - {1.0}:
        moved = f" (from {number(min(scales))} to {number(max(scales))})" if len(set(scales)) > 1 else ""
        facts["loss scale"] = number(scales[-1]) + moved
    if errors := [error for _, error in history.errors()]:
        facts["gradient error"] = f"{percent(errors[-1])} at the last check, {percent(max(errors))} at worst"
    if errors := [event.error for event in history.events if event.kind == "update" and event.error is not None]:
        facts["update error"] = f"{percent(errors[-1])} at the last check"
    if history.plan is not None:
        facts |= range_facts(history.plan)
    return facts


def range_facts(plan: Plan) -> dict[str, str]:
    if not plan.layers:
        return {}
    top = max(plan.layers, key=lambda layer: layer.activation_peak)
    return {"largest activation": f"{number(top.activation_peak)} in {module_name(top.module)}"}

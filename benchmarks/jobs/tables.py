"""The runs' results as Markdown tables, each beside the fp32 run and the stock run that took the same batches."""

from __future__ import annotations

import math
import statistics
from typing import Any

from scipy.stats import theilslopes

from benchmarks.jobs.definitions import FIRST_STEPS, JOBS, METHODS, ROWS
from benchmarks.output import markdown

Result = dict[str, Any]
Step = dict[str, float]
_CLOCKS = {"cpu": "CPU time", "wall": "wall time"}
_NAMES = ["Job", "Rows, seed", "Method"]
_LOSSES = {
    "before": "Before",
    "live": "Live",
    "saved": "Saved",
    "saved_in_bf16": "Saved, run in bf16",
    "merged": "Merged",
}
_GAINS = ["Saved / fp32's gain", "Merged / adapter's gain", "Steps lost"]
_TIMES = ["Steady step (s)", "/ stock", "Warm-up (s)", "In stock's steps", "Whole run / stock"]
_OTHERS = ["Peak (MiB)", "/ stock", "Work in 16 bits", "Plan entries"]


def tables(results: list[Result]) -> str:
    losses, costs = [], []
    for one in sorted(results, key=_order):
        peers = {other["method"]: other for other in results if _batches(other) == _batches(one)}
        names = [one["name"], f"{one['rows']}, {one['seed']}", one["method"]]
        losses.append([*names, *_losses(one, peers.get("fp32"))])
        costs.append([*names, *_times(one, peers.get("stock")), *_others(one, peers.get("stock"))])
    machines = sorted({f"{one['machine']}; {_CLOCKS[_clock(one)]}.\n" for one in results})
    return "\n".join(
        [
            *machines,
            "## Held-out loss\n",
            markdown([*_NAMES, *_LOSSES.values(), *_GAINS], losses, words=len(_NAMES)),
            "## Time and memory\n",
            markdown([*_NAMES, *_TIMES, *_OTHERS], costs, words=len(_NAMES)),
        ]
    )


def warm_up(steps: list[Step], clock: str) -> float:
    """The time of the first steps, beyond what steady steps with as many tokens would take."""
    steady = _steady(steps)
    tokens, times = [step["tokens"] for step in steady], [step[clock] for step in steady]
    # Medians, so that a steady step with a check or a disturbance does not tilt the line.
    slope = max(float(theilslopes(times, tokens)[0]), 0.0) if len(set(tokens)) > 1 else 0.0
    fixed = statistics.median(time - slope * count for time, count in zip(times, tokens, strict=True))
    return sum(step[clock] - fixed - slope * step["tokens"] for step in steps[: -len(steady)])


def _steady(steps: list[Step]) -> list[Step]:
    return steps[min(FIRST_STEPS, len(steps) // 2) :]


def _clock(one: Result) -> str:
    # On one thread, CPU time is the wall time less the waits for a core.
    return "cpu" if one["device"] == "cpu" else "wall"


def _order(one: Result) -> tuple[int, int, int, int]:
    return list(JOBS).index(one["name"]), ROWS.index(one["rows"]), one["seed"], METHODS.index(one["method"])


def _batches(one: Result) -> list[Any]:
    """What two runs must share to be compared."""
    return [one[key] for key in ("name", "rows", "seed", "settings", "device")]


def _losses(one: Result, fp32: Result | None) -> list[str]:
    saved = _share_of_gain(one["before"], one["saved"], fp32["saved"]) if fp32 else None
    merged = _share_of_gain(one["before"], one["merged"], one["saved"]) if "merged" in one else None
    losses = [_cell(one.get(key), ".4f") for key in _LOSSES]
    return [*losses, _cell(saved, ".1%"), _cell(merged, ".1%"), str(one["lost_steps"])]


def _share_of_gain(before: float, after: float | str, target: float | str) -> float | None:
    gain = before - float(target)
    return (before - float(after)) / gain if gain > 0 else None


def _times(one: Result, stock: Result | None) -> list[str]:
    clock = _clock(one)

    def steady(result: Result) -> list[float]:
        return [step[clock] for step in _steady(result["steps"])]

    def whole(result: Result) -> float:
        return sum(step[clock] for step in result["steps"])

    step, extra = f"{statistics.median(steady(one)):.3f}", warm_up(one["steps"], clock)
    if not stock:
        return [step, "", f"{extra:.1f}", "", ""]
    # Step by step, since the two runs had the same batch in each.
    ratio = statistics.median(own / other for own, other in zip(steady(one), steady(stock), strict=True))
    in_steps = extra / statistics.median(steady(stock))
    return [step, f"{ratio:.2f}", f"{extra:.1f}", f"{in_steps:.1f}", f"{whole(one) / whole(stock):.2f}"]


def _others(one: Result, stock: Result | None) -> list[str]:
    peak = one["peak_bytes"]
    ratio = peak / stock["peak_bytes"] if peak and stock and stock["peak_bytes"] else None
    plan = [_cell(one.get("share_16bit"), ".0%"), _cell(one.get("plan_entries"), ".0f")]
    return [_cell(peak and peak / 2**20, ",.0f"), _cell(ratio, ".2f"), *plan]


def _cell(value: float | str | None, form: str) -> str:
    """A result's file holds what is not finite as text."""
    if value is None:
        return ""
    return format(float(value), form) if math.isfinite(float(value)) else "NaN"

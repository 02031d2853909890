"""The benchmark's results as the sections of docs/benchmarks.md show them."""

from __future__ import annotations

from typing import Any

from benchmarks import host
from benchmarks.output import markdown, percent
from benchmarks.speed import CARDS

Comparison = dict[str, Any]


def tables(results: dict[str, Any]) -> str:
    sections = [f"{results['machine']}.\n"]
    if main := [one for part in ("pretrained", "long", "random") for one in results.get(part, ())]:
        sections += ["## Accuracy\n", _accuracy(main), "## Estimated speed\n", _speed(main, results["device"])]
        sections += ["## Memory and warm-up\n", _memory(main)]
    if "host" in results:
        sections.append(host.sentence(results["host"]) + "\n")
    for comparison in results.get("methods", ()):
        sections += ["## Other remedies\n", _methods(comparison)]
    if "growth" in results:
        sections += ["## Warm-up as a model grows\n", _growth(results["growth"])]
    return "\n".join(sections)


def _accuracy(comparisons: list[Comparison]) -> str:
    rows = []
    for one in comparisons:
        found, own = one["methods"], one["methods"]["autoprec"]
        stocks = [
            percent(found[name]["gradient_error"]) if name in found else "" for name in ("stock fp16", "stock bf16")
        ]
        error = percent(own["gradient_error"])
        share = f"{own['estimate']['share_in_16_bits']:.0%} ({own['share_in_the_plan']:.0%})"
        rows.append([one["workload"], *stocks, error, percent(max(own["errors"])), share])
    errors = ["Gradient error: stock fp16", "Stock bf16", "autoprec", "Its worst batch"]
    return markdown(["Workload", *errors, "Products in 16 bits (the plan's figure)"], rows)


def _speed(comparisons: list[Comparison], device: str) -> str:
    # A CPU's step time says little about a GPU's.
    measured = ["Measured"] * (device == "cuda")
    rows = []
    for one in comparisons:
        own = one["methods"]["autoprec"]
        estimates = [own["estimate"][card.name] for card in CARDS]
        ratios = [*estimates, own["cost_in_the_plan"], *[own["time_over_stock"]] * len(measured)]
        rows.append([one["workload"], *(f"{ratio:.2f}" for ratio in ratios)])
    first, *others = (card.name for card in CARDS)
    return markdown(["Workload", f"Step / stock: {first}, estimated", *others, "The plan's figure", *measured], rows)


def _memory(comparisons: list[Comparison]) -> str:
    rows = []
    for one in comparisons:
        stock, own = one["methods"][f"stock {one['dtype']}"], one["methods"]["autoprec"]
        peak = f"{own['peak_bytes'] / stock['peak_bytes']:.2f}" if "peak_bytes" in own else ""
        rows.append([one["workload"], f"{own['estimate']['saved']:.2f}", peak, f"{own['warm_up_in_fp32_steps']:.0f}"])
    return markdown(["Workload", "Saved activations / stock", "Peak / stock", "Warm-up (fp32 steps)"], rows)


def _methods(comparison: Comparison) -> str:
    rows = [
        [name, percent(row["gradient_error"]), f"{row['peak_bytes'] / 2**20:,.0f}", f"{row['host_syncs']:,}"]
        for name, row in comparison["methods"].items()
    ]
    return markdown([comparison["workload"], "Gradient error", "Peak (MiB)", "Syncs"], rows)


def _growth(comparisons: list[Comparison]) -> str:
    rows = []
    for one in comparisons:
        own = one["methods"]["autoprec"]
        peak = own["warm_up_peak_bytes"] / own["peak_bytes"]
        rows.append([one["workload"], f"{own['warm_up_in_fp32_steps']:.0f}", f"{peak:.2f}"])
    return markdown(["Workload", "Warm-up (fp32 steps)", "Its peak / a steady step's"], rows)

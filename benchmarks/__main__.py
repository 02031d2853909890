"""Compares autoprec with the stock stack, and writes results.json, table.md and loss.png."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import math
import platform
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks import curves
from benchmarks.compare import WARMUP, compare
from benchmarks.methods import NAMES
from benchmarks.workloads import RANDOM, SAMPLE, Workload, filling_a_gpu, read_pairs

PRETRAINED = [
    Workload("google/flan-t5-small"),
    Workload("google/flan-t5-base"),
]
# These are there for their gradient error, and run beside fp32 and their own stock format only.
FURTHER = [
    Workload("EleutherAI/pythia-160m", length=64),
    Workload("EleutherAI/pythia-160m", dtype="bf16", length=64),
    Workload("EleutherAI/pythia-160m", dtype="bf16", tolerance=0.1, length=64),
    Workload("google-t5/t5-small"),
    Workload("google-t5/t5-base"),
    Workload("HuggingFaceTB/SmolLM2-135M-Instruct", length=64),
]
PARTS = ("random", "growth", "pretrained", "curve")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a data file (default: the bundled sample)")
    parser.add_argument("--columns", nargs=2, default=["text", "summary"], metavar=("INPUT", "TARGET"))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--no-download", action="store_true", help="only models from configs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="only workloads whose name holds this text")
    parser.add_argument("--methods", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--rounds", type=int, default=3, help="timed steps per method; quick workloads get 4 times as many"
    )
    parser.add_argument("--steps", type=int, default=100, help="steps of the loss curve")
    options = parser.parse_args()
    logging.getLogger("autoprec").setLevel(logging.WARNING)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = [part for part in options.parts if part in PARTS[:2] or not options.no_download]
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": _machine(device), "workloads": []}

    def save() -> None:
        # JSON has no infinity and no NaN.
        plain = json.loads(json.dumps(results), parse_constant=str)
        (options.out / "results.json").write_text(json.dumps(plain, indent=1))
        (options.out / "table.md").write_text(table(results))

    for workload, names, rounds in _schedule(parts, options.methods, options.rounds, device):
        if options.only in str(workload):
            print(f"running {workload}", flush=True)
            batches = workload.batches(WARMUP + rounds, options.data, options.columns, device)
            results["workloads"].append(compare(workload, batches, names, device))
            save()
    if "curve" in parts:
        name, pairs = PRETRAINED[0].model, read_pairs(options.data, options.columns)
        results["curve"] = curves.fine_tune(name, pairs, options.steps, length=128)
        curves.draw(results["curve"], f"{name}, {options.steps} steps", options.out / "loss.png")
        save()
    print(table(results))


def _schedule(parts: list[str], names: list[str], rounds: int, device: str) -> list[tuple[Workload, list[str], int]]:
    schedule = []
    if "random" in parts:
        for weights, dtype in (("fp32", "fp16"), ("fp32", "bf16"), ("fp16", "fp16"), ("4bit", "fp16")):
            workload = filling_a_gpu(weights) if device == "cuda" else Workload(RANDOM, weights, length=128, width=512)
            schedule.append((dataclasses.replace(workload, dtype=dtype), names, 4 * rounds))
    if "growth" in parts:
        small = Workload(RANDOM, rows=2, length=64)
        sizes = (small, dataclasses.replace(small, layers=40), dataclasses.replace(small, length=640))
        schedule += [(workload, ["autoprec"], rounds) for workload in sizes]
    if "pretrained" in parts:
        schedule += [(workload, names, rounds) for workload in PRETRAINED]
        schedule += [(workload, [f"stock {workload.dtype}", "autoprec"], 4 * rounds) for workload in FURTHER]
    return schedule


def _machine(device: str) -> str:
    versions = f"torch {torch.__version__}, transformers {tf.__version__}"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}"
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    emulated = "fp16 is" if native else "fp16 and bf16 are"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s); {versions}"
    return f"{cpu}. Here {emulated} emulated: those times show overhead, and say nothing of a GPU's speed"


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['machine']}.",
        "",
        "| Workload | Method | Step (s) | Peak (MiB) | Syncs | Gradient error | fp16 / bf16 / fp32 FLOPs (%) |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    overheads = [
        "",
        "| Workload | Step / stock | Warm-up (s) | Warm-up (fp32 steps) | Warm-up peak / steady |",
        "|---|--:|--:|--:|--:|",
    ]
    for workload in results["workloads"]:
        label = f"{workload['workload']}, batch {workload['batch'][0]}x{workload['batch'][1]}"
        for index, (name, row) in enumerate(workload["methods"].items()):
            error = f"{row['gradient_error']:,.1%}" if math.isfinite(float(row["gradient_error"])) else "NaN"
            shares = " / ".join(f"{100 * share:.0f}" for share in row["flops"].values())
            figures = f"{row['step_seconds']:.3f} | {row['peak_bytes'] / 2**20:,.0f} | {row['host_syncs']}"
            lines.append(f"| {'' if index else label} | {name} | {figures} | {error} | {shares} |")
        if own := workload["methods"].get("autoprec"):
            ratio = f"{own['time_over_stock']:.3f}" if "time_over_stock" in own else ""
            peak = f"{own['warm_up_peak_bytes'] / own['peak_bytes']:.2f}" if "warm_up_peak_bytes" in own else ""
            warm_up = f"{own['warm_up_seconds']:.1f} | {own['warm_up_in_fp32_steps']:.1f}"
            overheads.append(f"| {label} | {ratio} | {warm_up} | {peak} |")
    lines += overheads
    if "curve" in results:
        lines += ["", "| Run | Eval loss before | Eval loss after | Lost steps |", "|---|--:|--:|--:|"]
        for name, row in results["curve"].items():
            losses = " | ".join(f"{float(row[key]):.4f}" for key in ("eval_loss_before", "eval_loss"))
            lines.append(f"| {name} | {losses} | {row['lost_steps']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()

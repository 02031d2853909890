"""Compares autoprec with the stock stack, and writes results.json and the tables of docs/benchmarks.md."""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import output
from benchmarks.compare import compare
from benchmarks.host import host_time
from benchmarks.methods import NAMES, WARMUP
from benchmarks.speed import LONG, WORKLOADS
from benchmarks.tables import tables
from benchmarks.workloads import RANDOM, SAMPLE, Workload

_SMALL = Workload(RANDOM, rows=2, length=64)
_PYTHIA = [WORKLOADS["pythia"], WORKLOADS["pythia-bf16"]]
COMPARISONS = {
    "pretrained": [WORKLOADS["t5-small"], WORKLOADS["t5-base"], *_PYTHIA, WORKLOADS["smollm2"]],
    "random": [WORKLOADS["lora"], WORKLOADS["mixtral"], WORKLOADS["phimoe"]],
    "methods": [Workload(RANDOM, "4bit", length=128, width=512)],
    "growth": [_SMALL, replace(_SMALL, layers=40), replace(_SMALL, length=640)],
    "long": [replace(workload, rows=1, length=LONG) for workload in _PYTHIA],
}
PARTS = (*COMPARISONS, "host")
WITHOUT_DOWNLOAD = ("random", "methods", "growth", "host")
DEFAULT = ("pretrained", "long", *WITHOUT_DOWNLOAD)


def main() -> None:
    options = _options()
    device = output.start(options.out)
    parts = [part for part in PARTS if part in options.parts and (part in WITHOUT_DOWNLOAD or not options.no_download)]
    results: dict[str, Any] = {"machine": output.machine(device), "device": device}
    start = time.monotonic()

    def begin(name: object) -> None:
        output.save(results, tables(results), options.out / "results")
        print(f"{(time.monotonic() - start) / 60:4.1f} min: {name}", flush=True)

    for part in parts:
        for workload in COMPARISONS.get(part, ()):
            if options.only in str(workload):
                begin(workload)
                results.setdefault(part, []).append(_compared(part, workload, options, device))
    if "host" in parts:
        begin("host time")
        results["host"] = host_time(device, 30 * options.rounds)
    begin(f"done\n\n{tables(results)}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a data file (default: the bundled sample)")
    parser.add_argument("--columns", nargs=2, default=["text", "summary"], metavar=("INPUT", "TARGET"))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--no-download", action="store_true", help="only models from configs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=DEFAULT, help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument("--only", default="", help="only workloads whose name holds this text")
    parser.add_argument("--methods", nargs="+", choices=NAMES, help="beside fp32, stock and autoprec, in every part")
    parser.add_argument("--rounds", type=int, default=2, help="batches after warm-up; long rows get half as many")
    return parser.parse_args()


def _compared(part: str, workload: Workload, options: argparse.Namespace, device: str) -> dict[str, Any]:
    rounds = max(1, options.rounds // 2) if part == "long" else options.rounds
    batches = workload.batches(WARMUP + rounds, options.data, options.columns, device)
    # bf16 is what a user with a newer card would choose for a model that fp16 cannot hold.
    usual = NAMES if part == "methods" else ["stock bf16"] if "flan" in workload.model else []
    return compare(workload, batches, options.methods or usual, device)


if __name__ == "__main__":
    main()

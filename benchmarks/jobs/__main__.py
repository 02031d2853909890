"""Runs real fine-tunes in fp32, in stock 16 bits and under autoprec, and prints what each saved and what it cost.

Each run's result is a JSON file in --out. Runs that have one are skipped, and the tables show all that are there.
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import output
from benchmarks.jobs import scoring, training
from benchmarks.jobs.definitions import JOBS, METHODS, ROWS, Run
from benchmarks.jobs.meters import ResidentPeak
from benchmarks.jobs.rows import FILES
from benchmarks.jobs.tables import tables

_SAMPLES = Path(__file__).parents[2] / "recipes" / "samples"
# The fields of a job that an option of the same name replaces.
_CHANGEABLE = ("model", "steps", "batch_size", "length", "held_out", "lora_dropout", "compile")


def main() -> None:
    options = _options()
    device = output.start(options.out)
    _set_environment(device)
    runs = [run for run in _runs(options, device) if options.again or not _is_done(run, options.out)]
    failed = []
    for number, run in enumerate(runs, 1):
        print(f"{number} of {len(runs)}: {run}", file=sys.stderr, flush=True)
        try:
            _perform(run, options.out, memory=not options.no_memory)
        except Exception:
            # One run's failure should not cost the others.
            traceback.print_exc()
            failed.append(str(run))
    print(tables([json.loads(path.read_text()) for path in options.out.glob("*_*_*_*.json")]))
    if failed:
        sys.exit(f"These runs failed: {', '.join(failed)}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add, files = parser.add_argument, ", ".join(FILES.values())
    add("--data", type=Path, default=_SAMPLES, help=f"a folder with {files} (default: the bundled samples)")
    add("--out", type=Path, default=Path("runs/jobs"))
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--seeds", nargs="+", type=int, default=[0, 1], help="even ones take plain rows, and odd ones chat rows")
    add("--all-pairs", action="store_true", help="run each seed with each kind of --rows")
    add("--again", action="store_true", help="also repeat the runs that have a result")
    add("--no-memory", action="store_true", help="on a CPU, do not repeat the first steps for their peak memory")
    add("--model", help="a Hub name or a folder, in place of each chosen job's model")
    add("--steps", type=_positive)
    add("--batch-size", type=_positive)
    add("--length", type=_positive, help="the most tokens in a row")
    add("--held-out", type=_positive, help="rows to score, up to half of the file")
    add("--lora-dropout", type=float)
    add("--compile", action="store_const", const=True, help="give autoprec `compile: true`")
    options = parser.parse_args()
    for name in options.jobs:
        if not (path := options.data / FILES[JOBS[name].trainer]).is_file():
            parser.error(f"the job {name} needs {path}")
    if not _pairs(options):
        parser.error("even seeds take plain rows and odd seeds chat rows, which leaves no run: add --all-pairs")
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _set_environment(device: str) -> None:
    """For the processes of the runs."""
    # TRL sends telemetry.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("AUTOPREC_CONFIG", None)
    if device == "cpu":
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    else:
        # With several GPUs in sight, Trainer would use all, and TRL would refuse to start.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def _pairs(options: argparse.Namespace) -> list[tuple[str, int]]:
    pairs = itertools.product(options.rows, options.seeds)
    return [(rows, seed) for rows, seed in pairs if options.all_pairs or rows == ROWS[seed % 2]]


def _runs(options: argparse.Namespace, device: str) -> list[Run]:
    changes = {key: value for key in _CHANGEABLE if (value := getattr(options, key)) is not None}
    return [
        Run(name, dataclasses.replace(JOBS[name], **changes), rows, seed, method, options.data, device)
        for name, (rows, seed), method in itertools.product(options.jobs, _pairs(options), options.methods)
    ]


def _identity(run: Run) -> dict[str, Any]:
    data = hashlib.sha256((run.data / FILES[run.job.trainer]).read_bytes()).hexdigest()[:16]
    names = {key: getattr(run, key) for key in ("name", "rows", "seed", "method", "device")}
    return {**names, "settings": {**dataclasses.asdict(run.job), "data": data}}


def _is_done(run: Run, out: Path) -> bool:
    if not (path := out / f"{run}.json").exists():
        return False
    result = json.loads(path.read_text())
    if any(result[key] != value for key, value in _identity(run).items()):
        sys.exit(f"{path} is from other settings, data or another device. Choose another --out, or pass --again.")
    return True


def _perform(run: Run, out: Path, memory: bool) -> None:
    start, result = time.monotonic(), _identity(run)
    with tempfile.TemporaryDirectory() as folder:
        result |= _in_new_process(training.train, run, Path(folder))
        result |= _in_new_process(scoring.score, run, Path(folder), out / "untrained")
        if run.device == "cpu" and ResidentPeak.available and memory:
            result |= _in_new_process(training.resident_peak, run, Path(folder) / "again")
    result["seconds"] = time.monotonic() - start
    # JSON has no infinity and no NaN.
    plain = json.loads(json.dumps(result), parse_constant=str)
    (out / f"{run}.json").write_text(json.dumps(plain, indent=1))


def _in_new_process(function: Callable[..., dict[str, Any]], run: Run, *args: Any) -> dict[str, Any]:
    # The imports take as long as several steps, so processes are forked from one that has done nothing else.
    # CUDA does not survive a fork.
    if run.device == "cpu" and sys.platform == "linux":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([training.__name__, scoring.__name__])
    else:
        context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, run, *args).result()


if __name__ == "__main__":
    main()

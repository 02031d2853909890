"""`autoprec export` on every text architecture, with an outlier planted in its residual stream."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import io
import itertools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers as tf
from torch import nn

from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.tools.export.exporter import export_model
from autoprec.tools.export.folding import Refusal
from autoprec.tools.export.job import run_export
from benchmarks.architectures import TINY, build, plant
from benchmarks.workloads import Batch

TOLERANCE = 0.02
PEAK = 2e5
TEXT = [name for name, found in TINY.items() if found.family not in ("vision", "audio", "vision-language")]
PRETRAINED = ("google/flan-t5-small", "google/flan-t5-base")
RESIDUAL = ("one channel", "whole layer")
VARIANTS = (*RESIDUAL, "anywhere")


@dataclasses.dataclass(frozen=True)
class Result:
    architecture: str
    variant: str
    stock_error: float
    error: float | None
    """Of the exported folder in fp16. None if the export was refused."""
    refusal: str = ""
    reported: float | None = None
    """Export's own error on shuffled tokens."""

    @property
    def passed(self) -> bool:
        return self.error is None or self.error <= TOLERANCE


def batches(name: str, number: int, seed: int) -> list[Batch]:
    generator = torch.Generator().manual_seed(seed)
    made = [TINY[name].batch(generator) for _ in range(number)]
    decoder = TINY[name].family == "encoder-decoder"
    for batch in made:
        del batch["labels"]
        batch |= {"decoder_input_ids": batch["input_ids"].flip(0)} if decoder else {}
    return made


def plant_in_stream(model: nn.Module, batch: Batch, one_channel: bool) -> str:
    """Make the first block add 200,000 to the residual stream, in one channel or in all, and name the weight.

    That is the norm after the feed-forward layer if there is one, and otherwise the last matrix that can do it.
    """
    blocks = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    for name, weight, dim, offset in _writers(blocks[0], model.config.hidden_size):
        saved = weight.detach().clone()
        part = weight.data.narrow(dim, 5, 1) if one_channel else weight.data
        for _ in range(4):
            part.add_(offset).mul_(PEAK / _stream_peak(model, blocks[0], batch)).sub_(offset)
        if math.isclose(_stream_peak(model, blocks[0], batch), PEAK, rel_tol=0.1):
            return name
        weight.data.copy_(saved)
    raise ValueError("no weight of the first block writes to the stream")


def _writers(block: nn.Module, width: int) -> Iterator[tuple[str, nn.Parameter, int, float]]:
    for name, weight in reversed(list(block.named_parameters())):
        if weight.dim() == 1 and name.endswith("weight") and "post_f" in name:
            yield name, weight, 0, float(not weight.any())
    for name, weight in reversed(list(block.named_parameters())):
        if weight.dim() > 1 and "bias" not in name:
            yield from ((name, weight, dim, 0.0) for dim in (-2, -1) if weight.shape[dim] == width)


def _stream_peak(model: nn.Module, block: nn.Module, batch: Batch) -> float:
    """The largest value that the block returns or gives to a norm."""
    peaks = []

    def note(value: object) -> None:
        peaks.append(float((value[0] if isinstance(value, tuple | list) else value).abs().max()))

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        hooks.enter_context(block.register_forward_hook(lambda _, args, output: note(output)))
        for norm in block.modules():
            if "LayerNorm" in type(norm).__name__:
                hooks.enter_context(norm.register_forward_pre_hook(lambda _, args: note(args)))
        model(**batch)
    return max(peaks)


def half_error(half: nn.Module, original: nn.Module, inputs: Sequence[Batch]) -> float:
    """The distance of all logits from fp32's, as a share of their length."""
    with torch.no_grad(), rehearsal("cpu", torch.float16):
        found, exact = (torch.cat([model(**batch).logits.double() for batch in inputs]) for model in (half, original))
    return float(((found - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf))


def run(name: str, variant: str) -> Result:
    """The error is measured apart from export's own check, on batches that neither half of it has seen."""
    model = build(name, "sdpa") or build(name, "eager")
    seen, unseen, fresh = (batches(name, 3, seed) for seed in range(3))
    if variant == "anywhere":
        plant(model, TINY[name].batch(torch.Generator().manual_seed(0)))
    else:
        plant_in_stream(model, seen[0], variant == "one channel")
    stock = half_error(copy.deepcopy(model).half(), model, fresh)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            outcome = export_model(lambda: copy.deepcopy(model), seen, unseen, Path(folder))
        except Refusal as refusal:
            return Result(name, variant, stock, None, str(refusal).rpartition("\nNothing")[0])
        error = half_error(type(model).from_pretrained(folder).half(), model, fresh)
    return Result(name, variant, stock, error, reported=outcome.stress and outcome.stress.error)


def table(results: Sequence[Result]) -> str:
    def cell(result: Result) -> str:
        stock = "NaN" if result.stock_error == math.inf else f"{result.stock_error:.1%}"
        exported = "refused" if result.error is None else f"{result.error:.2%}"
        rare = f" ({result.reported:.1%})" if (result.reported or 0) > TOLERANCE else ""
        return f"{stock} → {exported}{rare}" + " **miss**" * (not result.passed)

    names = list(dict.fromkeys(result.architecture for result in results))
    lines = [f"| Architecture | {' | '.join(VARIANTS)} |", "|---" * (len(VARIANTS) + 1) + "|"]
    lines += [f"| {name} | {' | '.join(cell(r) for r in results if r.architecture == name)} |" for name in names]
    counts = (sum(r.variant == variant and r.error is not None for r in results) for variant in VARIANTS)
    return "\n".join([*lines, f"| Exported | {' | '.join(f'{number} of {len(names)}' for number in counts)} |"])


def pretrained(name: str, rows: int = 10) -> list[dict[str, float]]:
    """The figures of a seq2seq model as published and as exported, from a process without autoprec."""
    with tempfile.TemporaryDirectory() as folder:
        print(run_export(name, Path(folder), None, overwrite=False, seconds=60), file=sys.stderr)
        command = [sys.executable, "-m", "benchmarks.plain_half", str(rows), name, folder]
        printed = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in printed.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep --export", description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures to run (default: all that read text alone)")
    parser.add_argument("--pretrained", action="store_true", help="add flan-t5-small and flan-t5-base")
    options = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    results = []
    for name, variant in itertools.product(options.names or TEXT, VARIANTS):
        results.append(run(name, variant))
        print(results[-1], file=sys.stderr, flush=True)
    print(table(results), flush=True)
    passed = all(result.passed for result in results)
    for variant in () if options.names else RESIDUAL:
        passed = passed and sum(r.variant == variant and r.error is not None for r in results) >= 0.75 * len(TEXT)
    for name in PRETRAINED if options.pretrained else ():
        published, exported = pretrained(name)
        for label, found in (("as published", published), ("exported", exported)):
            print(f"{name}, {label}: {found['error']:.2%} off, same top token at {found['same_top']:.1%}", end="")
            print(f" of {found['tokens']} places", flush=True)
        passed = passed and exported["error"] <= 0.01 and exported["same_top"] >= 0.99
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

"""Every architecture, healthy and with a planted outlier, in stock fp16 and under autoprec."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import json
import logging
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import transformers as tf
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from autoprec import AutoPrec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks import diffusion
from benchmarks.architectures import PRETRAINED, TINY, Architecture, build, is_product, plant
from benchmarks.diffusion import DIFFUSION
from benchmarks.instruments import gradient_error, gradients
from benchmarks.workloads import Batch

TOLERANCE = 0.05
# Three of them are warm-up, and the others are batches that the plan has not seen.
STEPS = 5
VARIANTS = ("healthy", "planted", "planted, fp16 + LoRA")
PRETRAINED_VARIANTS = ("healthy", "planted", "planted outside attention")
_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Result:
    architecture: str
    attention: str
    variant: str
    stock_error: float
    error: float
    median_error: float
    lost_steps: int
    entries: int
    share_16bit: float

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE and not self.lost_steps


def run(name: str, attention: str, variant: str, device: str = "cpu") -> Result | None:
    """None if the architecture does not offer this attention. Both errors are those of the worst step."""
    generator, make = torch.Generator().manual_seed(0), {**TINY, **DIFFUSION, **PRETRAINED}[name].batch
    batches = [{key: value.to(device) for key, value in make(generator).items()} for _ in range(STEPS)]
    model = _model(name, attention, variant, batches[0], device)
    if model is None:
        return None
    exact_model, stock_model, stock = copy.deepcopy(model).float(), copy.deepcopy(model), 0.0
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    trained = model.denoiser if isinstance(model, diffusion.DiffusionStep) else model
    config = {"dtype": "fp16", "tolerance": TOLERANCE, "warmup_steps": 3}
    engine, errors, lost = AutoPrec(trained, optimizer, config), [], 0
    for batch in batches:
        engine.backward(lambda batch=batch: model(**batch).loss)
        exact = _exact(exact_model, batch)
        errors.append(gradient_error(gradients(model), exact))
        if stock < math.inf:
            stock = max(stock, _stock_error(stock_model, batch, exact))
        lost += not engine.step()
    plan = engine.plan
    figures = (stock, max(errors), statistics.median(errors), lost, len(plan.entries), plan.share_16bit or 0.0)
    return Result(name, attention, variant, *figures)


def _model(name: str, attention: str, variant: str, batch: Batch, device: str) -> nn.Module | None:
    if name in DIFFUSION:
        return diffusion.build(name, variant, batch) if attention == "sdpa" else None
    model = build(name, attention)
    if model is None:
        return None
    model.to(device)
    if variant != "healthy":
        plant(model, batch, in_attention="outside" not in variant)
    return _fp16_with_lora(model) if "LoRA" in variant else model


def _fp16_with_lora(model: nn.Module) -> nn.Module:
    # A weight that fp16 cannot hold is another failure, which autoprec refuses by name.
    for weight in model.parameters():
        weight.data.clamp_(-6e4, 6e4)
    layers = [name for name, m in model.named_modules() if is_product(m)]
    # PEFT refuses layers whose weights a parent reads directly, and cannot wrap grouped convolutions.
    skipped = ("lm_head", "proj_out", "decoder", "out_proj", "dt_proj", "dwconv", "projection")
    targets = [name for name in layers if not name.endswith(skipped)]
    model = inject_adapter_in_model(LoraConfig(r=4, target_modules=targets), model.half())
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = weight.data.float().normal_(std=0.02) if "lora_B" in name else weight.data.float()
    return model.eval()


def _exact(model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
    model.zero_grad()
    model(**batch).loss.backward()
    return gradients(model)


def _stock_error(model: nn.Module, batch: Batch, exact: dict[str, torch.Tensor]) -> float:
    """The lower of the errors at two loss scales, so that a poor scale is not held against stock."""
    device, errors = next(model.parameters()).device.type, []
    for scale in (1.0, 1024.0):
        model.zero_grad()
        try:
            with rehearsal(device, torch.float16):
                with torch.autocast(device, torch.float16):
                    loss = model(**batch).loss
                (loss * scale).backward()
        except RuntimeError:
            return math.inf
        errors.append(gradient_error(gradients(model, scale), exact))
    return min(errors)


def table(results: list[Result], architectures: Mapping[str, Architecture], variants: Sequence[str]) -> str:
    def cell(found: list[Result]) -> str:
        stock, error, median = (max(getattr(r, k) for r in found) for k in ("stock_error", "error", "median_error"))
        shown = "fails" if stock == math.inf else f"{stock:.1%}"
        return f"{shown} → {error:.1%}" + ("" if all(r.passed for r in found) else f" **miss** (median {median:.1%})")

    own = [result for result in results if result.architecture in architectures]
    # Of many architectures, each family gets one row with its worst figures.
    many = len({result.architecture for result in own}) > _MOST_ROWS
    rows: dict[str, list[Result]] = {}
    for result in own:
        rows.setdefault(architectures[result.architecture].family if many else result.architecture, []).append(result)
    lines = [
        f"| Architecture | Family | {' | '.join(variants)} | Least 16-bit share |",
        "|---" * (3 + len(variants)) + "|",
    ]
    for found in rows.values():
        names = list(dict.fromkeys(result.architecture for result in found))
        cells = " | ".join(cell([r for r in found if r.variant == variant]) for variant in variants)
        share = min(result.share_16bit for result in found)
        lines.append(f"| {', '.join(names)} | {architectures[names[0]].family} | {cells} | {share:.0%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures to run (default: all tiny ones)")
    parser.add_argument("--pretrained", action="store_true", help="add four models from the Hub")
    parser.add_argument("--diffusion", action="store_true", help="add a UNet and a diffusion transformer")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    logging.getLogger("autoprec").setLevel(logging.ERROR)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = []
    groups = ((TINY, VARIANTS), (DIFFUSION, tuple(diffusion.VARIANTS)), (PRETRAINED, PRETRAINED_VARIANTS))
    added = [*(DIFFUSION if options.diffusion else ()), *(PRETRAINED if options.pretrained else ())]
    for name in [*(options.names or TINY), *added]:
        for attention in ("eager", "sdpa"):
            for variant in next((variants for group, variants in groups if name in group), VARIANTS):
                if result := run(name, attention, variant, device):
                    results.append(result)
                    print(result, file=sys.stderr, flush=True)
    for architectures, variants in groups:
        if any(result.architecture in architectures for result in results):
            print(table(results, architectures, variants), end="\n\n")
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
    sys.exit(0 if all(result.passed for result in results) else 1)


if __name__ == "__main__":
    main()

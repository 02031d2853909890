"""How large a gradient error has to be before it changes what a real job learns.

SmolLM2 trains in fp32, with the outputs of its linear layers and their gradients rounded to a few bits of mantissa.
That is the kind of error that 16 bits make, at any size. bf16 has 7 such bits, and also rounds at other places.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from peft import get_peft_model
from torch import nn
from trl import ModelConfig, get_peft_config

from benchmarks import output
from benchmarks.instruments import gradient_error, gradients
from benchmarks.jobs import rows
from benchmarks.jobs.definitions import JOBS, Run, load_model

_FP32_BITS = 23
# The gradient error is taken on every so many batches.
_MEASURED_EVERY = 4


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, bits: int) -> torch.Tensor:
        ctx.bits, dropped = bits, _FP32_BITS - bits
        return ((values.contiguous().view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped).view(torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Rounded.apply(gradient, ctx.bits), None


@contextlib.contextmanager
def _rounding(model: nn.Module, bits: int) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules() if bits < _FP32_BITS else ():
            if isinstance(layer, nn.Linear) and "lora_" not in name:
                hooks.enter_context(layer.register_forward_hook(lambda _, x, y: _Rounded.apply(y, bits).clone()))
        yield


def _batches(run: Run) -> tuple[list[dict[str, torch.Tensor]], ...]:
    tokenizer = rows.load_tokenizer(run.job.model)

    def batch(row: dict[str, str]) -> dict[str, torch.Tensor]:
        prompt, answer = (tokenizer.encode(row[key]) for key in ("prompt", "completion"))
        return {"input_ids": torch.tensor([prompt + answer]), "labels": torch.tensor([[-100] * len(prompt) + answer])}

    return tuple(list(map(batch, part)) for part in rows.split(run, tokenizer))


def train(run: Run, bits: int) -> tuple[float, float, float]:
    """The median gradient error, and the held-out loss in fp32 before and after."""
    tf.set_seed(run.seed)
    model = load_model(run.job, run.job.model, "cpu", run.job.dtype, upcast=True)
    adapter = get_peft_config(ModelConfig(use_peft=run.job.lora, lora_dropout=0.0))
    model, (training, held_out) = get_peft_model(model, adapter) if adapter else model, _batches(run)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], run.job.learning_rate)

    @torch.no_grad()
    def score() -> float:
        return statistics.mean(float(model(**batch).loss) for batch in held_out)

    before, errors = score(), [0.0] * (bits == _FP32_BITS)
    for step, batch in enumerate(training):
        if is_measured := bits < _FP32_BITS and step % _MEASURED_EVERY == 1:
            model(**batch).loss.backward()
            exact = gradients(model)
            model.zero_grad()
        with _rounding(model, bits):
            model(**batch).loss.backward()
        errors += [gradient_error(gradients(model), exact)] if is_measured else []
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return statistics.median(errors), before, score()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.error_budget", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[1] / "recipes" / "samples")
    parser.add_argument("--bits", type=int, nargs="+", default=[5, 4, 3, 2, 1], choices=range(1, _FP32_BITS))
    parser.add_argument("--seed", type=int, default=0)
    options, table = parser.parse_args(), []
    output.start()
    for name in ("lora", "full"):
        run = Run(name, JOBS[name], "plain", options.seed, "fp32", options.data, "cpu")
        _, before, best = train(run, _FP32_BITS)
        for bits in options.bits:
            error, _, after = train(run, bits)
            share = (before - after) / (before - best)
            table.append([name, str(bits), output.percent(error), f"{after:.3f} ({best:.3f})", f"{share:.0%}"])
    print(output.markdown(["Job", "Bits", "Gradient error", "Held-out loss (fp32's)", "Share of fp32's gain"], table))


if __name__ == "__main__":
    main()

"""Weights that were loaded in bf16: the update's error, the peak memory and the step's time, beside stock and peers.

The peers are optimi's AdamW with Kahan summation and torchao's with stochastic rounding, where they are installed:
pip install torch-optimi torchao
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import nn

from autoprec import AutoPrec
from autoprec.runtime.extra_bits import exact
from autoprec.runtime.rehearsal import rehearsal
from benchmarks import output
from benchmarks.instruments import PeakBytes, gradient_error, gradients
from benchmarks.workloads import SAMPLE, read_pairs

Loss = Callable[[nn.Module], torch.Tensor]
_PEERS = {"optimi": "optimi, Kahan summation", "torchao": "torchao, stochastic rounding"}
METHODS = ["stock bf16", *(name for module, name in _PEERS.items() if importlib.util.find_spec(module)), "autoprec"]


class Run:
    """One method's training of a copy of a model in bf16."""

    def __init__(self, method: str, model: nn.Module, rate: float, eight_bit: bool = False, **settings: Any) -> None:
        self.model = copy.deepcopy(model).float() if method == "fp32" else copy.deepcopy(model)
        self.optimizer = _adamw(method, self.model.parameters(), rate, eight_bit)
        self.engine = None
        if method == "autoprec":
            self.engine = AutoPrec(self.model, self.optimizer, {"dtype": "bf16", **settings})
        self._device, self._is_exact = next(model.parameters()).device.type, method == "fp32"

    def backward(self, loss: Loss) -> torch.Tensor:
        if self.engine:
            return self.engine.backward(lambda: loss(self.model))
        with rehearsal(self._device, torch.bfloat16):
            with torch.autocast(self._device, torch.bfloat16, enabled=not self._is_exact):
                value = loss(self.model)
            value.backward()
        return value.detach()

    def update(self, most: float | None = 1.0) -> None:
        if self.engine:
            self.engine.step(most)
            return
        if most:
            nn.utils.clip_grad_norm_(self.model.parameters(), most)
        # torchao compiles its update, which takes a C++ compiler on a CPU.
        with torch.compiler.set_stance("force_eager"):
            self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self) -> dict[str, torch.Tensor]:
        """With every bit that the method keeps of them."""
        return {
            name: exact(weight.detach()).double() + _or_zero(self.optimizer.state[weight].get("kahan_comp"))
            for name, weight in self.model.named_parameters()
        }


def _or_zero(values: torch.Tensor | None) -> Any:
    return 0.0 if values is None else values.double()


def _adamw(method: str, weights: Iterable[torch.Tensor], rate: float, eight_bit: bool) -> Any:
    settings = {"lr": rate, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    if eight_bit:
        return importlib.import_module("bitsandbytes.optim").AdamW8bit(weights, **settings)
    if method == _PEERS["optimi"]:
        return importlib.import_module("optimi").AdamW(weights, **settings, kahan_sum=True)
    if method == _PEERS["torchao"]:
        return importlib.import_module("torchao.optim")._AdamW(weights, **settings, bf16_stochastic_round=True)
    return torch.optim.AdamW(weights, **settings, fused=True)


def llama(width: int, layers: int, vocabulary: int, device: str) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = tf.LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **sizes)
    return tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)


def text_losses(data: Path, count: int, device: str, rows: int = 4, length: int = 64) -> list[Loss]:
    """Each on a batch of the data's bytes."""
    text = " ".join(one for one, _ in read_pairs(data, ["text", "summary"])).encode()
    ids = torch.tensor(list(text), device=device).repeat(count * rows * length // len(text) + 1)
    batches = ids[: count * rows * length].view(count, rows, length)
    return [lambda model, ids=ids: model(input_ids=ids, labels=ids).loss for ids in batches]


def update_errors(model: nn.Module, losses: Callable[[], Iterable[Loss]], rate: float, most: float | None) -> Any:
    """By method: the error of the whole update from the second step on, and the share of fp32's that it keeps."""
    updates = {}
    for method in ("fp32", *METHODS):
        run, start = Run(method, model, rate), None
        for loss in losses():
            run.backward(loss)
            run.update(most)
            start = start or run.weights()
        updates[method] = {name: values - start[name] for name, values in run.weights().items()} if start else {}
    true = updates.pop("fp32")
    whole = sum(float(one.square().sum()) for one in true.values())
    return {
        method: (gradient_error(found, true), sum(float((found[k] * true[k]).sum()) for k in true) / whole)
        for method, found in updates.items()
    }


def shrinking_losses(steps: int, device: str) -> Iterator[Loss]:
    """For one linear layer: gradients that are a tenth drift and the rest noise, and end ten times smaller."""
    generator = torch.Generator().manual_seed(0)
    drift, inputs = torch.randn(128, 128, generator=generator), torch.eye(128, device=device)
    for step in range(steps):
        gradient = (0.1 * drift + torch.randn(128, 128, generator=generator)) * 1e-3 * 0.1 ** (step / steps)
        yield lambda layer, gradient=gradient: (layer(inputs).float() * gradient.to(device)).sum()


def accumulated_errors(model: nn.Module, losses: list[Loss]) -> dict[str, float]:
    found = {}
    for method in ("fp32", "stock bf16", "autoprec"):
        run = Run(method, model, 0.0)
        for loss in losses:
            run.backward(loss)
        found[method] = gradients(run.model)
    true = found.pop("fp32")
    return {method: gradient_error(one, true) for method, one in found.items()}


def peak_bytes(method: str, model: nn.Module, losses: list[Loss], rate: float, eight_bit: bool) -> float:
    """For each weight. autoprec's run holds its warm-up, and a later check against fp32."""
    run = Run(method, model, rate, eight_bit, verify_every=2)
    with PeakBytes(run.model.parameters()) as memory:
        for loss in losses:
            run.backward(loss)
            run.update()
    return memory.peak / sum(weight.numel() for weight in model.parameters())


def _errors(data: Path, device: str) -> None:
    model, losses = llama(128, 2, 256, device), text_losses(data, 400, device)
    layer = nn.Linear(128, 128, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    columns = {
        "400 steps at 1e-5": update_errors(model, lambda: losses, 1e-5, 1.0),
        "400 steps at 1e-6": update_errors(model, lambda: losses, 1e-6, 1.0),
        "5,000 steps, shrinking gradients": update_errors(
            layer.to(device, torch.bfloat16), lambda: shrinking_losses(5000, device), 1e-5, None
        ),
    }
    rows = [
        [method, *(f"{output.percent(one[method][0])} ({one[method][1]:.0%})" for one in columns.values())]
        for method in METHODS
    ]
    print(output.markdown(["Update error (share kept)", *columns], rows))
    errors = accumulated_errors(model, losses[:32])
    print("Gradient error of 32 summed batches:", ", ".join(f"{k} {output.percent(v)}" for k, v in errors.items()))


def _memory(data: Path, device: str) -> None:
    model, losses = llama(640, 7, 8192, device), text_losses(data, 4, device, rows=1)
    rates = {"1e-5": 1e-5, "1e-6": 1e-6}
    cases = {f"{'8-bit ' * bits}AdamW at {name}": (rates[name], bits) for bits in (False, True) for name in rates}
    peaks = {
        method: [
            math.nan if eight_bit and method in _PEERS.values() else peak_bytes(method, model, losses, rate, eight_bit)
            for rate, eight_bit in cases.values()
        ]
        for method in METHODS
    }
    rows = [
        [
            name,
            *("" if math.isnan(a) else f"{a:.2f} ({a / b:.2f})" for a, b in zip(own, peaks[METHODS[0]], strict=True)),
        ]
        for name, own in peaks.items()
    ]
    print(output.markdown(["Peak bytes for each weight (against stock)", *cases], rows))


PARTS = {"errors": _errors, "memory": _memory}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a data file with the columns text and summary")
    options, device = parser.parse_args(), output.start()
    for part in options.parts:
        PARTS[part](options.data, device)


if __name__ == "__main__":
    main()

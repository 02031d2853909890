"""Weights that were loaded in bf16: the peak memory of training them all, beside stock and peers.

The peers are optimi's AdamW with Kahan summation and torchao's with stochastic rounding, where they are installed:
pip install torch-optimi torchao
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import nn

from autoprec import AutoPrec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks import output
from benchmarks.instruments import PeakBytes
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


def peak_bytes(method: str, model: nn.Module, losses: list[Loss], rate: float, eight_bit: bool) -> float:
    """For each weight. autoprec's run holds its warm-up, and a later check against fp32."""
    run = Run(method, model, rate, eight_bit, verify_every=2)
    with PeakBytes(run.model.parameters()) as memory:
        for loss in losses:
            run.backward(loss)
            run.update()
    return memory.peak / sum(weight.numel() for weight in model.parameters())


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a data file with the columns text and summary")
    options, device = parser.parse_args(), output.start()
    _memory(options.data, device)


if __name__ == "__main__":
    main()

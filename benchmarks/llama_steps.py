"""A step of a large Llama against stock's, by the estimate: under LoRA, and training all its bf16 weights."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn

from autoprec import AutoPrec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.weights import compiled, measuring
from benchmarks import output
from benchmarks.estimate import A100, T4, TOKENS, Card, extrapolated
from benchmarks.kernels import Kernel, Trace, tracing

CARDS = (T4, A100)
# Llama 3.2's smallest, and the other benchmarks' random model.
ONE_BILLION = {"intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": True}
TWO_LAYERS = {"intermediate_size": 6144, "num_key_value_heads": 32, "vocab_size": 4096}


@dataclasses.dataclass(frozen=True)
class Case:
    sizes: dict[str, Any]
    layers: int
    # LoRA's. With None, all weights train.
    dropout: float | None
    # With 4 bits, the layers are checkpointed too.
    quantized: bool = False
    length: int = 512

    def load(self, device: str, dtype: torch.dtype, layers: int | None = None) -> Any:
        torch.manual_seed(0)
        shape = {"hidden_size": 2048, "num_attention_heads": 32, "num_hidden_layers": layers or self.layers}
        with torch.device(device):
            model = tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**{**shape, **self.sizes}), dtype=dtype)
        if self.quantized:
            bits = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                model = type(model).from_pretrained(
                    folder, dtype=dtype, quantization_config=bits, device_map=device, use_kernels=False
                )
            model.gradient_checkpointing_enable()
        model.config.use_cache = False
        if self.dropout is not None:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", lora_dropout=self.dropout))
            for name, weight in model.named_parameters():
                weight.data.normal_(std=0.002) if "lora_B" in name else None
        return model.train()


CASES = {
    "lora": Case(ONE_BILLION, 16, 0.05),
    "lora-no-dropout": Case(ONE_BILLION, 16, 0.0),
    "two-layers": Case(TWO_LAYERS, 2, 0.05),
    "two-layers-no-dropout": Case(TWO_LAYERS, 2, 0.0),
    "qlora": Case(ONE_BILLION, 16, 0.05, quantized=True),
    "full": Case(ONE_BILLION, 16, None),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """At 4,096 tokens."""

    passes: Trace
    # Clipping and the optimizer.
    update: Trace

    def figures(self, card: Card, tokens: int) -> Counter[str]:
        """Seconds by kind of kernel. More tokens are more rows in one batch."""
        update = card.profile(self.update)
        passes = Counter({name: one * tokens / TOKENS for name, one in card.profile(self.passes).items()})
        return passes + Counter({f"update: {name}": one for name, one in update.items()})


def _steps(case: Case, device: str, layers: int) -> dict[str, Step]:
    model = case.load(device, torch.bfloat16, layers)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found = {}
    for name in ("stock", *["unfused"] * (case.dropout is None), "autoprec"):
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        with _method(name, model, optimizer, device) as (backward, update):
            for _ in range(2):
                backward(_batch(2, 16, device))
                update()
            traces, weights = {}, [*model.parameters(), *model.buffers()]
            for length in (8, 12, 16):
                with tracing(weights, name != "stock") as traces[length]:
                    backward(_batch(TOKENS // case.length, length, device))
                with tracing() as updating:
                    update()
            found[name] = Step(extrapolated(traces, case.length), updating)
            if name == "autoprec" and case.dropout is None:
                backward(_batch(2, 16, device))
                found["compiled"] = Step(found[name].passes, _compiled(update))
    return found


def _compiled(update: Callable[[], None]) -> Trace:
    """The trace of `update` with the compiled kernel, which no mode can see into."""
    each = _bytes_for_each_weight()

    def kernel(high: torch.Tensor, *others: Any) -> None:
        trace.kernels.append(Kernel("compiled Adam", each * high.numel()))

    with (
        mock.patch.object(compiled, "_worthwhile", lambda weights, setting: weights),
        mock.patch.object(compiled, "fault_on", return_value=None),
        mock.patch.object(compiled, "_kernel", return_value=kernel),
        tracing() as trace,
    ):
        update()
    return trace


@functools.cache
def _bytes_for_each_weight() -> float:
    """With 8 extra bits, as Inductor counts them for a CPU."""
    from torch._inductor import config, metrics

    metrics.reset()
    patterns, low = torch.ones(4, 1024, dtype=torch.int16), torch.zeros(1024, dtype=torch.int8)
    numbers = torch.tensor(1.0), torch.ones(8), torch.zeros(1, dtype=torch.int32)
    with config.patch(force_disable_caches=True), mock.patch("torch._inductor.compile_fx.inductor_metrics_log"):
        compiled._kernel()(*map(torch.clone, patterns), low, *numbers)
    return metrics.num_bytes_accessed / 1024


@contextlib.contextmanager
def _method(name: str, model: nn.Module, optimizer: Any, device: str) -> Iterator[tuple[Callable[..., Any], Any]]:
    def backward(batch: dict[str, torch.Tensor]) -> None:
        with rehearsal(device, torch.bfloat16):
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()

    def update() -> None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    def own_update() -> None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        # What `step(1.0)` launches on a GPU. A CPU would clip tensor by tensor.
        with mock.patch.object(engine._session._step, "_versions", None):
            engine.step()

    if name == "stock":
        yield backward, update
        return
    settings = {"dtype": "bf16", "warmup_steps": 1, "verify_every": None, "fuse": name == "autoprec"}
    engine = AutoPrec(model, optimizer, settings)
    # A steady step, in which no update is measured.
    with mock.patch("autoprec.precision.backward_code._note"), mock.patch.object(measuring, "_picked", return_value=[]):
        yield lambda batch: engine.backward(lambda: model(**batch).loss), own_update
    engine.remove()


def _batch(rows: int, length: int, device: str) -> dict[str, torch.Tensor]:
    ids = torch.randint(4096, (rows, length), device=device)
    return {"input_ids": ids, "labels": ids}


def show(name: str, device: str, profile: bool) -> None:
    case = CASES[name]
    # All layers but the first are alike, so two small models give the whole one.
    shares = {1: 2 - case.layers, 2: case.layers - 1} if case.layers > 2 else {case.layers: 1}
    steps = {layers: _steps(case, device, layers) for layers in shares}

    for card, tokens in itertools.product(CARDS, (TOKENS, 8 * TOKENS) if case.dropout is None else (TOKENS,)):
        seconds, saved, products = collections.defaultdict(Counter), Counter(), 0.0
        for layers, share in shares.items():
            products += share * _product_seconds(card, steps[layers]["stock"].passes) * tokens / TOKENS
            for method, step in steps[layers].items():
                seconds[method].update({kind: share * one for kind, one in step.figures(card, tokens).items()})
                saved[method] += share * card.launched(step.passes).saved_bytes
        stock = seconds["stock"].total()
        others = ", ".join(f"{one} {seconds[one].total() / stock:.3f}" for one in ("compiled", "unfused"))
        variants = f" ({others})" if case.dropout is None else ""
        print(
            f"{name}, {card.name}, {tokens:,} tokens: step {seconds['autoprec'].total() / stock:.3f}{variants}; "
            f"products alone {products / stock:.3f}; saved activations {saved['autoprec'] / saved['stock']:.3f}",
            flush=True,
        )
        if profile:
            print("  " + ", ".join(f"{kind} {one / stock:.1%}" for kind, one in seconds["autoprec"].most_common(16)))


def _product_seconds(card: Card, trace: Trace) -> float:
    """Without LoRA's thin products, which only move memory."""
    kernels = [one for one in card.launched(trace).kernels if one.flops > 32 * one.bytes]
    return card.seconds(Trace(kernels))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_steps", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--profile", action="store_true", help="show where autoprec's time goes")
    options, device = parser.parse_args(), output.start()
    for name in options.cases:
        show(name, device, options.profile)


if __name__ == "__main__":
    main()

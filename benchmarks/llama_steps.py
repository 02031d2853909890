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
from autoprec.core.guard import for_this_thread
from autoprec.core.plan.fusions import PADDING, SPEEDUPS, UNLABELLED
from autoprec.frontends.transformers.steps import attention_that_repads
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.tuning.trials import Trials
from autoprec.session.installation import Installation
from autoprec.session.session import Batch
from autoprec.speedups.fusions import cross_entropy
from autoprec.weights import compiled, measuring
from benchmarks import output
from benchmarks.estimate import A100, H100, T4, TOKENS, Card, extrapolated
from benchmarks.kernels import Kernel, Trace, tracing

CARDS = {card.name: card for card in (T4, A100, H100)}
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
    # With 68% real and 35% labelled tokens, as GSM8K has in batches of 8.
    is_padded: bool = False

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
    "lora-padded": Case(ONE_BILLION, 16, 0.05, is_padded=True),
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


def _steps(case: Case, device: str, layers: int, dtype: torch.dtype) -> dict[str, Step]:
    model = case.load(device, dtype, layers)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    found = {}
    for name in ("stock", *["unfused"] * (case.dropout is None), "autoprec"):
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        with _method(name, model, optimizer, device, dtype) as (backward, update):
            for _ in range(2):
                backward(random_batch(2, 16, device, case.is_padded))
                update()
            traces, weights = {}, [*model.parameters(), *model.buffers()]
            for length in (25, 50, 75) if case.is_padded else (8, 12, 16):
                with tracing(weights, name != "stock") as traces[length]:
                    backward(random_batch(TOKENS // case.length, length, device, case.is_padded))
                with tracing() as updating:
                    update()
            found[name] = Step(extrapolated(traces, case.length), updating)
            if name == "autoprec" and case.dropout is None and dtype is torch.bfloat16:
                backward(random_batch(2, 16, device))
                found["compiled update"] = Step(found[name].passes, _compiled(update))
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
def _method(
    name: str, model: nn.Module, optimizer: Any, device: str, dtype: torch.dtype
) -> Iterator[tuple[Callable[..., Any], Any]]:
    def backward(batch: dict[str, torch.Tensor]) -> None:
        with rehearsal(device, dtype):
            with torch.autocast(device, dtype):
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
    settings = {"dtype": dtype, "allow_bf16": False, "warmup_steps": 1, "verify_every": None}
    engine = AutoPrec(model, optimizer, {**settings, "fuse": name == "autoprec"})
    # A steady step, in which no update is measured.
    with (
        mock.patch("autoprec.precision.backward_code._note"),
        mock.patch.object(measuring, "_picked", return_value=[]),
        # Which speed-ups pay on a card is the estimate's to say, and not this machine's clock's.
        mock.patch.object(Trials, "can_be_timed", False),
    ):
        yield functools.partial(_as_under_trainer, engine, model), own_update
    engine.remove()


def _as_under_trainer(engine: AutoPrec, model: nn.Module, batch: dict[str, torch.Tensor]) -> None:
    """Trainer knows that its loss reads no padding."""
    knowing = functools.partial(Batch, inputs=batch, unread=(PADDING, UNLABELLED))
    with (
        attention_that_repads(),
        for_this_thread(unread=(PADDING, UNLABELLED)),
        mock.patch("autoprec.frontends.pytorch.Batch", knowing),
    ):
        engine.backward(lambda: model(**batch).loss)


def _compiled_layer(case: Case, card: Card, dtype: torch.dtype) -> Trace:
    """One of those after the first, at full size, less attention's own kernels."""
    from benchmarks import inductor

    model = dataclasses.replace(case, sizes={**case.sizes, "vocab_size": 4096}).load("cpu", dtype, 2)
    model.enable_input_require_grads()
    engine = AutoPrec(model, torch.optim.SGD(model.parameters()), {"dtype": dtype, "warmup_steps": 0})
    batch = random_batch(TOKENS // case.length, case.length, "cpu", case.is_padded)
    with mock.patch.object(Installation, "_speedups", tuple(SPEEDUPS)):
        engine._session._installation.apply()
        return Trace(inductor.first_graph(lambda: _as_under_trainer(engine, model, batch), card))


def _gain_of_compiled_loss(case: Case, card: Card, dtype: torch.dtype) -> float:
    """In seconds."""
    from benchmarks import inductor

    labels, size = (
        random_batch(TOKENS // case.length, case.length, "cpu", case.is_padded)["labels"],
        case.sizes["vocab_size"],
    )
    labels = labels[labels >= 0]
    logits = torch.zeros(len(labels), size, dtype=dtype, requires_grad=True)

    def run(compiles: bool) -> None:
        torch.autograd.grad(cross_entropy._causal_loss(None, compiles, logits, None, size, shift_labels=labels), logits)

    with tracing() as eager:
        run(False)
    return card.seconds(eager) - card.seconds(Trace(inductor.first_graph(lambda: run(True), card)))


def random_batch(rows: int, length: int, device: str, is_padded: bool = False) -> dict[str, torch.Tensor]:
    ids = torch.randint(4096, (rows, length), device=device)
    if not is_padded:
        return {"input_ids": ids, "labels": ids}
    places, real = torch.arange(length, device=device).expand(rows, -1), round(0.68 * length)
    # The rows differ by one label at most.
    labelled = (round(0.35 * rows * length) + torch.arange(rows, device=device)[:, None]) // rows
    labels = ids.where((places < real) & (places >= real - labelled), -100)
    return {"input_ids": ids, "attention_mask": (places < real).long(), "labels": labels}


def show(name: str, card: Card, device: str, profile: bool, compiles: bool) -> None:
    case, dtype = CASES[name], torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    # All layers but the first are alike, so two small models give the whole one.
    shares = {1: 2 - case.layers, 2: case.layers - 1} if case.layers > 2 else {case.layers: 1}
    steps = {layers: _steps(case, device, layers, dtype) for layers in shares}

    for tokens in (TOKENS, 8 * TOKENS) if case.dropout is None else (TOKENS,):
        seconds, saved, products = collections.defaultdict(Counter), Counter(), 0.0
        for layers, share in shares.items():
            products += share * _product_seconds(card, steps[layers]["stock"].passes) * tokens / TOKENS
            for method, step in steps[layers].items():
                seconds[method].update({kind: share * one for kind, one in step.figures(card, tokens).items()})
                saved[method] += share * card.launched(step.passes).saved_bytes
        stock = seconds["stock"].total()
        variants = "".join(
            f", {one} {seconds[one].total() / stock:.3f}" for one in seconds.keys() - {"stock", "autoprec"}
        )
        if compiles and case.layers > 2 and case.dropout is not None and not case.quantized:
            one, two = (steps[layers]["autoprec"].passes for layers in shares)
            attention = Trace([kernel for kernel in one.kernels if kernel.name.startswith("attention")])
            layer = card.seconds(_compiled_layer(case, card, dtype)) + card.seconds(attention)
            gain = case.layers * (card.seconds(two) - card.seconds(one) - layer)
            gain += _gain_of_compiled_loss(case, card, dtype)
            variants = f", compiled layers {(seconds['autoprec'].total() - gain) / stock:.3f}"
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
    parser.add_argument(
        "--cards", nargs="+", choices=CARDS, default=["A100"], help="a T4 gets fp16, and the others bf16"
    )
    parser.add_argument("--compiled", action="store_true", help="with compiled layers too. Needs a CUDA build of torch")
    options, device = parser.parse_args(), output.start()
    for name, card in itertools.product(options.cases, options.cards):
        show(name, CARDS[card], device, options.profile, options.compiled)


if __name__ == "__main__":
    main()

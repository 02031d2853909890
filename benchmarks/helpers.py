"""A step with a frozen fp16 helper: its gradient error with the real flan-t5-small, and its estimated cost if healthy.

python -m benchmarks.helpers
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from autoprec import AutoPrec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.estimate import A100, T4, at_full_size
from benchmarks.instruments import gradient_error, gradients
from benchmarks.kernels import Trace, tracing
from benchmarks.workloads import SAMPLE, Batch, Workload

T5 = "google/flan-t5-small"
_SCALE = 1024.0


class Step:
    """`target` calls the helper and `loss` the model. With `inside`, both are in the loss that autoprec replays."""

    def __init__(self, model: nn.Module, helper: nn.Module, target: Any, loss: Any, inside: bool) -> None:
        self.model, self.helper, self.target, self.loss, self.inside = model, helper, target, loss, inside
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def closure(self, batch: Batch) -> Callable[[], torch.Tensor]:
        if self.inside:
            return lambda: self.loss(self.model, batch, self.target(self.helper, batch))
        target = self.target(self.helper, batch)
        return lambda: self.loss(self.model, batch, target)

    def stock(self, batch: Batch) -> None:
        """Leaves true gradients, unscaled and checked as by a GradScaler."""
        self.model.zero_grad()
        closure = self.closure(batch)
        with torch.autocast("cpu", torch.float16):
            loss = closure()
        (loss * _SCALE).backward()
        found = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        torch._amp_foreach_non_finite_check_and_unscale_(found, torch.zeros(1), torch.full((1,), 1 / _SCALE))


def _divergence(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    student, teacher = (one.float().flatten(0, 1).log_softmax(-1) for one in (logits, target))
    return F.kl_div(student, teacher, log_target=True, reduction="batchmean")


def with_flan_t5(role: str, inside: bool, steps: int = 5) -> tuple[float, float]:
    """The worst gradient error of stock and of autoprec, where flan-t5-small is the "encoder" or the "teacher"."""
    torch.manual_seed(0)
    helper = tf.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32).eval().requires_grad_(False)
    if role == "teacher":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        model: nn.Module = tf.T5ForConditionalGeneration(tf.T5Config(**sizes, decoder_start_token_id=0)).eval()
        calls = (
            lambda t5, batch: t5(**batch).logits,
            lambda t5, batch, target: _divergence(t5(**batch).logits, target),
        )
    else:
        model = nn.Sequential(nn.Linear(512, 64), nn.GELU(), nn.Linear(64, 16))
        calls = (
            lambda t5, batch: t5.encoder(batch["input_ids"]).last_hidden_state,
            lambda head, batch, states: F.cross_entropy(head(states * 10).transpose(1, 2), batch["input_ids"] % 16),
        )
    batches = Workload(T5, rows=2, length=48).batches(steps, SAMPLE, ["text", "summary"], "cpu")
    step, exact = Step(model, helper, *calls, inside), []
    for batch in batches:
        step.closure(batch)().backward()
        exact.append(gradients(model))
        model.zero_grad()
    helper.half()
    with rehearsal("cpu", torch.float16):
        stock = [step.stock(batch) or gradients(model) for batch in batches]
        model.zero_grad()
        engine, own = AutoPrec(model, step.optimizer, {"dtype": "fp16"}), []
        for batch in batches:
            engine.backward(step.closure(batch))
            own.append(gradients(model))
            engine.step()
        engine.remove()
    stock_error, error = (max(map(gradient_error, found, exact)) for found in (stock, own))
    return stock_error, error


def healthy_cost(inside: bool, length: int = 64, t5: bool = False) -> dict[str, float]:
    """autoprec's estimated step against stock's, for a small Llama that learns from one of twice its depth.

    With `t5`, it learns from a T5 encoder, whose clamp gets an entry in the plan.
    """

    def llama(layers: int) -> nn.Module:
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 2048}
        return tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)).eval()

    def batch(rows: int, length: int) -> Batch:
        return {"input_ids": torch.randint(3, 2048, (rows, length))}

    torch.manual_seed(0)
    calls = (lambda lm, batch: lm(**batch).logits, lambda lm, batch, target: _divergence(lm(**batch).logits, target))
    step = Step(llama(2), llama(4).half().requires_grad_(False), *calls, inside)
    if t5:
        config = tf.T5Config(d_model=256, d_ff=512, num_heads=4, num_layers=4, vocab_size=2048)
        step.helper = tf.T5EncoderModel(config).eval().half().requires_grad_(False)
        step.target = lambda encoder, batch: encoder(**batch).last_hidden_state
        step.loss = lambda lm, batch, target: _divergence(lm(**batch).logits[..., :256], target)

    def estimated(backward: Callable[[Batch], Any], update: Callable[[], Any]) -> Trace:
        def traced(rows: int, length: int) -> Trace:
            inputs = batch(rows, length)
            with tracing() as trace:
                backward(inputs)
            update()
            return trace

        return at_full_size(traced, length)

    with rehearsal("cpu", torch.float16):
        stock = estimated(step.stock, step.model.zero_grad)
        engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16", "warmup_steps": 1, "verify_every": None})
        engine.backward(step.closure(batch(2, length)))
        engine.step()
        own = estimated(lambda inputs: engine.backward(step.closure(inputs)), engine.step)
        engine.remove()
    return {card.name: card.seconds(own) / card.seconds(stock) for card in (T4, A100)}


def lines() -> Iterator[str]:
    for inside in (True, False):
        where = "inside the closure" if inside else "before the closure"
        for name, t5 in (("Llama", False), ("T5", True)):
            costs = ", ".join(f"{cost:.3f} ({card})" for card, cost in healthy_cost(inside, t5=t5).items())
            yield f"a healthy {name} as the teacher, called {where}: estimated step / stock {costs}"
        for role in ("encoder", "teacher"):
            stock, own = with_flan_t5(role, inside)
            yield f"flan-t5-small as the {role}, called {where}: gradient error {stock:.2%} in stock, {own:.2%} here"


if __name__ == "__main__":
    logging.getLogger("autoprec").setLevel(logging.ERROR)
    tf.logging.set_verbosity_error()
    for line in lines():
        print(line, flush=True)

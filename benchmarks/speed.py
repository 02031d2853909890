"""Estimates a step against stock on several cards, from small batches on any device."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from autoprec import Policy
from benchmarks import methods, output
from benchmarks.estimate import A100, H100, T4, THROTTLED_T4, at_full_size
from benchmarks.instruments import gradient_error, gradients
from benchmarks.kernels import Trace, tracing
from benchmarks.methods import WARMUP, Auto, Method
from benchmarks.workloads import RANDOM, SAMPLE, Batch, Workload, resized

LONG = 2048
CARDS = (T4, THROTTLED_T4, A100, H100)
WORKLOADS = {
    "t5-small": Workload("google/flan-t5-small"),
    "t5-base": Workload("google/flan-t5-base"),
    "pythia": Workload("EleutherAI/pythia-160m", length=64),
    "pythia-bf16": Workload("EleutherAI/pythia-160m", dtype="bf16", length=64),
    "smollm2": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", length=64),
    "lora": Workload(RANDOM, "fp16", rows=2, length=64, layers=2, width=2048),
    "mixtral": Workload("random-mixtral", length=64, layers=2),
    "mixtral-bf16": Workload("random-mixtral", dtype="bf16", length=64, layers=2),
    "mixtral-wide-bf16": Workload("random-mixtral", dtype="bf16", length=64, layers=2, width=512),
    "phimoe": Workload("random-phimoe", length=64, layers=2),
}


def traced(method: Method, batch: Batch) -> Trace:
    """A forward and a backward pass, and the unscaling and checking of their gradients."""
    with (
        # The plan stays as it is: neither the tracer's own autograd function nor a longer row starts a check.
        mock.patch("autoprec.precision.backward_code._note"),
        mock.patch("autoprec.precision.tuning.verifier.is_much_longer", return_value=False),
    ):
        with tracing([*method.model.parameters(), *method.model.buffers()], isinstance(method, Auto)) as trace:
            method.backward(batch)
        method.update()
    return trace


def estimated(method: Method, batch: Batch, length: int) -> Trace:
    # Attention on centred keys has more kernels once a row is four times as long as a head is wide.
    centred = isinstance(method, Auto) and Policy.CENTRED in method.engine.plan.policies.values()
    config: Any = method.model.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shortest = 4 * width if centred else 16
    return at_full_size(lambda rows, length: traced(method, resized(batch, rows, length)), length, shortest=shortest)


def against_stock(own: Trace, stock: Trace) -> dict[str, Any]:
    """All but the times is for a T4."""
    times = {card.name: card.seconds(own) / card.seconds(stock) for card in CARDS}
    own, stock = T4.launched(own), T4.launched(stock)
    return {
        **times,
        "kernels": [len(own.kernels), len(stock.kernels)],
        "saved": own.saved_bytes / stock.saved_bytes,
        "share_in_16_bits": own.share_in_16_bits,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, default=SAMPLE, help="a data file with the columns text and summary")
    parser.add_argument("--batch", nargs=2, type=int, metavar=("ROWS", "LENGTH"), help="of warm-up and the error")
    parser.add_argument("--profile", action="store_true", help="show the kernels whose time differs most from stock")
    options = parser.parse_args()
    device = output.start()
    for name in options.workloads:
        workload = WORKLOADS[name]
        if options.batch:
            workload = dataclasses.replace(workload, rows=options.batch[0], length=options.batch[1])
        _show(workload, options, device)


def _show(workload: Workload, options: argparse.Namespace, device: str) -> None:
    model = workload.load(device)
    *warm_up, batch = workload.batches(WARMUP + 1, options.data, ["text", "summary"], device)
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], lr=0.0)
    exact, stock = (methods.make(name, model, optimizer, workload) for name in ("fp32", f"stock {workload.dtype}"))
    own = methods.make("autoprec", model, optimizer, workload)
    for one in warm_up:
        own.step(one)
    stock.use_loss_scale(own.engine.scaler.get_scale())
    found = []
    for method in (exact, stock, own):
        method.backward(batch)
        found.append(gradients(method.model))
        method.update()
    errors = [gradient_error(one, found[0]) for one in found[1:]]
    del found
    print(f"\n{workload}\n{own.engine.plan}\ngradient error {errors[1]:.2%}; stock {errors[0]:.2%}")
    if estimate := own.engine.plan.estimate:
        print(f"the plan's own estimate, for rows of {workload.length}: {estimate.cost:.3f} ({estimate.card})")
    for length in dict.fromkeys([workload.length] if model.config.is_encoder_decoder else [workload.length, LONG]):
        traces = [estimated(method, batch, length) for method in (own, stock)]
        row = against_stock(*traces)
        times = ", ".join(f"{row[card.name]:.3f} ({card.name})" for card in CARDS)
        print(
            f"rows of {length}: estimated step / stock {times}; on a T4, "
            f"{row['kernels'][0]} kernels to {row['kernels'][1]}; saved activations {row['saved']:.3f}; "
            f"{row['share_in_16_bits']:.1%} of products in 16 bits",
            flush=True,
        )
        for card in (T4, A100) if options.profile else ():
            added = card.profile(traces[0])
            added.subtract(card.profile(traces[1]))
            largest = sorted(added, key=lambda name: -abs(added[name]))[:6]
            total = card.seconds(traces[1])
            print(
                f"  {card.name}, of {1e3 * total:.0f} ms:", ", ".join(f"{n} {added[n] / total:+.1%}" for n in largest)
            )


if __name__ == "__main__":
    main()

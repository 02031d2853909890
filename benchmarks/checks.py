"""Estimates the share of a healthy run's time on a GPU that goes into checks against fp32 after warm-up."""

from __future__ import annotations

import argparse
import functools
from unittest import mock

import torch

from autoprec.precision.planning import schedule
from autoprec.precision.profiling import sketch, stats_buffer
from benchmarks import methods, output
from benchmarks.estimate import A100, T4, at_full_size
from benchmarks.kernels import Trace
from benchmarks.speed import WORKLOADS, traced
from benchmarks.workloads import SAMPLE, Workload, resized


def sentence(workload: Workload, device: str) -> str:
    model = workload.load(device)
    batch = workload.batches(1, SAMPLE, ["text", "summary"], device)[0]
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    method = methods.make("autoprec", model, optimizer, workload, warmup_steps=1, verify_every="auto")
    method.step(batch)
    state = method.engine.state_dict()

    def step_number(steps: int, rows: int, length: int) -> Trace:
        method.engine.load_state_dict({**state, "progress": {**state["progress"], "steps": steps}})
        # Without their caches, every pass launches the same kernels, whatever came before it.
        with (
            mock.patch.object(stats_buffer, "_positions", stats_buffer._positions.__wrapped__),
            mock.patch.object(sketch, "_signs", sketch._signs.__wrapped__),
        ):
            return traced(method, resized(batch, rows, length))

    interval = state["progress"]["next_check"]
    steady, watched, checked = (
        at_full_size(functools.partial(step_number, steps), workload.length)
        for steps in (1, schedule.DRIFT_EVERY - 1, interval)
    )
    parts = []
    for card in (T4, A100):
        watch, check = (card.seconds(trace) / card.seconds(steady) - 1 for trace in (watched, checked))
        share = watch / schedule.DRIFT_EVERY + check / interval
        parts.append(f"{card.name} {share:.1%} (a check takes {check:.1f} steps, and watching {watch:.2f})")
    return f"{workload}: a check every {interval} steps; {', '.join(parts)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    for name in parser.parse_args().workloads:
        print(sentence(WORKLOADS[name], output.start()), flush=True)

"""One workload under every method, interleaved: time, memory, syncs, gradient error and FLOPs by dtype."""

from __future__ import annotations

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from benchmarks import methods
from benchmarks.instruments import HostSyncs, LinearFlops, PeakBytes, gradient_error, gradients
from benchmarks.methods import WARMUP, Auto, Method
from benchmarks.workloads import Batch, Workload


def compare(workload: Workload, batches: Sequence[Batch], names: Sequence[str], device: str) -> dict[str, Any]:
    """The first WARMUP batches are autoprec's warm-up. Every figure but warm-up's comes from the others."""
    model = workload.load(device)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.0, fused=True)
    made = {name: methods.make(name, model, optimizer, workload) for name in dict.fromkeys(("fp32", *names))}
    running = {name: method for name, method in made.items() if method is not None}
    # Also makes the optimizer's state, which is then in every method's memory.
    costs = {name: _costs(method, batches[0]) for name, method in running.items() if name != "autoprec"}
    auto = running.get("autoprec")
    if isinstance(auto, Auto):
        warm_up = sum(_timed(auto, batch, _ignore) for batch in batches[:WARMUP])
        costs["autoprec"] = _costs(auto, batches[0])

    seconds: dict[str, list[float]] = {name: [] for name in running}
    errors: dict[str, list[float]] = {name: [] for name in running}
    exact: dict[str, torch.Tensor] = {}
    for index, batch in enumerate(batches[WARMUP:]):
        others = [name for name in running if name != "fp32"]
        # Alternating the order spreads any drift of the machine evenly.
        for name in ["fp32", *(reversed(others) if index % 2 else others)]:

            def inspect(model: nn.Module, name: str = name) -> None:
                if name == "fp32":
                    exact.update(gradients(model))
                errors[name].append(
                    gradient_error({k: w.grad for k, w in model.named_parameters() if k in exact}, exact)
                )

            seconds[name].append(_timed(running[name], batch, inspect))
    exact.clear()

    results = {
        name: {
            "step_seconds": statistics.median(seconds[name]),
            "all_step_seconds": seconds[name],
            "gradient_error": statistics.median(errors[name]),
            "worst_gradient_error": max(errors[name]),
            **costs[name],
        }
        for name in running
    }
    if isinstance(auto, Auto):
        own = results["autoprec"]
        own["plan"] = str(auto.engine.plan)
        own["warm_up_seconds"] = warm_up - WARMUP * own["step_seconds"]
        own["warm_up_in_fp32_steps"] = own["warm_up_seconds"] / results["fp32"]["step_seconds"]
        if stock := seconds.get(f"stock {workload.dtype}"):
            own["time_over_stock"] = statistics.median(a / b for a, b in zip(seconds["autoprec"], stock, strict=True))
        if workload.weights != "fp32" or workload.model == "random-llama":
            fresh = methods.make("autoprec", model, optimizer, workload)
            assert fresh is not None
            with _peak(fresh) as peak:
                for batch in batches[:WARMUP]:
                    fresh.step(batch)
            own["warm_up_peak_bytes"] = peak()
    return {"workload": str(workload), "batch": list(batches[0]["input_ids"].shape), "methods": results}


def _costs(method: Method, batch: Batch) -> dict[str, Any]:
    syncs = HostSyncs()
    if not method.optimizer.state:
        _timed(method, batch, _ignore)
    with _peak(method) as peak, LinearFlops() as flops, syncs:
        _timed(method, batch, _ignore)
    return {"peak_bytes": peak(), "host_syncs": syncs.count, "flops": flops.shares()}


def _timed(method: Method, batch: Batch, inspect: Callable[[nn.Module], None]) -> float:
    start = _now()
    method.backward(batch)
    paused = _now()
    inspect(method.model)
    paused = _now() - paused
    method.update()
    return _now() - start - paused


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _peak(method: Method) -> Iterator[Callable[[], int]]:
    """The peak of this method's tensors alone, though other methods' models are in memory too."""
    state = [value for values in method.optimizer.state.values() for value in values.values()]
    tracker = PeakBytes([*method.model.parameters(), *method.model.buffers(), *state])
    gc.collect()
    if not torch.cuda.is_available():
        with tracker:
            yield lambda: tracker.peak
        return
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - tracker.now
    yield lambda: torch.cuda.max_memory_allocated() - others


def _ignore(model: nn.Module) -> None:
    pass

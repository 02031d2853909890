"""One workload under several methods, interleaved: gradient error, estimated and measured time, memory and syncs."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks import methods
from benchmarks.instruments import PeakBytes, gradient_error, gradients, now, syncs_in
from benchmarks.methods import WARMUP, Method
from benchmarks.speed import LONG, against_stock, estimated
from benchmarks.workloads import Batch, Workload


def compare(workload: Workload, batches: Sequence[Batch], names: Sequence[str], device: str) -> dict[str, Any]:
    """The first WARMUP batches hold autoprec's warm-up. Every figure but warm-up's comes from the others."""
    model = workload.load(device)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.0, fused=True)
    names = dict.fromkeys(("fp32", f"stock {workload.dtype}", *names, "autoprec"))
    made = {name: methods.make(name, model, optimizer, workload) for name in names}
    running = {name: method for name, method in made.items() if method is not None}
    own, stock = running["autoprec"], running[f"stock {workload.dtype}"]
    warm_up, steady = batches[:WARMUP], batches[WARMUP:]
    # Makes the optimizer's state, which is then in every method's memory.
    running["fp32"].step(warm_up[0])
    warm_up_seconds = sum(_timed(own, batch)[0] for batch in warm_up)
    if not own.engine.plan.entries:
        stock.use_loss_scale(own.engine.scaler.get_scale())

    results = _rounds(running, steady)
    for name, method in running.items():
        # On a CPU, one more step of long rows would take half a minute.
        if device == "cuda" or workload.length < LONG:
            results[name]["peak_bytes"], results[name]["host_syncs"] = _peak_and_syncs(method, steady[:1], device)
    figures = results["autoprec"]
    pairs = zip(figures["seconds"], results[f"stock {workload.dtype}"]["seconds"], strict=True)
    figures["time_over_stock"] = statistics.median(a / b for a, b in pairs)
    figures["estimate"] = against_stock(*(estimated(method, steady[0], workload.length) for method in (own, stock)))
    figures["plan"], figures["share_in_the_plan"] = str(own.engine.plan), own.engine.plan.share_16bit
    figures["cost_in_the_plan"] = own.engine.plan.estimate.cost if own.engine.plan.estimate else math.nan
    added = warm_up_seconds - WARMUP * statistics.median(figures["seconds"])
    figures["warm_up_in_fp32_steps"] = added / statistics.median(results["fp32"]["seconds"])
    if workload.is_random and workload.width <= 512:
        fresh = methods.make("autoprec", model, optimizer, workload)
        figures["warm_up_peak_bytes"] = _peak_and_syncs(fresh, warm_up, device)[0]
    return {"workload": str(workload), "dtype": workload.dtype, "methods": results}


def _rounds(running: dict[str, Method], batches: Sequence[Batch]) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {name: {"seconds": [], "errors": []} for name in running}
    for batch in batches:
        # fp32 runs first.
        for name, method in running.items():
            seconds, found = _timed(method, batch, gradients)
            if name == "fp32":
                exact = found
            results[name]["seconds"].append(seconds)
            results[name]["errors"].append(gradient_error(found, exact))
    for result in results.values():
        result["gradient_error"] = statistics.median(result["errors"])
    return results


def _timed(method: Method, batch: Batch, inspect: Callable[[Any], Any] = id) -> tuple[float, Any]:
    """A step's time, and what `inspect` makes of the model while it holds unscaled gradients, which is not timed."""
    start = now()
    method.backward(batch)
    paused = now()
    found = inspect(method.model)
    paused = now() - paused
    method.update()
    return now() - start - paused, found


def _peak_and_syncs(method: Method, batches: Sequence[Batch], device: str) -> tuple[int, int]:
    with _peak(method) as peak:
        syncs = syncs_in(lambda: [method.step(batch) for batch in batches], device)
    return peak(), syncs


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

"""Times autoprec against stock on a GPU, beside the estimate for that card. `scripts/gpu` runs it."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import functools
import gc
import importlib.util
import statistics
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoprec.core.hardware import Hardware
from autoprec.core.plan.policy import GROSS_ERROR
from autoprec.weights import update
from benchmarks import host, llama_steps, output, planted, setups
from benchmarks.estimate import T4, TOKENS, Card, card_named
from benchmarks.instruments import exact_attention, gradient_error, now, syncs_in
from benchmarks.kernels import tracing
from benchmarks.methods import DTYPES, WARMUP, Auto, Method, Stock
from benchmarks.workloads import Batch

# Each method is timed for about this long, spread over this many runs.
_TIMED_SECONDS = 2.0
_RUNS = 3
_RATE = 1e-5
# A batch that does not fit is halved, down to this many tokens.
_FEWEST_TOKENS = 512
# No case starts later than this many seconds in, so that the last one ends before scripts/gpu interrupts it.
_LATEST_START = 330


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[bool], nn.Module]
    length: int = 512
    dtype: str = "fp16"
    setup: str = ""
    # Without bf16, a card that has it makes the plan of one that has not.
    settings: dict[str, Any] = dataclasses.field(default_factory=lambda: {"allow_bf16": False})
    # A rehearsal leaves out the cases that would run no other code.
    rehearsed: bool = True
    library: str = "torch"
    # Whether torch.compile and Liger are timed too.
    has_peers: bool = False

    def lacks(self, device: str) -> str | None:
        """What the case needs that this machine does not have."""
        if self.setup in setups.DISTRIBUTED and device == "cuda" and not torch.distributed.is_nccl_available():
            return "NCCL"
        uses_bf16 = "bf16" in (self.dtype, *self.settings.get("overrides", {}).values())
        if uses_bf16 and not Hardware.detect(torch.device(device)).runs_bf16:
            return "native bf16"
        return None if importlib.util.find_spec(self.library) else self.library


def llama(name: str, dtype: torch.dtype, tiny: bool) -> nn.Module:
    """One of the workloads whose steps `llama_steps` estimates."""
    case = llama_steps.CASES[name]
    if tiny:
        case = dataclasses.replace(case, sizes={**planted.TINY, "num_key_value_heads": 2})
    return case.load(str(torch.get_default_device()), dtype)


def _llama_case(title: str, name: str, dtype: str = "fp16", **others: Any) -> Case:
    return Case(title, functools.partial(llama, name, DTYPES[dtype]), dtype=dtype, **others)


CASES = (
    Case("T5-like", planted.t5),
    Case("pythia-like, rows of 64", planted.pythia, 64),
    Case("pythia-like, rows of 2,048", planted.pythia, 2048, rehearsed=False),
    Case("pythia-like, bf16, rows of 64", planted.pythia, 64, "bf16", settings={}),
    Case("pythia-like, bf16, rows of 2,048", planted.pythia, 2048, "bf16", settings={}, rehearsed=False),
    _llama_case("1B Llama + LoRA, no dropout", "lora-no-dropout", rehearsed=False),
    _llama_case("2-layer Llama + LoRA, no dropout", "two-layers-no-dropout", rehearsed=False),
    _llama_case("1B Llama, all weights in bf16, eager update", "full", "bf16", settings={"compile_update": False}),
    Case("Gemma-like + LoRA", planted.gemma),
    _llama_case("1B Llama + QLoRA, checkpointing", "qlora", library="bitsandbytes"),
    Case("Mixture of experts", planted.mixtral),
    Case("T5-like, bf16 modules", planted.t5, settings={"overrides": {"*.wo": "bf16"}}, rehearsed=False),
    Case("T5-like, fp32 modules", planted.t5, settings={"overrides": {"*.wo": "fp32"}}, rehearsed=False),
    *(Case(f"pythia-like, {setup}", planted.pythia, setup=setup) for setup in setups.DISTRIBUTED),
    # Last, since compiling takes longer than all else.
    _llama_case(
        "1B Llama, all weights in bf16, compiled update",
        "full",
        "bf16",
        settings={"compile_update": True},
        rehearsed=False,
    ),
    _llama_case("2-layer Llama + LoRA, beside peers", "two-layers", has_peers=True),
    Case("pythia-like, 3 layers, Inductor", functools.partial(planted.pythia, layers=3), setup="inductor"),
    _llama_case("1B Llama + LoRA, beside peers", "lora", has_peers=True, rehearsed=False),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu FOLDER benchmark", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rehearse", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", default=[], help="only cases whose name holds one of these texts")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="in a batch; halved until a case fits the card")
    options = parser.parse_args()
    named = [case for case in CASES if any(text in case.name for text in options.only or [""])]
    cases = [case for case in named if case.rehearsed or not options.rehearse]
    if not cases:
        parser.error(f"no case holds {' or '.join(options.only)}. They are: {'; '.join(case.name for case in CASES)}")
    device = output.start(options.out)
    card = card_named(torch.cuda.get_device_name()) if device == "cuda" else T4
    results: dict[str, Any] = {"machine": output.machine(device), "estimated_for": card and card.name, "cases": {}}
    profiles, start = [], now()
    if not (options.only or options.rehearse):
        results["host"] = host.host_time(device, rounds=10)
    for case in cases:
        print(f"{now() - start:4.0f} s: {case.name}", flush=True)
        late = {"skipped": "time ran out, so run it with --only"} if now() - start > _LATEST_START else None
        results["cases"][case.name] = row = late or attempt(case, device, card, options.tokens, options.rehearse)
        if "profile" in row:
            profiles.append(f"{case.name}\n{row['plan']}\n{row.pop('profile')}")
        output.save(results, table(results), options.out / "benchmark")
        (options.out / "profile.txt").write_text("\n".join(profiles))
    print(table(results))
    sys.exit(any("failure" in row for row in results["cases"].values()))


def attempt(case: Case, device: str, card: Card | None, tokens: int, tiny: bool) -> dict[str, Any]:
    if missing := case.lacks(device):
        return {"skipped": f"it needs {missing}"}
    while True:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            with setups.one_rank(device) if case.setup in setups.DISTRIBUTED else contextlib.nullcontext():
                return measure(case, device, card, tokens, tiny)
        except torch.OutOfMemoryError:
            if tokens <= _FEWEST_TOKENS:
                return {"skipped": f"its three copies of the model do not fit this card with {tokens} tokens"}
            tokens //= 2
        except Exception as error:
            # Time on a GPU is dear, so one failure must not cost the other cases.
            traceback.print_exc()
            return {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}


def measure(case: Case, device: str, card: Card | None, tokens: int, tiny: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(device):
        model = case.build(tiny)
    shape = (2, 12) if tiny else (max(1, tokens // case.length), min(tokens, case.length))
    *warm_up, batch = (planted.random_batch(model, *shape, torch.device(device)) for _ in range(WARMUP + 1))
    # Inductor on a CPU would spend a minute in the C++ compiler.
    setup = "aot_eager" if tiny and case.setup == "inductor" else case.setup

    def prepared(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = setups.wrapped(model, setup, device)
        return model, torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.0, fused=True)

    original = copy.deepcopy(model).cpu() if case.has_peers else None
    exact = copy.deepcopy(model).float()
    for layer in exact.modules():
        # float() leaves a 4-bit layer computing in 16 bits.
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = torch.float32
    with _without_dropout(exact), exact_attention():
        exact(**batch).loss.backward()
    exact = setups.whole_gradients(exact)
    stock = Stock(*prepared(copy.deepcopy(model)), case.dtype, device)
    own = Auto(*prepared(model), {"dtype": case.dtype, **case.settings})
    row: dict[str, Any] = {"batch": shape, "warm_up_seconds": _seconds(own, warm_up) * WARMUP}
    pair = {"stock": stock, "autoprec": own}
    for name, method in pair.items():
        with _without_dropout(method.model):
            method.backward(batch)
        row[name] = {"gradient_error": gradient_error(setups.whole_gradients(method.model), exact)}
        method.update()
    del exact
    for name, method in pair.items():
        # Until now the weights had to stay those of `exact`.
        method.optimizer.param_groups[0]["lr"] = _RATE
        row[name]["update_seconds"] = statistics.median(_update_seconds(method, batch) for _ in range(_RUNS))

    steps = 1 if tiny else max(2, round(_TIMED_SECONDS / _RUNS / _seconds(stock, [batch])))
    runs: dict[str, list[float]] = {name: [] for name in pair}
    for index in range(1 if tiny else _RUNS):
        for name in pair if index % 2 else reversed(pair):
            runs[name].append(_seconds(pair[name], [batch] * steps))
    for name, seconds in runs.items():
        row[name] |= {"step_seconds": statistics.median(seconds), "runs": seconds}
    plan = own.engine.plan
    row |= {"plan": str(plan), "policies": Counter(map(str, plan.policies.values()))}
    # No dispatch mode can see into the compiled update.
    has_estimate = not (case.setup or case.settings.get("compile_update"))
    row["profile"] = ""
    for name, method in pair.items():
        if device == "cuda" and (profile := _profile(method, batch)):
            row[name]["kernel_seconds"], row["profile"] = profile[0], f"{row['profile']}{name}\n{profile[1]}"
        # Last, since tracing adds hooks, for which a run gives up its loss scale.
        row[name] |= _costs(method, batch, device, card if has_estimate else None)
    if not row["autoprec"]["gradient_error"] <= GROSS_ERROR:
        row["failure"] = "the gradient error is gross"
    if case.settings.get("compile_update") and update.attached[own.optimizer]._compiled._has_failed:
        row["failure"] = "the update was not compiled, so these are the eager one's times"
    row["peers"] = {}
    for name, peer in setups.peers(device, tiny).items() if original else ():
        with peer(copy.deepcopy(original).to(device)) as changed:
            method = Stock(*prepared(changed), case.dtype, device)
            _seconds(method, warm_up)
            seconds = statistics.median(_seconds(method, [batch] * steps) for _ in range(1 if tiny else _RUNS))
            profile = _profile(method, batch) if device == "cuda" else None
            row["peers"][name] = {"step_seconds": seconds} | ({"kernel_seconds": profile[0]} if profile else {})
    return row


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """The model stays in training mode, in which alone its layers are checkpointed."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Dropout) and layer.training]
    for layer in layers:
        layer.eval()
    yield
    for layer in layers:
        layer.train()


def _seconds(method: Method, batches: Sequence[Batch]) -> float:
    """The mean of a run of steps. It waits for the device only at its ends, so the host can run ahead."""
    start = now()
    for batch in batches:
        method.step(batch)
    return (now() - start) / len(batches)


def _update_seconds(method: Method, batch: Batch) -> float:
    """Of clipping and the optimizer alone."""
    method.backward(batch)
    start = now()
    method.update()
    return now() - start


def _costs(method: Method, batch: Batch, device: str, card: Card | None) -> dict[str, Any]:
    costs: dict[str, Any] = {"host_syncs": syncs_in(lambda: method.step(batch), device)}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        at_rest = torch.cuda.memory_allocated()
        method.step(batch)
        costs["step_bytes"] = torch.cuda.max_memory_allocated() - at_rest
    if card:
        with tracing(method.model.parameters()) as trace:
            method.step(batch)
        costs |= {"estimated_seconds": card.seconds(trace), "kernels": len(trace.kernels)}
        costs |= {"saved_bytes": trace.saved_bytes, "share_in_16_bits": trace.share_in_16_bits}
    return costs


def _profile(method: Method, batch: Batch) -> tuple[float, str] | None:
    """The seconds for which a step keeps the card busy, and its slowest kernels."""
    # Reading the host's events too would take a third of the benchmark's time.
    activities = torch.profiler.supported_activities() & {torch.profiler.ProfilerActivity.CUDA}
    if not activities:
        return None
    with torch.profiler.profile(activities=activities) as profile:
        _seconds(method, [batch])
    kernels = profile.key_averages()
    seconds = sum(kernel.self_device_time_total for kernel in kernels) / 1e6
    return seconds, kernels.table(sort_by="self_device_time_total", row_limit=15)


def table(results: dict[str, Any]) -> str:
    rows, notes = [], []
    for name, row in results["cases"].items():
        if "failure" in row:
            notes.append(f"**{name} failed**: {row['failure']}\n")
        if "skipped" in row:
            notes.append(f"{name} was skipped: {row['skipped']}.\n")
        if "plan" not in row:
            continue
        stock, own = row["stock"], row["autoprec"]
        for peer, figures in row["peers"].items():
            shares = ", and its kernels ".join(f"{seconds / stock[key]:.2f}" for key, seconds in figures.items())
            notes.append(f"{name}: against stock, a step under {peer} takes {shares}.\n")
        times, ratios = [], []
        for key in ("step_seconds", "kernel_seconds", "estimated_seconds"):
            times.append(f"{1e3 * stock[key]:.1f}" if key in stock else "")
        for key in ("step_seconds", "kernel_seconds", "estimated_seconds", "update_seconds", "step_bytes"):
            ratios.append(f"{own[key] / stock[key]:.2f}" if key in stock else "")
        rows.append(
            [
                name,
                ", ".join(f"{count} {policy}" for policy, count in row["policies"].items()),
                "{} × {}".format(*row["batch"]),
                *times,
                *ratios,
                f"{stock['host_syncs']} / {own['host_syncs']}",
                f"{output.percent(stock['gradient_error'])} / {output.percent(own['gradient_error'])}",
            ]
        )
    if "host" in results:
        notes.append(host.sentence(results["host"]) + "\n")
    estimates = f"Estimates are for a {card}." if (card := results["estimated_for"]) else "This card has no estimate."
    times = ["Stock step (ms)", "Its kernels", "Their estimate", "Step / stock", "Its kernels", "Their estimate"]
    times += ["Update / stock", "Step memory / stock"]
    header = ["Case", "Plan", "Batch", *times, "Syncs, stock / autoprec", "Gradient error, likewise"]
    return "\n".join([f"{results['machine']}. {estimates}\n", output.markdown(header, rows, words=2), *notes])


if __name__ == "__main__":
    main()

"""Running one scenario through one front end, and what must then hold. Under torchrun, the two-rank scenarios."""

import dataclasses
import gc
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from loops import whole
from support import assert_like_fp32, same_weights
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autoprec.backends.fsdp2 import is_fully_sharded
from benchmarks.instruments import HostSyncs, gradient_error, gradients
from conformance.front_ends import FRONT_ENDS, Job
from conformance.scenarios import SCENARIOS, WARMUP, Gated

CHECKED_EVENTS = ("plan_change", "scale", "bad_batch", "fp32_step", "search", "stop")


@dataclasses.dataclass
class Update:
    """What the optimizer was given, and how many forward passes and syncs there had been by then."""

    weights: dict
    gradients: dict
    forwards: int
    syncs: int


@dataclasses.dataclass
class Record:
    updates: list
    weights: dict
    state: dict
    events: list
    evaluation: float | None


def record(scenario, front_end, folder, backend, resume_from=None):
    model, updates, forwards, syncs = Gated(scenario.dropout), [], [], HostSyncs()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.5)
    model.head.register_forward_pre_hook(lambda *args: forwards.append(1))

    def note(values, found):
        updates.append(Update(values, found, len(forwards), syncs.count))

    def before_step(stepping, *args):
        # A distributed checkpoint is read into the state that such a step makes.
        if not stepping.param_groups[0]["lr"]:
            return
        found = {name: whole(weight.grad) for name, weight in model.named_parameters()}
        note({name: values.to(seen_as).float() for name, values in weights().items()}, found)

    if backend.startswith("zero"):
        import zero

        watching, weights = zero.watching(model, note), lambda: zero.whole_weights(model)
    else:
        watching, seen_as = (
            register_optimizer_step_pre_hook(before_step),
            torch.half if backend == "fsdp2" else torch.float,
        )

        def weights():
            for module in filter(is_fully_sharded, model.modules()):
                module.reshard()
            return {name: whole(weight) for name, weight in model.named_parameters()}

    folder.mkdir(parents=True, exist_ok=True)
    config = {"dtype": "fp16", "warmup_steps": WARMUP}
    job = Job(
        model, optimizer, scenario.batches, scenario.accumulation, scenario.evaluated, config, folder, backend=backend
    )
    job.checkpoint_step, job.resume_from = scenario.resume_after, resume_from
    with syncs, watching:
        engine, evaluation = front_end.run(job)
    if dist.is_initialized():
        dist.barrier()
    events = [json.loads(line) for line in (folder / "autoprec_events.jsonl").read_text().splitlines()]
    state = engine.state_dict()
    engine.remove()
    return Record(updates, weights(), state, events, evaluation)


def in_fp32(values):
    model = Gated()
    model.load_state_dict(values)
    return model


def check(scenario, front_end, folder, backend="ddp"):
    found = record(scenario, front_end, folder / "run", backend)
    size = scenario.accumulation * scenario.ranks
    steps = range(1, len(scenario.pattern) // size + 1)
    skipped = scenario.skipped + (() if front_end.repeats else scenario.lost)

    assert [event["step"] for event in found.events if event["kind"] == "step"] == list(steps)
    assert tuple(event["step"] for event in found.events if event["kind"] == "skip") == skipped, found.events
    told = {(event["kind"], event["step"]) for event in found.events if event["kind"] in CHECKED_EVENTS}
    assert told == set(scenario.events), told
    progress = found.state["progress"]
    assert (progress["steps"], progress["skipped_steps"], progress["warmup_left"]) == (len(steps), len(skipped), 0)

    errors = []
    for step, update in zip((step for step in steps if step not in skipped), found.updates, strict=True):
        exact = in_fp32(update.weights)
        for batch in scenario.batches[(step - 1) * size : step * size]:
            if (loss := exact(**batch)["loss"]).isfinite():
                (loss / size).backward()
        errors.append(gradient_error(update.gradients, gradients(exact)))
    if not scenario.dropout:
        assert_like_fp32(errors, 0.01)

    before, last = found.updates[-2:]
    if steps[-2] != scenario.resume_after:
        assert last.forwards - before.forwards == scenario.accumulation
        # A batch that DDP does not sync may need no check of its own.
        spare = front_end.syncs(scenario.accumulation) - (last.syncs - before.syncs)
        assert (
            backend != "ddp"
            or progress["steps_in_doubt"]
            or spare in range(scenario.accumulation if scenario.ranks > 1 else 1)
        )

    if scenario.evaluation:
        losses = [in_fp32(found.weights)(**batch)["loss"].item() for batch in scenario.evaluated]
        assert found.evaluation == pytest.approx(sum(losses) / len(losses), rel=1e-3)
    if scenario.resume_after:
        resumed = record(scenario, front_end, folder / "resumed", backend, folder / "run")
        assert len(resumed.updates) == len(steps) - scenario.resume_after
        assert same_weights(resumed.weights, found.weights)
        assert resumed.state == found.state
    if scenario.ranks > 1:
        both = [None, None]
        dist.all_gather_object(both, (found.state, found.weights))
        assert both[0][0] == both[1][0]
        assert same_weights(both[0][1], both[1][1])


def pairs(ranks):
    return [
        (name, front)
        for name, scenario in SCENARIOS.items()
        for front, front_end in FRONT_ENDS.items()
        if scenario.ranks == ranks and (front_end.evaluates or not scenario.evaluation)
    ]


def on_engines():
    """Each scenario with each engine. The front ends, and the stages of ZeRO, take turns."""
    fronts = ["trainer", "accelerate", "own loss", "own step"]
    return [
        (name, fronts[(index + shift) % 4], backend)
        for index, name in enumerate(SCENARIOS)
        for shift, backend in enumerate(["fsdp2", f"zero{index % 2 + 1}", "zero3"])
    ]


if __name__ == "__main__":
    gc.freeze()
    dist.init_process_group("gloo")
    for name, front, backend in on_engines() if sys.argv[2:] else [(*pair, "ddp") for pair in pairs(2)]:
        folder = Path(sys.argv[1], name, front, backend)
        for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
            os.environ.pop(variable, None)
        try:
            check(SCENARIOS[name].on(backend), FRONT_ENDS[front], folder, backend)
        except BaseException:
            (folder / "failed").write_text(traceback.format_exc())
            raise
        dist.barrier()
        (folder / "passed").touch()
    dist.destroy_process_group()

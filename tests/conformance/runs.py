"""Any small model through any front end, with each applied step held against fp32."""

import copy
import dataclasses
import json

import torch

from benchmarks.instruments import gradient_error, gradients
from conformance.front_ends import FRONT_ENDS, Job

# One for each way to drive a session. The other front ends do so as accelerate does.
EVERY = ["plain", "trainer", "own step", "accelerate"]


def cost(front_end):
    """The steps that a fault in a steady backward pass costs. Only `AutoPrec` has a closure that it may repeat."""
    return int(not FRONT_ENDS[front_end].repeats)


@dataclasses.dataclass
class Run:
    engine: object
    # By step number, for the steps that were applied.
    errors: dict
    events: list

    def told(self, *kinds):
        return [event for event in self.events if event["kind"] in kinds]


def run(front_end, model, batches, folder, after_step=None, dtype="fp16", **config):
    """`model` takes a batch's tensors by name and returns {"loss": ...}. Its weights stay as they are, apart from
    what `after_step(model, applied steps so far)` does to them."""
    exact, updates = copy.deepcopy(model).float(), []
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)

    def note(*args):
        updates.append(copy.deepcopy((model.state_dict(), gradients(model))))

    optimizer.register_step_pre_hook(note)
    if after_step:
        optimizer.register_step_post_hook(lambda *args: after_step(model, len(updates)))
    folder.mkdir(parents=True, exist_ok=True)
    engine, _ = FRONT_ENDS[front_end].run(Job(model, optimizer, batches, 1, [], {"dtype": dtype, **config}, folder))
    engine.remove()
    events = [json.loads(line) for line in (folder / "autoprec_events.jsonl").read_text().splitlines()]
    skipped = {event["step"] for event in events if event["kind"] == "skip"}
    errors = {}
    for step, (state, found) in zip((n for n in range(1, len(batches) + 1) if n not in skipped), updates, strict=True):
        exact.load_state_dict(state)
        exact.zero_grad()
        exact(**batches[step - 1])["loss"].backward()
        expected = gradients(exact)
        is_zero = not any(gradient.any() for gradient in (*expected.values(), *found.values()))
        errors[step] = 0.0 if is_zero else gradient_error(found, expected)
    return Run(engine, errors, events)

"""Random models and batches, made of the ways in which 16 bits go wrong."""

import tempfile
from pathlib import Path

import mechanisms
import torch
from conformance.runs import EVERY, run
from hypothesis import given, settings
from hypothesis import strategies as st
from mechanisms import Regression, batches

TOLERANCE, STEPS = 0.05, 7
PARTS = ["Healthy", "Hot", "Offset", "Saturating", "Spectral", "Checking", "Faint", "Timed"]
# An outlier among the labels, tied rewards, a tiny loss, a huge one, and large features.
UNUSUAL = [{"label": 1e9}, {"factor": 0.0}, {"factor": 1e-7}, {"factor": 1e5}, {"size": 30.0}]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=3),
    unusual=st.dictionaries(st.integers(1, STEPS), st.sampled_from(UNUSUAL), max_size=2),
    dtype=st.sampled_from(["fp16", "bf16"]),
    front_end=st.sampled_from(EVERY),
    frozen=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_applied_step_is_within_tolerance_or_the_user_was_told(parts, unusual, dtype, front_end, frozen, seed):
    model = Regression(*(getattr(mechanisms, name) for name in parts), seed=seed)
    if frozen:
        model.first.to(torch.float16 if dtype == "fp16" else torch.bfloat16).requires_grad_(False)
    data = batches(STEPS, **{f"step{step}": changes for step, changes in unusual.items()})
    with tempfile.TemporaryDirectory() as folder:
        found = run(front_end, model, data, Path(folder), dtype=dtype, verify_every=1)

    # Only a backward pass that cannot be replayed may cost its step, and only an unusual batch's.
    assert set(range(1, STEPS + 1)) - found.errors.keys() <= unusual.keys()
    # The measured error comes from a sketch, and may be a little under the true one.
    told = {event["step"] for event in found.told("verify") if event.get("error", 1.0) > 0.8 * TOLERANCE}
    inexact = {step for step, error in found.errors.items() if error > TOLERANCE}
    assert inexact <= told, (found.errors, str(found.engine.plan))
    assert len(inexact) <= 2 or found.told("inexact")

"""Random models and batches, made of the ways in which 16 bits go wrong."""

import tempfile
from pathlib import Path

import mechanisms
import torch
from conformance.runs import EVERY, run
from hypothesis import given, settings
from hypothesis import strategies as st
from mechanisms import Regression, batches
from support import stock_gradients

TOLERANCE, STEPS = 0.05, 7
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
PARTS = ["Healthy", "Hot", "Offset", "Saturating", "Spectral", "Checking", "Faint", "Timed"]
# An outlier among the labels, tied rewards, a tiny loss, a huge one, and large features.
UNUSUAL = [{"label": 1e9}, {"factor": 0.0}, {"factor": 1e-7}, {"factor": 1e5}, {"size": 30.0}]


def stock_applies(model, batch, dtype):
    try:
        found = stock_gradients(model, batch, 2.0**16 if dtype == "fp16" else 1.0, DTYPES[dtype])
    except (RuntimeError, ValueError):
        return False
    return all(gradient.isfinite().all() for gradient in found.values())


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=3),
    unusual=st.dictionaries(st.integers(1, STEPS), st.sampled_from(UNUSUAL), max_size=2),
    dtype=st.sampled_from(["fp16", "bf16"]),
    front_end=st.sampled_from(EVERY),
    frozen=st.booleans(),
    every=st.sampled_from([1, "auto"]),
    seed=st.integers(0, 99),
)
def test_every_applied_step_is_within_tolerance_or_the_user_was_told(
    parts, unusual, dtype, front_end, frozen, every, seed
):
    model = Regression(*(getattr(mechanisms, name) for name in parts), seed=seed)
    if frozen:
        model.first.to(DTYPES[dtype]).requires_grad_(False)
    data = batches(STEPS, **{f"step{step}": changes for step, changes in unusual.items()})
    of_stock = {step for step, batch in enumerate(data, 1) if stock_applies(model, batch, dtype)}
    with tempfile.TemporaryDirectory() as folder:
        found = run(front_end, model, data, Path(folder), dtype=dtype, verify_every=every)

    # Only a backward pass that cannot be replayed may cost its step, and only an unusual batch's.
    assert set(range(1, STEPS + 1)) - found.errors.keys() <= unusual.keys()
    # And then only one that stock loses too, at the scale at which it starts.
    assert of_stock <= found.errors.keys()
    # The measured error comes from a sketch, and may be a little under the true one.
    told = {event["step"] for event in found.told("verify") if event.get("error", 1.0) > 0.8 * TOLERANCE}
    inexact = {step for step, error in found.errors.items() if error > TOLERANCE}
    # Unless every step is checked, a single unusual batch may be inexact unnoticed.
    unchecked = set() if every == 1 else unusual.keys()
    assert inexact <= told | unchecked, (found.errors, str(found.engine.plan))
    assert len(inexact) <= 2 or found.told("inexact")

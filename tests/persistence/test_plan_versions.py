"""Saved plans of every version open, and mean what they meant."""

import json
from pathlib import Path

import pytest

from autoprec import AutoPrecError, Plan, Policy

SAMPLES = Path(__file__).parents[1] / "samples"


def test_a_version_1_plan_opens_whole():
    saved, plan = json.loads((SAMPLES / "v1/autoprec_plan.json").read_text()), Plan.load(SAMPLES / "v1")
    assert plan.to_dict() == {**saved, "version": 2, "estimate": None, "unverified": None}
    assert Policy.RESCALED in plan.policies.values()


def test_a_version_2_plan_opens_whole():
    saved, plan = json.loads((SAMPLES / "v2/autoprec_plan.json").read_text()), Plan.load(SAMPLES / "v2")
    assert plan.to_dict() == saved
    assert (plan.dtype, plan.fast) == (Policy.BF16, Policy.FP16)
    assert {Policy.FP32_RESULT, Policy.CENTRED} <= set(plan.policies.values())
    assert "fp16 in place of bf16" in str(plan)
    assert "longer than stock's (estimated for the T4)" in str(plan)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "fp32-result"}, "must be fp16, bf16 or fp32"),
        ({"entries": [{"module": "*", "policy": "fp32"}]}, "use `overrides`"),
        ({"estimate": {"card": "T4"}}, "'cost' is missing"),
        ({"estimate": 1.02}, "damaged"),
        ({"measured": {"card": "T4", "step_seconds": 0.1}}, "'peak_bytes' is missing"),
    ],
)
def test_a_wrong_edit_is_explained(changes, message):
    with pytest.raises(AutoPrecError, match=message):
        Plan.from_dict({**Plan.load(SAMPLES / "v2").to_dict(), **changes})


def test_a_plan_with_fusions_and_storage_opens_whole():
    saved, plan = json.loads((SAMPLES / "v3/autoprec_plan.json").read_text()), Plan.load(SAMPLES / "v3")
    assert plan.to_dict() == saved
    assert plan.fused == ("norm", "gated", "rotary", "cross-entropy")
    assert {one.extra_bits for one in plan.storage} == {0, 16}

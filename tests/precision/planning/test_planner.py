"""The planner, the loss scale and the cost model on profiles written by hand. No model runs here."""

import dataclasses
import math

import pytest

from autoprec.core.plan.plan import Entry, Estimate, ModelId, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.plan.profile import INPUT, OUTPUT, ModuleProfile, Range, Work
from autoprec.precision.planning.cost import A100, T4, Costs, card_of
from autoprec.precision.planning.planner import Planner
from autoprec.precision.planning.scale import STOCK_SCALE, first_scale, fitting_scale

FP16, BF16 = (Plan(dtype, ModelId("M", 1, "")) for dtype in (Policy.FP16, Policy.BF16))
PLANNER = Planner(headroom=4.0, allow_bf16=False)


def around(value):
    return Range(value, value, {math.floor(math.log2(value)): 8}, 8)


def layer(input=1.0, output=1.0, flops=1.0, **changes):
    return ModuleProfile(caller="", linear=True, flops=flops, peaks={INPUT: input, OUTPUT: output}, **changes)


def having(plan, policies, cause="overflow"):
    return plan.widened(Entry(name, policy, cause, "") for name, policy in policies.items())


@pytest.mark.parametrize(
    ("module", "policy"),
    [
        (layer(output=16_000), None),
        (layer(output=17_000), Policy.FP32_RESULT),
        (layer(input=17_000), Policy.RESCALED),
        (layer(input=1e5, output=1e6), Policy.RESCALED),
        (layer(output=1e6, weight=around(1e5)), Policy.RESCALED),
        (dataclasses.replace(layer(output=1e6), linear=False), Policy.FP32),
    ],
    ids=["within-headroom", "result", "input", "both", "weight", "convolution"],
)
def test_a_product_gets_the_cheapest_policy_that_holds_it(module, policy):
    assert PLANNER.cover_products(FP16, {"a": module}).policies.get("a") is policy


def test_range_matters_to_a_bf16_run_only_once_it_has_gone_over_to_fp16():
    profile, in_fp16 = {"a": layer(output=1e6)}, having(BF16, {EVERYWHERE: Policy.FP16})
    assert PLANNER.cover_products(BF16, profile) == BF16
    assert PLANNER.cover_products(in_fp16, profile).policies["a"] is Policy.FP32_RESULT
    assert (BF16.needs_scale, in_fp16.needs_scale, in_fp16.dtype) == (False, True, Policy.BF16)


def test_a_layer_that_keeps_failing_goes_up_step_by_step_and_then_its_caller_does():
    profile, plan, seen = {"": ModuleProfile(leaf=False), "a": layer(output=1e6)}, FP16, []
    for _ in range(4):
        plan = PLANNER.cover_faults(plan, profile, [("a", "mm#1")])
        seen.append(plan.policies)
    steps = [{"a": policy} for policy in (Policy.FP32_RESULT, Policy.RESCALED, Policy.FP32)]
    assert seen == [*steps, {"a": Policy.FP32, "": Policy.FP32}]


def test_the_source_of_a_large_value_is_widened_before_what_carries_it():
    profile = {name: ModuleProfile(leaf=False, peaks={site: 1e6}) for name, site in (("a", "mul#1"), ("b", "add#1"))}
    plan = PLANNER.cover_operations(FP16, profile, [("a", "mul#1"), ("b", "add#1")])
    assert plan.policies == {"a": Policy.FP32}
    assert PLANNER.cover_operations(plan, profile, []) == plan
    assert PLANNER.cover_operations(plan, profile, [("b", "add#1")]).policies.keys() == {"a", "b"}


def test_a_plan_never_narrows_and_an_override_stays():
    plan = having(having(FP16, {"a": Policy.RESCALED}), {"b": Policy.FP16}, cause="override")
    assert having(plan, {"a": Policy.FP32_RESULT, "b": Policy.FP32}) == plan


def test_an_estimate_lasts_only_as_long_as_the_policies():
    plan = dataclasses.replace(having(FP16, {"a": Policy.RESCALED}), estimate=Estimate("T4", 1.0, 3.0, 1.0))
    assert having(plan, {"a": Policy.RESCALED}).estimate == plan.estimate
    assert having(plan, {"a": Policy.FP32}).estimate is None


def test_the_scale_suits_most_of_the_work_and_the_rest_is_rescaled():
    profile = {"": ModuleProfile(), "big": layer(flops=9, gradient=around(1e-3)), "odd": layer(gradient=around(1e-17))}
    plan, scale = first_scale(having(FP16, {"odd": Policy.FP32_RESULT}), profile, PLANNER)
    assert (plan.policies, scale) == ({"odd": Policy.RESCALED}, STOCK_SCALE)


@pytest.mark.parametrize(
    ("policy", "limits"), [(Policy.FP32_RESULT, True), (Policy.CENTRED, True), (Policy.RESCALED, False)]
)
def test_only_gradients_that_are_rounded_as_they_come_limit_the_scale(policy, limits):
    scale = fitting_scale(having(FP16, {"a": policy}), {"a": layer(gradient=around(64.0))}, STOCK_SCALE, 4.0)
    assert scale == (32 if limits else STOCK_SCALE)


def square(width, rows):
    work = Work(calls=1, inputs=rows * width, outputs=rows * width, rows=rows, weights=width**2, trained=True)
    return layer(flops=2.0 * rows * width**2, work=work)


def test_policies_cost_more_in_their_order_and_fp32_most_where_16_bits_are_fastest():
    profile = {"a": square(2048, 4096), "head": square(2048, 4096)}
    shares = {}
    for card in (T4, A100):
        added = [Costs(card, profile).added("a", p) for p in (Policy.FP32_RESULT, Policy.RESCALED, Policy.FP32)]
        assert 0 < added[0] < added[1] < added[2] / 4
        shares[card] = added[2] / card.seconds(0, 3 * profile["a"].flops)
    assert (shares[T4], shares[A100]) == pytest.approx((7, 15), rel=0.05)


def test_a_rehearsal_counts_a_small_batch_as_a_t4_would_a_real_one():
    small, real = ({"a": square(512, rows), "head": square(512, rows)} for rows in (64, 4096))
    for policy in (Policy.FP32_RESULT, Policy.RESCALED, Policy.FP32):
        assert Costs.in_rehearsal(small).added("a", policy) == pytest.approx(Costs(T4, real).added("a", policy))


def test_an_unlisted_card_counts_as_the_one_before_it():
    assert [card_of(capability).name for capability in ((5, 2), (7, 5), (8, 7), (12, 0))] == [
        "P100",
        "T4",
        "A10",
        "H100",
    ]

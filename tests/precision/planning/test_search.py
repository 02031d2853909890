"""The search against made-up models, whose error and costs are known functions of the plan."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoprec.core.plan.plan import Entry, ModelId, Plan
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.profile import ModuleProfile, Work
from autoprec.precision.planning.search import Search

EMPTY = Plan(Policy.FP16, ModelId("M", 1, ""))
TOLERANCE = 0.05
COSTS = {Policy.FP32_RESULT: 0.005, Policy.CENTRED: 0.005, Policy.RESCALED: 0.02, Policy.FP32: 0.1}
LAYERS = [f"h.{index}.{kind}" for index in range(12) for kind in ("qkv", "out", "up")]


class Model:
    """Each layer adds an error from its rounded result, and one from its rounded operands, which only fp32 removes."""

    def __init__(self, results, operands=None, scores=None, costs=None):
        self.results, self.operands, self.costs, self.trials = results, operands or {}, costs or {}, 0
        scores = {**self.operands, **results, **(scores or {})}
        self.profile = {n: ModuleProfile(linear=True, flops=1.0, sensitivity=scores.get(n, 1e-4)) for n in LAYERS}

    def error(self, plan):
        policies = plan.policies
        results = (error for name, error in self.results.items() if policies.get(name, Policy.FP16) is Policy.FP16)
        operands = (error for name, error in self.operands.items() if policies.get(name) is not Policy.FP32)
        return math.hypot(*results, *operands)

    def measure(self, plan):
        self.trials += 1
        return self.error(plan)

    def cost(self, name, policy):
        return self.costs.get(name, 1.0) * COSTS[policy]

    def total(self, plan):
        return sum(self.cost(*item) for item in plan.policies.items())

    def search(self, plan=EMPTY, budget=11, **options):
        return Search(plan, self.profile, self.measure, self.cost, budget).run(self.error(plan), TOLERANCE, **options)


def test_the_guilty_layers_get_the_cheap_remedy_and_little_else_is_spent():
    model = Model({"h.3.qkv": 0.5, "h.9.qkv": 0.2})
    plan, error = model.search()
    assert plan.policies["h.3.qkv"] is plan.policies["h.9.qkv"] is Policy.FP32_RESULT
    assert error == 0
    assert model.total(plan) <= 0.02


def test_fp32_is_used_where_nothing_cheaper_helps_and_only_there():
    plan, error = Model({"h.3.qkv": 0.5}, operands={"h.5.up": 0.3}).search()
    assert error < TOLERANCE
    assert plan.policies["h.5.up"] is Policy.FP32
    assert {name for name, policy in plan.policies.items() if policy is Policy.FP32} <= {"h.5.up", "h.3.qkv"}


@pytest.mark.parametrize(("dear", "cheap"), [("h.0.qkv", "h.0.out"), ("h.0.out", "h.0.qkv")])
def test_of_two_cures_it_takes_the_one_that_costs_less_time(dear, cheap):
    plan, error = Model({dear: 0.028, cheap: 0.05}, scores={dear: 0.05}, costs={dear: 40}).search()
    assert error < TOLERANCE
    assert cheap in plan.policies
    assert dear not in plan.policies


def test_the_margin_alone_is_not_worth_fp32():
    plan, error = Model({"h.3.qkv": 0.5}, operands={"h.5.up": 0.04}).search()
    assert error == 0.04
    assert Policy.FP32 not in plan.policies.values()


def test_a_kind_of_layer_that_the_ranking_overrates_is_taken_out_again():
    plan, _ = Model({"h.3.qkv": 0.5}, scores={name: 1.0 for name in LAYERS if name.endswith("up")}).search()
    assert "h.3.qkv" in plan.policies
    assert not any(name.endswith("up") for name in plan.policies)


def test_no_remedy_is_taken_out_for_a_lucky_trial():
    model = Model({"h.3.qkv": 0.3}, operands={"h.5.up": 0.047}, scores={"h.5.up": 5.0}, costs={"h.5.up": 0.25})

    def lucky(plan):
        is_small = "h.3.qkv" in plan.policies and len(plan.policies) < len(LAYERS)
        return 0.02 if is_small else model.error(plan)

    plan, _ = Search(EMPTY, model.profile, lucky, model.cost, 11).run(model.error(EMPTY), TOLERANCE)
    assert model.error(plan) < 0.02


def test_attention_gets_centred_keys_if_it_has_the_fused_kernel_and_fp32_if_not():
    for keys, expected in ((64, Policy.CENTRED), (0, Policy.FP32)):
        model = Model({"h.0.attention": 0.5})
        model.profile["h.0.attention"] = ModuleProfile(leaf=False, flops=1.0, sensitivity=0.5, work=Work(keys=keys))
        assert model.search()[0].policies["h.0.attention"] is expected


def test_a_limit_on_the_cost_ends_the_search_after_one_trial():
    model = Model(dict.fromkeys(LAYERS, 0.1))
    assert model.search(max_slowdown=0.05) == (EMPTY, model.error(EMPTY))
    assert model.trials == 1


def test_what_does_not_help_is_not_adopted_and_an_override_is_never_touched():
    plan = EMPTY.widened([Entry("h.3.qkv", Policy.FP16, "override", "")])
    assert Model({"h.3.qkv": 0.5}).search(plan) == (plan, 0.5)


ERRORS = st.dictionaries(st.sampled_from(LAYERS), st.floats(0.001, 2.0), max_size=8)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(ERRORS, ERRORS, ERRORS, st.integers(1, 11))
def test_it_keeps_its_budget_reports_the_true_error_and_reaches_the_tolerance(results, operands, scores, budget):
    model = Model({**results, "h.0.up": 0.06}, operands, scores)
    plan, error = model.search(budget=budget)
    # Once a trial has passed, the bisection goes to its end: 5 triplings of the cost, and 7 halvings of 72 moves.
    # Two more trials take groups out.
    assert model.trials <= budget + 5 + 7 + 2
    assert error == model.error(plan) <= TOLERANCE

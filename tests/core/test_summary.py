"""The verdict on stock follows from measurements, and agrees with what stock then does."""

import dataclasses
import itertools
import logging
from pathlib import Path

import cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import engine_for

import autoprec
from autoprec import AutoPrec, Plan, Policy
from autoprec.core.plan.fusions import Fusion
from autoprec.core.plan.plan import Entry, ModelId, Timing, rounding_reason
from autoprec.weights.measuring import stock_seconds

PLAN = Plan(Policy.FP16, ModelId("Net", 1, ""), gradient_error=0.002)
OVERFLOW = Entry("a", Policy.FP32_RESULT, "overflow", "output reaches 1e5", {"peak": 1e5})
NEAR = Entry("b", Policy.FP32_RESULT, "overflow", "output reaches 4e4", {"peak": 4e4})
INEXACT = Entry("c", Policy.FP32, "accuracy", rounding_reason(0.67))
IN_FP16 = Entry("*", Policy.FP16, "accuracy", "bf16 keeps too few bits for this model; the gradient error was 579%")


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "Stock fp16 would have been fine"),
        ({"entries": (NEAR, INEXACT, OVERFLOW)}, "Stock fp16 would have overflowed: in a, output reaches 1e5."),
        ({"entries": (NEAR, INEXACT)}, "Stock fp16 would have been inexact: the gradient error was 67%."),
        ({"entries": (NEAR,)}, "Stock fp16 would have been at risk: in b, output reaches 4e4."),
        ({"entries": (IN_FP16, OVERFLOW), "dtype": Policy.BF16}, "Stock bf16 would have been inexact: the gradient"),
        ({"entries": (Entry("d", Policy.FP32, "override", ""),)}, "Stock fp16 was not measured"),
        ({"gradient_error": 0.3}, "Stock fp16 would have been inexact, as this run is"),
        ({"gradient_error": None, "unverified": "why."}, "Stock fp16 could not be judged"),
        ({"loss_scale": 2.0**24}, "Stock fp16 would have been at risk"),
    ],
)
def test_the_gravest_finding_comes_first(changes, verdict):
    assert str(dataclasses.replace(PLAN, **changes)).startswith(f"autoprec: {verdict}")


def test_a_plan_that_has_measured_nothing_has_no_verdict():
    assert dataclasses.replace(PLAN, gradient_error=None).verdict is None


def test_plans_of_earlier_releases_have_one():
    paths = list((Path(__file__).parents[1] / "samples").rglob("*plan*.json"))
    assert paths
    assert all(Plan.load(path).verdict.startswith("Stock ") for path in paths)


def train(engine, model, steps, scheduler=None):
    for seed in range(steps):
        engine.backward(lambda seed=seed: model(**cases.batch(seed)).loss)
        engine.step()
        if scheduler:
            scheduler.step()


def test_a_run_says_that_it_warms_up_then_its_verdict_and_so_does_one_from_its_plan(caplog, tmp_path):
    caplog.set_level(logging.INFO, "autoprec")
    model = cases.mt5()
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), 0.0), {"dtype": "fp16"}, output_dir=tmp_path)
    train(engine, model, 3)
    assert caplog.text.count("warming up") == 1
    assert caplog.text.index("warming up") < caplog.text.index("Stock fp16 would have overflowed")
    caplog.clear()
    train(engine_for(model := cases.mt5(), plan=engine.plan), model, 2)
    assert (caplog.text.replace("\n    ", " ").count(engine.plan.verdict), "warming up" in caplog.text) == (1, False)
    report = autoprec.report(tmp_path)
    assert str(report).splitlines()[1] == engine.plan.verdict
    assert report._repr_html_().index("would have overflowed") < report._repr_html_().index("Ranges by layer")


def test_adapters_count_with_the_layers_that_they_adapt():
    layers = sum(isinstance(module, torch.nn.Linear) for module in cases.causal().modules())
    train(engine := engine_for(model := cases.lora(cases.causal())), model, 1)
    assert f"for {layers} of {layers} linear layers" in str(engine.plan)


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-5, True), (1e-2, False)])
def test_the_share_of_an_update_that_stock_keeps_is_that_of_a_stock_run(rate, is_lost):
    def flat(model):
        return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])

    model, stock, exact = cases.causal().bfloat16(), cases.causal().bfloat16(), cases.causal().bfloat16().float()
    start = flat(stock)
    for one in (stock, exact):
        one(**cases.batch(0)).loss.backward()
        torch.optim.AdamW(one.parameters(), rate).step()
    train(engine := AutoPrec(model, torch.optim.AdamW(model.parameters(), rate), {"dtype": "bf16"}), model, 1)
    update, rounded = flat(exact) - start, flat(stock) - start
    assert engine.plan.updates.kept == pytest.approx(float(rounded @ update / (update @ update)), abs=0.03)
    assert ("would keep" in engine.plan.verdict, "fine" in engine.plan.verdict) == (is_lost, not is_lost)
    assert Plan.from_dict(engine.plan.to_dict()).updates == engine.plan.updates


def test_that_share_waits_for_the_learning_rate_and_stock_is_not_called_fine_meanwhile(caplog):
    caplog.set_level(logging.INFO, "autoprec")
    model = cases.causal().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    engine = AutoPrec(model, optimizer, {"dtype": "bf16"})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 8)
    train(engine, model, 4, scheduler)
    assert "may lose updates" in engine.plan.verdict
    train(engine, model, 2, scheduler)
    assert caplog.text.count("step 5: Stock bf16 would have had sound gradients, but its bf16 weights") == 1


def test_a_notebook_gets_a_table_in_which_names_are_only_text():
    page = dataclasses.replace(PLAN, entries=(dataclasses.replace(OVERFLOW, module="<b>a"),))._repr_html_()
    assert ("<table>" in page, "&lt;b&gt;a</td>" in page, "<b>a" in page) == (True, True, False)


NAMES = st.text("abc_.0123", min_size=1, max_size=120)
WIDE = [Policy.FP32, Policy.BF16, Policy.RESCALED, Policy.FP32_RESULT, Policy.CENTRED]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(NAMES, st.sampled_from(WIDE), max_size=40), st.sampled_from([None, "a long reason " * 30]))
def test_any_summary_fits_twelve_lines_of_a_terminal(policies, unverified):
    saved = Plan.load(Path(__file__).parents[1] / "samples/v3/checkpoint-4")
    entries = tuple(Entry(name, policy, "overflow", "output reaches 99,999 " * 4) for name, policy in policies.items())
    timing = Timing("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1.0, 1.0)
    plan = dataclasses.replace(
        saved, entries=entries, unverified=unverified, timing=timing, fusions=(Fusion("lora", 3),)
    )
    lines = str(plan).splitlines()
    assert len(lines) <= 12
    assert max(map(len, lines)) <= 80
    assert any(str(policy) in str(plan) for policy in policies.values()) or not policies


def test_the_summary_counts_the_optimizer_in_a_measured_step_and_a_saved_plan_keeps_that(monkeypatch, tmp_path):
    # Each timed stretch takes a second, but stock's update only a quarter.
    ticks = itertools.count()
    for home in ("precision.profiling.probe", "weights.update", "weights.measuring"):
        monkeypatch.setattr(f"autoprec.{home}.now", lambda device: next(ticks))
    monkeypatch.setattr("autoprec.weights.update.stock_seconds", lambda weights: stock_seconds(weights) * 0 + 0.25)
    model = cases.causal(hidden_size=512, intermediate_size=4096).bfloat16()
    engine = AutoPrec(model, torch.optim.AdamW(model.parameters(), 1e-5), {"dtype": "bf16"})
    train(engine, model, 1)
    assert "A step takes 60% longer than stock's (measured on this CPU)." in str(engine.plan)
    assert "update error" not in str(engine.plan)
    engine.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").timing == engine.plan.timing

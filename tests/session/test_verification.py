"""Gradients are held against fp32 through the whole run, and only what was measured is claimed."""

import itertools
import math

import cases
import mechanisms
import pytest
import torch
from conformance.runs import EVERY, cost, run
from loops import loop, outside_loss
from mechanisms import Healthy, Offset, Regression, Timed, batch, batches
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    events,
    logged,
    loss_of,
    same_weights,
    stock_error,
    trained,
    weights,
)
from torch import nn

from autoprec import AutoPrecAccelerator, AutoPrecConfig, AutoPrecError, Plan
from autoprec.precision.profiling.fp32 import InFp32
from autoprec.tools.cli import main


def drifting(steps, to, after=0):
    """The offset grows by one factor on every step from `after` on."""

    def drift(model, step):
        model.parts[0][0].bias.data.fill_(to ** (max(step - after, 0) / (steps - after)))

    return drift


@pytest.mark.parametrize("front_end", EVERY)
def test_an_error_that_grows_after_warm_up_is_noticed_and_cured(front_end, tmp_path):
    found = run(front_end, Regression(lambda: Offset(0)), batches(110), tmp_path, drifting(110, 300), "bf16")
    assert stock_error(Regression(lambda: Offset(300)), batch(), dtype=torch.bfloat16) > 0.3
    assert found.told("plan_change")
    assert max(list(found.errors.values())[-10:]) < 0.05
    assert found.engine.plan.gradient_error == found.told("verify")[-1]["error"] < 0.05


@pytest.mark.slow
def test_a_long_drift_leaves_few_inexact_steps(tmp_path):
    assert stock_error(Regression(lambda: Offset(3e5)), batch(), dtype=torch.bfloat16) > 10
    found = run(
        "plain", Regression(lambda: Offset(0)), batches(2000), tmp_path, drifting(2000, 3e5, after=1200), "bf16"
    )
    assert sum(error > 0.1 for error in found.errors.values()) <= 100
    assert found.errors[2000] < 0.05


def test_an_offset_that_no_layers_output_shows_is_noticed(tmp_path):
    class Shifted(nn.Module):
        def __init__(self, offset=0.0):
            super().__init__()
            self.offset = nn.Parameter(torch.full((1, 1, mechanisms.WIDTH), offset))

        def forward(self, values):
            return nn.functional.layer_norm(values + self.offset.to(values.dtype), values.shape[-1:])

    def drift(model, step):
        model.parts[0].offset.data.fill_(300.0 * (step > 5))

    assert stock_error(Regression(lambda: Shifted(300.0)), batch(), dtype=torch.bfloat16) > 0.3
    found = run("plain", Regression(Shifted), batches(30), tmp_path, drift, "bf16")
    assert found.errors[30] < 0.05


def test_the_key_bias_of_an_attention_layer_grows(tmp_path):
    def model(bias):
        found = cases.causal("gpt2", num_hidden_layers=1, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
        found.transformer.h[0].attn.c_attn.weight.data *= 8
        return grow(found, bias)

    def grow(model, step):
        model.transformer.h[0].attn.c_attn.bias.data[32:64] = min(step * 20, 1000)
        return model

    assert stock_error(model(50), cases.batch(), dtype=torch.bfloat16) > 0.3
    found = run("plain", model(0), [cases.batch(seed) for seed in range(55)], tmp_path, grow, "bf16")
    assert found.errors[55] < 0.05


@pytest.mark.parametrize(("every", "steps"), [(None, [1]), (4, [1, 5, 9]), ("auto", [1])])
def test_verify_every_sets_the_steps_that_are_checked(every, steps, tmp_path):
    found = run("trainer", Regression(Healthy), batches(10), tmp_path, warmup_steps=1, verify_every=every)
    assert [event["step"] for event in found.told("verify")] == steps
    for event in found.told("verify"):
        assert event["error"] == pytest.approx(found.errors[event["step"]], rel=0.25)


def test_checks_go_on_when_a_trainer_trains_again(tmp_path):
    extra = {"autoprec": {"verify_every": 4, "warmup_steps": 1}}
    trained(Regression(), cases.rows(batches(6)), tmp_path, extra=extra).train()
    assert [event["step"] for event in events(tmp_path, "verify")] == [1, 5, 3]


@pytest.mark.parametrize("value", [0, -3, 2.5, "often", True])
def test_a_wrong_verify_every_is_explained(value):
    with pytest.raises(AutoPrecError, match="use auto, a number of steps, or None"):
        AutoPrecConfig(verify_every=value)


def test_checks_reach_the_log_and_the_report_and_change_no_weight(tmp_path, capsys):
    def train(name, every, **settings):
        extra = {"autoprec": {"verify_every": every, "warmup_steps": 1}}
        data = cases.rows([cases.batch(seed) for seed in range(7)])
        return trained(cases.causal(attention_dropout=0.1), data, tmp_path / name, extra=extra, **settings)

    checked = train("run", 3, save_strategy="steps", save_steps=2)
    assert logged(checked, "gradient_error") == [event["error"] for event in events(tmp_path / "run", "verify")]
    assert [entry["step"] for entry in checked.state.log_history if "gradient_error" in entry] == [1, 4, 7]
    assert same_weights(weights(checked.model), weights(train("unchecked", None).model))
    resumed = train("resumed", 3, resume=str(tmp_path / "run/checkpoint-2"))
    assert resumed.autoprec.state_dict() == checked.autoprec.state_dict()
    assert main(["report", str(tmp_path / "run"), "--html", str(tmp_path / "page.html")]) == 0
    assert "at the last check" in capsys.readouterr().out
    assert "Gradient error by step" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("front_end", EVERY)
def test_a_zero_gradient_verifies_nothing_and_uses_up_no_warm_up(front_end, tmp_path):
    tied = {f"step{step}": {"factor": 0.0} for step in range(1, 5)}
    assert stock_error(Regression(Offset), batch()) > 0.1
    early = run(front_end, Regression(Offset), batches(4, **tied), tmp_path / "early")
    assert early.engine.plan.gradient_error is None
    assert "not verified: the gradient was zero" in str(early.engine.plan)
    assert early.engine.state_dict()["progress"]["warmup_left"] == 3
    later = run(front_end, Regression(Offset), batches(8, **tied), tmp_path / "later")
    assert max(later.errors.values()) < 0.05
    assert (later.told("plan")[0]["step"], later.engine.plan.unverified) == (7, None)


def test_a_batch_that_only_a_penalty_moves_starts_no_search():
    model, features = nn.Sequential(Healthy(), Healthy()), batch()["features"]
    engine = engine_for(model, warmup_steps=1, verify_every=1)
    with torch.no_grad():
        stored = model(features).float()
    # An earlier update has moved the model from its reference by about as much as rounding does.
    stored += 1e-4 * torch.randn_like(stored)
    for advantage in (1.0, 0.0, 1.0):
        engine.backward(lambda a=advantage: ((out := model(features).float()) * a + (out - stored).square()).mean())
        assert engine.step()
    assert engine.plan.entries == ()
    assert engine.plan.gradient_error < 0.01


def test_a_small_loss_that_underflows_is_no_tie():
    class Squared(Regression):
        def forward(self, features, labels, factor):
            values = self.last(features) * 1e-5
            return {"loss": (values * values).float().mean()}

    assert stock_error(Squared(), batch()) > 0.5
    assert_like_fp32(autoprec_errors(Squared(), batches(2))[0])


def test_a_loss_that_an_open_loop_computes_is_verified(tmp_path):
    accelerator, model = AutoPrecAccelerator(mixed_precision="fp16", cpu=True, project_dir=tmp_path), cases.causal()
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    loop(accelerator, *prepared, [cases.batch(seed) for seed in range(3)], outside_loss)
    plan = Plan.load(tmp_path)
    assert (plan.unverified, len(events(tmp_path, "verify"))) == (None, 1)
    assert 0 < plan.gradient_error < 0.01


def test_an_fp32_pass_that_disagrees_with_itself_claims_nothing(said):
    model, draws = Regression(Healthy), itertools.count()
    engine = engine_for(model)
    for _ in range(4):
        engine.backward(lambda: model(**batch(next(draws)))["loss"])
        assert engine.step()
    assert (engine.plan.entries, engine.plan.gradient_error) == ((), None)
    assert "two fp32 passes over one batch differ" in engine.plan.unverified
    assert said().count("cannot be verified") == 1


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize(
    "outliers", [{1: 1e10}, {2: 1e10}, {3: 1e10}, {6: 1e9, 8: 1e9}, {5: 1e9, 6: 1e9, 7: 1e9}], ids=str
)
def test_a_scale_that_outliers_push_down_comes_back(outliers, front_end, tmp_path):
    assert stock_error(Regression(Healthy), batch(), scale=1e-6) > 0.05
    usual = run(front_end, Regression(Healthy), batches(3), tmp_path / "calm").engine.scaler.get_scale()
    special = {f"step{step}": {"label": label} for step, label in outliers.items()}
    found = run(front_end, Regression(Healthy), batches(max(outliers) + 8, **special), tmp_path)
    assert max(found.errors.values()) < 0.01
    assert found.engine.scaler.get_scale() >= usual / 8
    assert len(found.errors) == max(outliers) + 8 - (1 not in outliers) * cost(front_end)


def test_every_leaf_gets_a_true_gradient_in_a_plain_loop(device):
    model, temperature = Regression(Healthy).to(device), nn.Parameter(torch.ones((), device=device))
    engine, exact = engine_for(model), Regression(Healthy).to(device)
    for step, factor in enumerate((1.0, 1.0, 1.0, 1.0, 1e6, 1.0)):
        inputs = {key: value.to(device) for key, value in batch(step, factor=factor).items()}
        leaves = inputs["features"].requires_grad_(), temperature
        expected = torch.autograd.grad(exact(**inputs)["loss"] / temperature, leaves)
        temperature.grad = None
        for _ in range(2):
            engine.backward(lambda inputs=inputs: model(**inputs)["loss"] / temperature / 2)
        assert engine.step()
        for leaf, gradient in zip(leaves, expected, strict=True):
            assert (leaf.grad - gradient).norm() < 0.01 * gradient.norm()


@pytest.mark.parametrize("front_end", EVERY)
def test_the_search_reaches_a_module_without_products(front_end, tmp_path):
    assert stock_error(Regression(Healthy, Timed), batch(), dtype=torch.bfloat16) > 0.2
    found = run(front_end, Regression(Healthy, Timed), batches(4), tmp_path, dtype="bf16")
    assert max(found.errors.values()) < 0.05
    assert [name for name, policy in found.engine.plan.policies.items() if policy == "fp32"] == ["parts.1"]


class Unmeasurable(nn.Module):
    """Raises in the backward pass of every fp32 pass, once it is `armed`."""

    def __init__(self, error, armed=True):
        super().__init__()
        self.error, self.armed = error, armed

    def forward(self, values):
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        if self.armed and values.requires_grad and any(isinstance(mode, InFp32) for mode in modes):
            values.register_hook(self.fail)
        return values

    def fail(self, gradient):
        raise self.error("no room")


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize(("error", "reason"), [(torch.OutOfMemoryError, "fit in memory"), (TypeError, "no room")])
def test_a_model_that_cannot_be_measured_trains_with_one_warning(error, reason, front_end, tmp_path, said):
    def model():
        return Regression(mechanisms.Hot, lambda: Unmeasurable(error))

    assert stock_error(model(), batch()) == math.inf
    found = run(front_end, model(), batches(9, step7={"size": 1e5}), tmp_path, verify_every=2)
    assert len(found.errors) == 9
    assert max(found.errors.values()) < 0.05
    assert said().count("cannot be verified") == 1
    assert found.engine.plan.gradient_error is None
    assert reason in found.engine.plan.unverified


def test_a_later_check_that_does_not_fit_in_memory_is_said_once(tmp_path, said):
    def fill_memory(model, step):
        model.parts[0].armed = step >= 3

    model = Regression(lambda: Unmeasurable(torch.OutOfMemoryError, armed=False))
    assert len(run("trainer", model, batches(9), tmp_path, fill_memory, verify_every=2).errors) == 9
    assert said().count("does not fit in memory") == 1


def test_a_mistake_in_the_users_code_is_raised_as_it_is(said):
    model = cases.causal()
    engine = engine_for(model)
    with pytest.raises(IndexError):
        engine.backward(lambda: loss_of(model, {**cases.batch(), "input_ids": torch.full((4, 12), 99)}))
    engine.backward(lambda: loss_of(model, cases.batch()))
    assert engine.step()
    assert "verified" not in said()
    assert engine.plan.gradient_error < 0.01


def test_watching_and_checking_do_not_compile_the_model_again():
    model, graphs = Regression(Healthy), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    engine = engine_for(compiled)
    for step in range(30):
        engine.backward(lambda step=step: compiled(**batch(step))["loss"])
        engine.step()
        if step == 3:
            state, count = engine.state_dict(), len(graphs)
            engine.load_state_dict({**state, "progress": {**state["progress"], "next_check": 10}})
    assert (engine.state_dict()["progress"]["last_check"], len(graphs)) == (10, count)

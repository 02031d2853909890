"""Any fault that fp32 does not have leads to a module, and one that it has leads to a line."""

import inspect
import math
from unittest import mock

import pytest
import torch
from conformance.runs import EVERY, cost, run
from loops import loop
from mechanisms import WIDTH, Checking, Faint, Healthy, Regression, Saturating, Spectral, batch, batches
from support import engine_for, fp32_gradients, stock_error
from torch import nn

from autoprec import AutoPrecAccelerator, Policy
from autoprec.precision.profiling.probe import Prober
from benchmarks.instruments import gradient_error, gradients


def in_fp32(found):
    return [name for name, policy in found.engine.plan.policies.items() if policy is Policy.FP32]


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_beyond_either_end_of_the_range_is_widened(sign, front_end, tmp_path):
    def model():
        return Regression(nn.ReLU)

    def raise_output(model, step):
        model.last.weight.data.fill_(sign * 1e4 if step >= 4 else 0.1)

    hot = model()
    raise_output(hot, 4)
    assert stock_error(hot, batch(size=10), scale=1e-4) == math.inf
    found = run(front_end, model(), batches(6, step5={"size": 10.0}), tmp_path, raise_output)
    assert "last" in found.engine.plan.policies
    assert not found.told("bad_batch", "fp32_step")
    assert max(found.errors.values()) < 0.01
    assert 6 in found.errors


@pytest.mark.parametrize("masked", [False, True])
def test_minus_infinity_in_an_output_is_a_fault_unless_fp32_has_it(masked):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)
            self.layer.weight.data.fill_(-1e3)

        def forward(self, features):
            self.calls += 1
            values = self.layer(features)
            return values, values.clamp(min=-1).masked_fill(torch.tensor([masked, False]), -math.inf)

    model, accelerator = Model(), AutoPrecAccelerator(mixed_precision="fp16", cpu=True)
    model.calls = 0
    model = accelerator.prepare(model)
    with torch.no_grad():
        model(torch.ones(1, 4))
        before = model.calls
        model(torch.ones(1, 4))
        assert model.calls == before + 1
        assert model(torch.full((1, 4), 100.0))[0][0, 0] == pytest.approx(-4e5, rel=1e-3)


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize("step", [1, 5])
def test_a_nan_that_is_born_in_backward_leads_to_its_module(front_end, step, tmp_path):
    assert stock_error(Regression(Saturating, Healthy), batch(size=20)) == math.inf
    special = {f"step{number}": {"size": 20.0} for number in (step, 6, 7)}
    found = run(front_end, Regression(Saturating, Healthy), batches(7, **special), tmp_path)
    assert in_fp32(found) == ["parts.0"]
    assert not found.told("fp32_step", "bad_batch")
    assert max(found.errors.values()) < 0.01
    assert len(found.errors) == 7 - (step == 5) * cost(front_end)


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize(("part", "step", "size"), [(Spectral, 1, 1.0), (Checking, 1, 1e3), (Checking, 5, 1e3)])
def test_an_exception_in_16_bits_alone_leads_to_its_module(part, step, size, front_end, tmp_path):
    with pytest.raises((RuntimeError, ValueError), match=r"Half|FFT|not finite"):
        stock_error(Regression(part, Healthy), batch(size=size))
    found = run(front_end, Regression(part, Healthy), batches(6, **{f"step{step}": {"size": size}}), tmp_path)
    assert in_fp32(found) == ["parts.0"]
    assert len(found.errors) == 6
    assert max(found.errors.values()) < 0.01


class ChecksInBackward(nn.Module):
    def forward(self, values):
        result = values.clone()
        result.register_hook(lambda gradient: torch._assert((values * values).isfinite().all(), "not finite"))
        return result


@pytest.mark.parametrize(("front_end", "step"), [("plain", 5), *((name, 1) for name in EVERY)])
def test_an_exception_in_a_backward_pass_that_can_be_repeated_leads_to_its_module(front_end, step, tmp_path):
    with pytest.raises(AssertionError, match="not finite"):
        stock_error(Regression(ChecksInBackward), batch(size=1e3))
    found = run(front_end, Regression(ChecksInBackward), batches(6, **{f"step{step}": {"size": 1e3}}), tmp_path)
    assert in_fp32(found) == ["parts.0"]
    assert len(found.errors) == 6
    assert max(found.errors.values()) < 0.01


def test_a_failed_batch_that_cannot_be_measured_says_what_was_raised(monkeypatch, said):
    model = Regression(Healthy)
    engine = engine_for(model, warmup_steps=0)
    monkeypatch.setattr(Prober, "reference", lambda *args: {}["lost"])
    assert engine.backward(lambda: model(**batch(size=1e6))["loss"]).isfinite()
    assert "no plan could be fitted to it: a measuring pass raised KeyError: 'lost'" in said()


def test_a_thorough_diagnosis_reuses_the_fp32_pass(tmp_path):
    class Angle(nn.Module):
        def forward(self, values):
            return values.tanh().clamp(-1 + 1e-5, 1 - 1e-5).acos()

    with mock.patch.object(Prober, "reference", autospec=True, side_effect=Prober.reference) as reference:
        found = run("plain", Regression(Angle), [batch(size=20.0)], tmp_path, warmup_steps=0)
    assert (in_fp32(found), reference.call_count) == (["parts.0"], 1)


@pytest.mark.parametrize("front_end", ["plain", "accelerate"])
@pytest.mark.parametrize("factor", [1e-10, 1e-14])
def test_gradients_that_underflow_later_raise_the_scale(factor, front_end, tmp_path):
    assert stock_error(Regression(Healthy), batch(factor=factor), scale=2.0**12) > 0.1
    data = batches(27, **{f"step{step}": {"factor": factor} for step in range(20, 28)})
    assert run(front_end, Regression(Healthy), data, tmp_path).errors[27] < 0.01


def test_tied_rewards_on_a_watched_step_call_for_no_check(tmp_path):
    found = run("plain", Regression(Healthy), batches(26, step25={"factor": 0.0}), tmp_path, warmup_steps=1)
    assert [event["step"] for event in found.told("verify")] == [1]


def test_an_exception_in_the_loss_code_of_a_16_bit_output_is_cured():
    model = nn.Linear(WIDTH, 24)
    engine = engine_for(model, dtype="bf16", warmup_steps=0)
    assert engine.backward(lambda: torch.from_numpy(model(torch.ones(WIDTH)).detach().numpy()).sum() * model.bias[0])
    assert engine.plan.policies == {"@loss": Policy.FP32}


@pytest.mark.parametrize("front_end", EVERY)
def test_underflow_to_zero_leads_to_its_module(front_end, tmp_path):
    assert stock_error(Regression(Faint, Healthy), batch()) > 0.5
    found = run(front_end, Regression(Faint, Healthy), batches(4), tmp_path)
    assert in_fp32(found) == ["parts.0"]
    assert max(found.errors.values()) < 0.05


def test_outputs_that_fade_out_later_bring_a_check_forward(tmp_path):
    def model():
        return Regression(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH, 1e-20)))

    def fade(model, step):
        if step == 10:
            model.parts[0][0].weight.data *= 1e-6

    found = run("plain", model(), batches(30), tmp_path, fade, tolerance=0.05)
    assert found.errors[30] < 0.05


class Ratio(nn.Module):
    """Masks full of -inf come first, and are harmless. The exponential is infinite where the mask would drop it."""

    def __init__(self, drop):
        super().__init__()
        self.drop = drop

    def forward(self, values):
        kept = torch.arange(WIDTH) > 0
        values = values.float() * values.float().masked_fill(~kept, -math.inf).softmax(-1).sum()
        ratio = torch.exp(values.sigmoid() + 200 * ~kept * (values.abs().max() > 1e3))
        return self.drop(ratio, kept)


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize("drop", [torch.mul, lambda ratio, kept: ratio.where(kept, 0.0)], ids=["product", "where"])
def test_a_fault_that_fp32_has_too_is_named_with_operation_module_and_line(drop, front_end, tmp_path):
    found = run(
        front_end, Regression(lambda: Ratio(drop)), batches(6, step4={"size": 1e3}, step5={"size": 1e3}), tmp_path
    )
    lines, start = inspect.getsourcelines(Ratio)
    line = start + next(index for index, text in enumerate(lines) if "torch.exp" in text)
    event = found.told("bad_batch")[-1]
    assert f"`exp` in parts.0, at {__file__}:{line}" in event["message"]


def test_a_gradient_that_is_infinite_in_fp32_is_named_in_the_loss_code(said):
    model = nn.Linear(4, 4)
    assert engine_for(model).backward(lambda: (model(torch.ones(4)).float() * 0).sqrt().sum()).isnan()
    assert f"the gradient of `sqrt` in the loss code, at {__file__}:" in said()


def test_a_cast_that_no_policy_can_undo_is_named(said):
    class Narrowing(nn.Module):
        def forward(self, values):
            return (values.float() * 1e5).half().float() / 1e5

    model, exact = Regression(Narrowing), fp32_gradients(Regression(), [batch()])
    engine_for(model).backward(lambda: model(**batch())["loss"])
    assert gradient_error(gradients(model), exact) < 1e-4
    assert "had to run in fp32: `to_copy` in parts.0" in said()


def test_a_log_that_cannot_be_written_costs_one_warning(tmp_path, said):
    (tmp_path / "autoprec_events.jsonl").mkdir()
    (tmp_path / "autoprec_plan.json").mkdir()
    accelerator, model = AutoPrecAccelerator(mixed_precision="fp16", cpu=True, project_dir=tmp_path), Regression()
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    assert all(loop(accelerator, *prepared, batches(4), lambda model, batch: model(**batch)["loss"]))
    assert said().count("cannot write") == 1

"""Arithmetic outside every module is part of the plan."""

import functools

import pytest
import steps
import torch
from steps import Encoder, Step, inputs
from support import assert_like_fp32
from torch.utils.checkpoint import checkpoint

from autoprec import AutoPrecError
from benchmarks.instruments import LinearFlops

checkpointed = functools.partial(checkpoint, use_reentrant=False)
replayable = pytest.mark.parametrize("loop", [steps.in_closure, steps.in_compute_loss])


def gram(features):
    return features.T @ features


def style(model, x, target):
    # A Trainer's loss is outside autocast, unless it has a block of its own.
    with torch.autocast(
        "cpu", torch.float16, enabled=target.dtype is torch.float16 or torch.is_autocast_enabled("cpu")
    ):
        return (gram(model(x.tanh()) * 2e3) - gram(target * 100)).float().square().mean() * 1e-10


def distances(model, x, target):
    """Its squares are too large for the 16-bit target that it is given."""
    far = target * 400
    return (model(x.tanh()).float() - (far * far).mean(-1, keepdim=True) / 1e5).square().mean()


@replayable
@pytest.mark.parametrize("loss", [style, distances])
def test_a_loss_that_overflows_runs_in_fp32_and_the_models_do_not(loss, loop, tmp_path):
    step = Step(Encoder().half(), inputs(), loss=loss)
    assert min(step.stock_errors()) > 1
    engine = loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)
    assert {name: str(policy) for name, policy in engine.plan.policies.items()} == {"@loss": "fp32"}

    dtypes = []
    for layer in (step.model.layers[0], step.helper.body[0]):
        layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    engine.backward(lambda: step.whole(step.batches[0]))
    assert dtypes == [torch.float16] * 2


@pytest.mark.parametrize("loop", [steps.in_closure, steps.in_compute_loss, steps.in_training_step])
def test_a_loss_that_overflows_late_costs_one_step_unless_it_is_a_closure(loop, tmp_path):
    def loss(model, x, target):
        large = x.to(target.dtype)
        return steps.regression(model, x, target + (large * large).mean() / 1e6)

    step = Step(Encoder().half(), inputs(6, large=[4, 5]), loss=loss)
    assert step.stock_errors()[4] > 1
    assert "@loss" in loop(step, tmp_path).plan.policies
    assert_like_fp32(step.errors(lost=[] if loop is steps.in_closure else [4]), 0.01)


def test_a_loss_in_fp32_may_use_16_bit_weights_and_write_in_place(tmp_path):
    def loss(model, x, target):
        outputs, kept = model(x.tanh()), torch.zeros_like(target)
        kept[torch.tensor([0, 2])] = outputs[:2].detach().to(kept.dtype)
        kept[1].add_(1)
        return (gram(outputs * 2e3) @ table).float().square().mean() * 1e-10 + (outputs * kept).mean()

    table = torch.randn(16, 4)
    step = Step(Encoder().half(), inputs(), loss=loss)
    table = table.half()
    assert "@loss" in steps.in_closure(step, tmp_path).plan.policies
    assert_like_fp32(step.errors(), 0.01)


def test_a_compiled_model_stays_in_16_bits_under_a_loss_in_fp32(tmp_path):
    step = Step(Encoder().half(), inputs(2), loss=style, config={"warmup_steps": 1})
    step.exact = [{f"_orig_mod.{name}": gradient for name, gradient in one.items()} for one in step.exact]
    step.model = torch.compile(step.model, backend="eager")
    assert "@loss" in steps.in_closure(step, tmp_path).plan.policies
    assert 1e-4 < min(step.errors()) <= max(step.errors()) < 0.01


def test_a_saved_plan_keeps_a_perceptual_network_in_16_bits(tmp_path):
    def run(**config):
        network = Encoder()

        def loss(model, x, target):
            return (gram(network.encode(model(x.tanh())) * 400) - gram(target)).square().mean() * 1e-10

        step = Step(network, inputs(), loss=loss, config=config)
        engine = steps.in_closure(step, tmp_path)
        assert_like_fp32(step.errors(), 0.01)
        with LinearFlops() as counter:
            engine.backward(lambda: step.whole(step.batches[0]))
        return engine.plan.policies, counter.shares()["fp16"]

    policies, share = run()
    assert set(policies) == {"@loss"}
    assert share > 0.8
    assert run(plan=tmp_path) == (policies, share)


open_loop = pytest.mark.parametrize("loop", [steps.unprepared, steps.under_autocast])


@open_loop
@pytest.mark.parametrize("loss", [style, distances])
def test_in_an_open_loop_a_loss_that_overflows_runs_in_fp32(loss, loop, tmp_path):
    step = Step(Encoder().half(), inputs(), loss=loss)
    assert min(step.stock_errors()) > 1
    engine = loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)
    assert set(engine.plan.policies) == {"@loss"}
    assert not torch.overrides._get_current_function_mode_stack()

    again = Step(Encoder().half(), inputs(), loss=loss, config={"plan": engine.plan})
    loop(again, tmp_path)
    assert_like_fp32(again.errors(), 0.01)


@open_loop
def test_in_an_open_loop_a_later_overflow_costs_one_step(loop, tmp_path):
    def loss(model, x, target):
        large = x.to(target.dtype)
        with torch.device("cpu"):
            return steps.regression(model, x, target + (large * large).mean() / 1e6)

    step = Step(Encoder().half(), inputs(5, large=[2, 3, 4]), loss=loss, config={"warmup_steps": 1})
    torch.set_default_device("cpu")
    try:
        loop(step, tmp_path)
    finally:
        torch.set_default_device(None)
    assert_like_fp32(step.errors(lost=[2]), 0.01)
    assert not torch.overrides._get_current_function_mode_stack()


@open_loop
def test_a_target_that_overflowed_before_the_loop_stops_the_run_with_the_line(loop, tmp_path):
    wanted = gram(torch.full((4, 16), 200.0).half())

    def loss(model, x, target):
        return (gram(model(x)) - wanted).square().mean()

    step = Step(Encoder().half(), inputs(), loss=loss, config={"max_consecutive_skips": 3})
    with pytest.raises(AutoPrecError, match=r"`sub` in the loss code, at .*test_loss_code.py:\d+"):
        loop(step, tmp_path)


def test_a_checkpointed_loss_that_is_near_the_limit_runs_as_in_stock(tmp_path):
    def near_the_limit(outputs):
        return gram(outputs * (200 / outputs.detach().float().norm(dim=0).max())).float().mean()

    step = Step(Encoder().half(), inputs(2), loss=lambda model, x, _: checkpointed(near_the_limit, model(x.tanh())))
    steps.under_autocast(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)

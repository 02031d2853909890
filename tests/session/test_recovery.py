"""Faults after warm-up, in a plain loop: replayed if precision is the cause, and named if it is not."""

import copy
import math

import cases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from older_libraries import is_before
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    fp32_gradients,
    loss_of,
    same_weights,
    stock_error,
    weights,
)
from torch import nn

from autoprec import AutoPrec, AutoPrecError
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.instruments import gradient_error, gradients

CALM = [cases.batch(seed) for seed in range(4)]
RARE = cases.batch(9, rare=True)


def warmed_up(model, **config):
    return autoprec_errors(model, CALM[:1], warmup_steps=1, **config)[1]


def test_a_rare_token_is_widened_and_replayed(device, said):
    model = cases.rare_overflow().to(device)
    assert stock_error(model, CALM[0]) < 0.01
    assert stock_error(model, RARE) == math.inf
    errors, engine = autoprec_errors(model, [*CALM, RARE, RARE, CALM[0]])
    assert_like_fp32(errors)
    assert engine.state_dict()["progress"]["plan_changes"] == 1
    assert "step 5: widened" in said()


def test_an_overflow_that_t5_hides_by_clamping_is_replayed(device):
    model = cases.mt5(factor=1)
    model.shared.weight.data[:, 0] = 0
    model.shared.weight.data[cases.RARE, 0] = 100
    block = model.encoder.block[0].layer
    block[0].SelfAttention.o.weight.data[0] = 0
    feed_forward = block[1].DenseReluDense
    feed_forward.wi_0.weight.data[0] = feed_forward.wi_1.weight.data[0] = 0
    feed_forward.wi_0.weight.data[0, 0] = feed_forward.wi_1.weight.data[0, 0] = 15
    feed_forward.wo.weight.data[:4, 0] = torch.tensor([300.0, 20, -40, 15])
    model = cases.lora(model.half(), target_modules=["q", "v"]).to(device)
    rare = cases.batch(21, rare=True)
    # transformers 4 draws other weights.
    assert (0.15 if is_before("transformers", "5") else 0.2) < stock_error(model, rare) < 1
    assert_like_fp32(autoprec_errors(copy.deepcopy(model), [*CALM, rare])[0], 0.01)
    errors, engine = autoprec_errors(model, [*CALM, rare], fuse=False)
    assert_like_fp32(errors, 0.01)
    assert engine.state_dict()["progress"]["plan_changes"] == 1


def test_a_replay_draws_the_same_dropout_masks():
    def run(seed=5, **config):
        model = cases.rare_overflow(attention_dropout=0.3).train()
        engine = engine_for(model, lr=1e-3, **config)
        torch.manual_seed(seed)
        for batch in (*CALM[:3], RARE):
            engine.backward(lambda batch=batch: loss_of(model, batch))
            found = gradients(model)
            engine.step()
        return found, torch.rand(1)

    (replayed, after_replay), (exact, after_fp32) = run(), run(dtype="fp32")
    assert gradient_error(replayed, exact) < 0.05
    assert gradient_error(run(seed=6)[0], exact) > 0.2
    assert after_replay == after_fp32


def test_batch_norm_statistics_are_rolled_back(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(device)
    inputs = [torch.randn(16, 8, device=device) * size for size in (1, 1, 1, 1, 1e5, 1)]
    exact, stock = copy.deepcopy(model), copy.deepcopy(model)
    engine = engine_for(model)
    for x in inputs:
        exact(x)
        with rehearsal(device, torch.float16), torch.autocast(device, torch.float16):
            stock(x)
        engine.backward(lambda x=x: (model(x) - 1).square().mean())
        assert engine.step()
    assert not stock[1].running_var.isfinite().all()
    torch.testing.assert_close(model[1].running_var, exact[1].running_var, rtol=0.01, atol=0)
    assert model[1].num_batches_tracked == len(inputs)


def test_probing_for_a_larger_scale_loses_no_step_and_widens_nothing(device):
    model = cases.causal().to(device)
    exact = fp32_gradients(model, CALM[:1])
    engine = warmed_up(model)
    engine.scaler.set_growth_interval(1)
    scales = []
    for _ in range(8):
        engine.backward(lambda: loss_of(model, CALM[0]))
        assert gradient_error(gradients(model), exact) < 0.01
        assert engine.step()
        scales.append(engine.scaler.get_scale())
    assert scales[0] < scales[-2] == scales[-1]
    assert engine.plan.entries == ()


def test_one_gradient_spike_only_halves_the_scale(device):
    model = cases.causal().to(device)
    exact = fp32_gradients(model, CALM[:1])
    engine = warmed_up(model)
    scale = engine.scaler.get_scale()
    engine.backward(lambda: loss_of(model, CALM[0]) * 1e7)
    assert gradient_error(gradients(model, 1e7), exact) < 0.01
    assert engine.step()
    assert (engine.scaler.get_scale(), engine.plan.entries) == (scale / 2, ())


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_planted_outliers_lose_no_step_under_accumulation(data):
    model = cases.causal()
    model = cases.lora(model.half()) if data.draw(st.booleans()) else model
    names = [name for name, _ in model.named_modules() if name.endswith(("_proj", "layernorm"))]
    names = [name for name in names if not name.endswith(("q_proj", "k_proj")) and "input_layernorm" not in name]
    spot = st.tuples(st.integers(0, 3), st.integers(0, 2))
    plants = data.draw(st.dictionaries(spot, st.sampled_from(names), min_size=1, max_size=3))
    exact_model = copy.deepcopy(model).float()

    def loss(model, step, part):
        if (step, part) not in plants:
            return loss_of(model, cases.batch(3 * step + part)) / 3
        module = model.get_submodule(plants[step, part])
        hook = module.register_forward_hook(lambda module, inputs, output: output * 2e3 * 2e3)
        try:
            return loss_of(model, cases.batch(3 * step + part)) / 3
        finally:
            hook.remove()

    engine = engine_for(model, warmup_steps=1)
    for step in range(4):
        exact_model.zero_grad()
        for part in range(3):
            loss(exact_model, step, part).backward()
            engine.backward(lambda step=step, part=part: loss(model, step, part))
        assert gradient_error(gradients(model), gradients(exact_model)) <= 0.05
        assert engine.step()


def ctc(model, frames, targets):
    scores = model(frames).log_softmax(-1)
    return nn.functional.ctc_loss(scores, targets, (len(frames),) * 2, (targets.shape[1],) * 2)


def test_a_ctc_target_that_is_too_long_leaves_scale_and_plan_alone(device, said):
    model = nn.Linear(8, 6).to(device)
    frames, targets = torch.randn(5, 2, 8, device=device), torch.randint(1, 6, (2, 9), device=device)
    assert ctc(model, frames, targets) == math.inf
    engine = engine_for(model, lr=0.1, warmup_steps=1)
    engine.backward(lambda: ctc(model, frames, targets[:, :2]))
    engine.step()
    before = weights(model), engine.plan, engine.scaler.get_scale()
    assert engine.backward(lambda: ctc(model, frames, targets)).isnan()
    assert not engine.step()
    assert same_weights(before[0], weights(model))
    assert (engine.plan, engine.scaler.get_scale()) == before[1:]
    assert "fails in fp32 too" in said()
    assert "CTC" in said()


def test_a_nan_input_is_named_with_its_step(device):
    model = cases.causal().to(device)
    engine = warmed_up(model, on_bad_batch="raise")
    features = torch.full((4, 12, 32), math.nan)
    with pytest.raises(AutoPrecError, match=r"step 2.*'inputs_embeds'"):
        engine.backward(lambda: loss_of(model, {"inputs_embeds": features, "labels": CALM[0]["labels"]}))
    assert gradients(model) == {}


def test_a_bad_batch_costs_none_of_the_gradients_before_it(device):
    model = cases.causal().to(device)
    exact = fp32_gradients(model, CALM[:2])
    engine = warmed_up(model)
    for batch, factor in ((CALM[0], 1), (CALM[2], math.nan), (CALM[1], 1)):
        engine.backward(lambda batch=batch, factor=factor: loss_of(model, batch) * factor)
    assert gradient_error(gradients(model), exact) < 0.01
    assert engine.step()


def test_a_run_of_bad_batches_stops_with_the_cause():
    model = cases.causal()
    engine = engine_for(model, max_consecutive_skips=2)
    unlabelled = {**CALM[0], "labels": torch.full((4, 12), -100)}
    assert engine.backward(lambda: loss_of(model, unlabelled)).isnan()
    engine.step()
    engine.backward(lambda: loss_of(model, unlabelled))
    with pytest.raises(AutoPrecError, match=r"2 steps in a row.*labels.*-100"):
        engine.step()


def test_an_override_that_overflows_is_named():
    model = cases.mt5()
    with pytest.raises(AutoPrecError, match=r"DenseReluDense\.wo overflows fp16.*override '\*\.wo'"):
        engine_for(model, overrides={"*.wo": "fp16"}).backward(lambda: loss_of(model, CALM[0]))


def test_a_batch_that_no_plan_can_hold_runs_in_fp32(said):
    errors, _ = autoprec_errors(cases.rare_overflow(), [*CALM, RARE], overrides={"*.mlp": "fp16"})
    assert errors[-1] < 1e-5
    assert "step 5 had to run in fp32" in said()


def test_a_nan_put_in_after_backward_never_reaches_the_optimizer():
    model = cases.causal()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine, before = AutoPrec(model, optimizer, {"dtype": "fp16"}), weights(model)
    engine.backward(lambda: loss_of(model, CALM[0]))
    model.lm_head.weight.grad[0, 0] = math.nan
    assert not engine.step(max_grad_norm=1.0)
    assert same_weights(before, weights(model))
    assert not optimizer.state

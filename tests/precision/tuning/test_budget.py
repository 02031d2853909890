"""Accuracy is paid for only where it changes the result, and on the word of two batches."""

import copy
import cProfile
import pstats

import accelerate
import cases
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate.state import AcceleratorState
from datasets import Dataset
from support import arguments, assert_like_fp32, autoprec_errors, engine_for, events, loss_of, stock_error, trained
from torch import nn

import autoprec
from autoprec.precision.tuning.trials import Trials
from benchmarks import planted
from benchmarks.instruments import gradient_error, gradients

INPUTS = torch.randn(8, 64, 32, generator=torch.Generator().manual_seed(0))
# Offsets that give errors of these sizes. The middling one is for fp16.
SMALL, MIDDLING, GROSS = 16, 200, 4000


class Offset(nn.Module):
    """A product of its own, which holds most of its work, loses bits to an offset. Only fp32 cures that."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.matrix = nn.Linear(32, 32), nn.Parameter(torch.randn(32, 256) / 6)

    def forward(self, inputs, offset):
        hidden, ones = self.layer(inputs).float() + offset, torch.ones(32) * offset
        with torch.autocast("cpu", enabled=False):
            shift = ones @ self.matrix
        return (((hidden @ self.matrix).float() - shift).sin() - 1).square().mean()


def run(offsets, dtype="bf16", **config):
    """Stock's error in each step, autoprec's, and the engine."""
    model, plain, stock, own = Offset(), Offset(), [], []
    engine = engine_for(model, dtype=dtype, **config)
    for inputs, offset in zip(INPUTS, offsets, strict=False):
        found = []
        for is_mixed in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                loss = plain(inputs, offset)
            loss.backward()
            found.append(gradients(plain))
            plain.zero_grad()
        engine.backward(lambda inputs=inputs, offset=offset: model(inputs, offset))
        stock.append(gradient_error(found[1], found[0]))
        own.append(gradient_error(gradients(model), found[0]))
        assert engine.step()
    return stock, own, engine


def progress(engine):
    return engine.state_dict()["progress"]


def test_an_error_that_healthy_bf16_has_starts_no_search_and_ends_warm_up_at_once(said):
    stock, _, engine = run([SMALL])
    assert 0.05 < stock[0] < 0.1
    assert (engine.plan.entries, progress(engine)["trials_used"], progress(engine)["warmup_left"]) == ((), 0, 0)
    assert "would have been fine" in said()


def test_a_tolerance_that_is_set_is_met_at_any_price():
    stock, own, engine = run([SMALL] * 3, tolerance=0.05, allow_bf16=False)
    assert min(stock) > 0.05
    assert max(own) < 0.05
    assert engine.plan.entries


def test_one_batch_with_a_gross_error_buys_no_plan_and_is_right_all_the_same():
    stock, own, engine = run([GROSS, 0, 0, 0])
    assert stock[0] > 0.5
    assert_like_fp32(own)
    assert (engine.plan.entries, engine.plan.share_16bit) == ((), pytest.approx(1, abs=0.01))


def test_a_second_batch_confirms_a_gross_error_and_no_step_is_wrong_meanwhile():
    stock, own, engine = run([GROSS] * 6)
    assert min(stock) > 0.5
    assert_like_fp32(own)
    assert engine.plan.policies[""] is autoprec.Policy.FP32


def test_a_smaller_error_without_a_nearly_free_remedy_is_reported(said):
    _, own, engine = run([MIDDLING] * 4, dtype="fp16")
    assert 0.05 < min(own) <= max(own) < 0.2
    assert engine.plan.share_16bit > 0.99
    assert "no remedy that is nearly free" in said()


def test_going_over_to_fp16_leaves_the_remedies_their_whole_budget(monkeypatch):
    # As with many weights and few tokens, where unscaling the gradients is 4% of a step.
    checking = Trials._checking_seconds
    monkeypatch.setattr(Trials, "_checking_seconds", lambda one, plan: checking(one, plan) * (1 + 9 * plan.needs_scale))
    model, batch = planted.pythia(tiny=True), cases.batch(length=32)
    for layer in model.gpt_neox.layers:
        layer.attention.query_key_value.weight.data *= 2
    assert stock_error(model, batch, dtype=torch.bfloat16) > 0.5
    errors, engine = autoprec_errors(model, [batch], dtype="bf16")
    assert_like_fp32(errors)
    assert engine.plan.fast is autoprec.Policy.FP16


def test_an_error_that_waits_for_a_second_batch_survives_a_resume():
    model, state = Offset(), run([GROSS])[2].state_dict()
    (engine := engine_for(model, dtype="bf16")).load_state_dict(state)
    engine.backward(lambda: model(INPUTS[1], GROSS))
    assert engine.plan.entries


def test_adapter_tensors_that_one_batch_finds_off_buy_no_plan():
    class Branched(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.branch = nn.Linear(32, 32), Offset()

        def forward(self, inputs, offset):
            return self.main(inputs).float().square().mean() + 1e-4 * self.branch(inputs, offset)

    engine = engine_for(model := Branched(), dtype="bf16", warmup_steps=3)
    for inputs, offset in zip(INPUTS, (0, GROSS, 0, 0), strict=False):
        engine.backward(lambda inputs=inputs, offset=offset: model(inputs, offset))
        engine.step()
    assert (engine.plan.entries, progress(engine)["trials_used"]) == ((), 0)


def test_a_gradient_that_is_fp32s_own_rounding_starts_no_search():
    engine = engine_for(model := nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), dtype="bf16")
    stored = copy.deepcopy(model).double()(INPUTS[0].double()).detach().float()
    for _ in range(3):
        engine.backward(lambda: F.mse_loss(model(INPUTS[0]).float(), stored) + 1)
        engine.step()
    assert (engine.plan.entries, progress(engine)["trials_used"]) == ((), 0)
    assert "rounding noise" in engine.plan.unverified
    engine.backward(lambda: F.mse_loss(model(INPUTS[1]).float(), stored))
    assert engine.plan.gradient_error < 0.02


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_grpo_with_adapters_measures_a_later_batch_if_the_first_rewards_tie(has_own_loss, tmp_path):
    trl, peft, calls = pytest.importorskip("trl"), pytest.importorskip("peft"), []

    class Own(trl.GRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    def reward(**_):
        calls.append(1)
        return [1.0] * 4 if len(calls) < 3 else [0.0, 1.0, 2.0, 5.0]

    settings = {"beta": 0.04, "num_generations": 4, "max_completion_length": 4, "max_steps": 4}
    args = arguments(tmp_path, trl.GRPOConfig, train_sampling_strategy="random", fp16=False, bf16=True, **settings)
    trainer = autoprec.with_autoprec(Own if has_own_loss else trl.GRPOTrainer)(
        offset_logits(16),
        reward,
        args,
        Dataset.from_list([{"prompt": f"w{index} w9"} for index in range(3, 11)]),
        processing_class=cases.tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    # As in fp32. Adam would make a whole step of any noise.
    assert [one["grad_norm"] for one in trainer.state.log_history[:2]] == [0, 0]
    assert min(event["step"] for event in events(tmp_path, "verify") + events(tmp_path, "search")) == 3
    assert trainer.autoprec.plan.share_16bit > 0.5


def offset_logits(offset):
    model = cases.causal(initializer_range=0.2).bfloat16().float()
    model.model.embed_tokens.weight.data[:, 0], model.lm_head.weight.data[:, 0] = 1.0, offset
    return model


def test_log_probabilities_from_before_warm_up_hold_when_the_run_goes_over_to_fp16():
    def run(precision, kind):
        AcceleratorState._reset_state(True)
        model, ids, found = cases.causal(initializer_range=0.6), cases.batch(length=32)["input_ids"], []
        model.lm_head.weight.data *= 2
        accelerator = kind(mixed_precision=precision, cpu=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))

        def log_probabilities():
            return model(ids).logits.float().log_softmax(-1).gather(-1, ids[..., None])

        with torch.no_grad():
            old = log_probabilities()
        for _ in range(3):
            accelerator.backward(-((log_probabilities() - old).exp() * torch.linspace(-1, 1, 4)[:, None, None]).mean())
            accelerator.unscale_gradients()
            found.append(copy.deepcopy(gradients(model)))
            optimizer.step()
            optimizer.zero_grad()
        return found, accelerator

    exact, (found, accelerator) = run("no", accelerate.Accelerator)[0], run("bf16", autoprec.AutoPrecAccelerator)
    assert min(map(gradient_error, run("bf16", accelerate.Accelerator)[0], exact)) > 0.1
    assert accelerator.autoprec.plan.fast is autoprec.Policy.FP16
    assert_like_fp32(list(map(gradient_error, found, exact)))


def test_a_cached_contrastive_loss_in_a_trainer_gets_the_true_reason(tmp_path, said):
    class Cached(tf.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                embedded = model(inputs["input_ids"]).logits.float()
            loss = embedded.requires_grad_().square().mean()
            (slope,), leaf = torch.autograd.grad(loss, embedded), loss.detach().requires_grad_()

            @torch.enable_grad()
            def again(gradient):
                ((model(inputs["input_ids"]).logits * slope).sum() * gradient).backward()

            leaf.register_hook(again)
            return leaf

    data, kind = cases.rows([cases.batch()]), autoprec.with_autoprec(Cached)
    trained(cases.causal(), data, tmp_path, kind, fp16=False, bf16=True)
    assert "calls the model again from inside its backward pass" in said()
    assert "compiled" not in said()


def test_warm_up_makes_as_many_calls_for_each_layer_in_a_deep_model_as_in_a_shallow_one(monkeypatch):
    # Only the deep one would be timed, and in as many passes as the clock's noise calls for.
    monkeypatch.setattr(Trials, "can_be_timed", False)

    def calls(layers):
        engine = engine_for(model := cases.lora(cases.causal(num_hidden_layers=layers)), dtype="bf16")
        with cProfile.Profile() as profile:
            engine.backward(lambda: loss_of(model, cases.batch()))
            engine.step()
        return pstats.Stats(profile).total_calls / layers

    calls(1)
    assert calls(32) < 1.2 * calls(4)


def test_a_part_that_is_far_off_is_cured_beside_an_error_that_is_only_reported():
    def loss(model, inputs):
        return model[0](inputs, MIDDLING) + 1e-3 * model[1](inputs, 2 * GROSS)

    model, plain = (nn.ModuleList([Offset(), Offset()]) for _ in range(2))
    engine = engine_for(model, dtype="fp16")
    for inputs in INPUTS[:4]:
        model.zero_grad()
        engine.backward(lambda inputs=inputs: loss(model, inputs))
        found = gradients(model[1])
        engine.step()
    loss(plain, inputs).backward()
    exact = gradients(plain[1])
    plain.zero_grad()
    with torch.autocast("cpu", torch.float16):
        stock = loss(plain, inputs)
    (1024 * stock).backward()
    assert gradient_error({name: one / 1024 for name, one in gradients(plain[1]).items()}, exact) > 0.5
    assert gradient_error(found, exact) < 0.05
    assert (engine.plan.policies.get("0"), progress(engine)["unconfirmed"]) == (None, {})


def test_an_idle_optimizer_does_not_keep_the_run_in_fp32():
    model, dtypes = nn.ModuleList([Offset(), nn.Linear(2, 2)]), []
    model[0].layer.register_forward_hook(lambda *call: dtypes.append(call[-1].dtype))
    accelerator = autoprec.AutoPrecAccelerator(mixed_precision="bf16", cpu=True)
    busy, _, optimizer, _ = accelerator.prepare(*model, *(torch.optim.SGD(one.parameters(), 0.0) for one in model))
    real = []
    for step in range(20):
        dtypes.clear()
        accelerator.backward(busy(INPUTS[step % 8], 0 if step else GROSS))
        real.append(dtypes[-1])
        optimizer.step()
        optimizer.zero_grad()
    assert (real[0], real[-1]) == (torch.float32, torch.bfloat16)

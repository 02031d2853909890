"""Models and loops that are written in other ways than a transformers example."""

import dataclasses
import math

import cases
import pytest
import torch
import transformers as tf
from loops import errors, exact_steps, loop, own_loss
from mechanisms import ChangesItsState
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    fp32_gradients,
    in_fp32,
    logged,
    loss_of,
    reference_error,
    same_weights,
    trained,
    trainer_for,
    weights,
)
from torch import nn

from autoprec import AutoPrecAccelerator, AutoPrecPlugin, with_autoprec

CALM = [cases.batch(seed) for seed in range(5)]
WITH_RARE = [*CALM, cases.batch(9, rare=True)]


def prepared(model, lr=0.0, mixed_precision="fp16"):
    accelerator = AutoPrecAccelerator(
        mixed_precision=mixed_precision, cpu=True, autoprec_plugin=AutoPrecPlugin({"dtype": "fp16"})
    )
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr))


class ShiftsLabelsInPlace(tf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        inputs["labels"] -= 1
        return model(**inputs).loss


class AddsAPenalty(tf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs) + model.lm_head.weight.square().sum() * 10
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("kind", [ShiftsLabelsInPlace, AddsAPenalty])
def test_a_subclass_gets_its_own_loss_in_warm_up_and_replay(kind, tmp_path):
    data, settings = cases.rows(WITH_RARE), {"learning_rate": 1e-5}
    exact = trained(cases.rare_overflow(), data, tmp_path, kind, fp16=False, **settings)
    found = trained(cases.rare_overflow(), data, tmp_path, with_autoprec(kind), **settings)
    assert logged(found) == pytest.approx(logged(exact), rel=1e-4)
    assert logged(found, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.02)
    assert logged(found, "plan_changes")[-1] == 1


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


class Custom(nn.Module):
    """Takes its batch apart, changes it in place, and returns a dataclass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lstm = nn.Embedding(64, 16), nn.LSTM(16, 16, batch_first=True)
        self.hot, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.hot.weight.data *= 1e7

    def forward(self, batch):
        return Scores(self.norm(self.hot(self.lstm(self.embed(batch.pop("input_ids").sub_(1)))[0])))


def test_a_custom_model_in_an_accelerate_loop():
    def loss(model, batch):
        return model({"input_ids": batch["input_ids"].clone()}).values[..., 0].mean()

    assert_like_fp32(errors(loop(*prepared(Custom()), CALM, loss), exact_steps(Custom(), CALM, 1, loss)))


def test_a_loop_that_did_not_ask_for_fp16_sees_no_loss_scale():
    accelerator, model, optimizer = prepared(cases.causal(), mixed_precision="no")
    for batch, exact in zip(CALM, exact_steps(cases.causal(), CALM), strict=True):
        accelerator.backward(own_loss(model, batch))
        assert model.lm_head.weight.grad.norm() == pytest.approx(float(exact["lm_head.weight"].norm()), rel=0.01)
        optimizer.step()
        optimizer.zero_grad()


def test_a_backward_pass_that_overwrites_its_saved_tensors():
    steps = loop(*prepared(cases.causal()), CALM, lambda model, batch: ChangesItsState.apply(own_loss(model, batch)))
    assert_like_fp32(errors(steps, exact_steps(cases.causal(), CALM)))


def test_a_loop_that_passes_over_a_nan_loss_keeps_the_next_batch():
    accelerator, model, optimizer = prepared(cases.causal())
    assert own_loss(model, {**CALM[0], "labels": torch.full((4, 12), -100)}).isnan()
    assert_like_fp32(errors(loop(accelerator, model, optimizer, CALM[:1]), exact_steps(cases.causal(), CALM[:1])))


def test_a_loop_that_bypasses_the_models_call_is_verified(said):
    accelerator, model, optimizer = prepared(cases.causal())
    steps = loop(accelerator, model, optimizer, CALM, lambda model, batch: model.forward(**batch).loss)
    assert_like_fp32(errors(steps, exact_steps(cases.causal(), CALM)))
    assert "gradient error against fp32" in said()
    assert accelerator.autoprec.state_dict()["progress"]["warmup_left"] == 0


def test_an_overflow_at_a_later_token_is_generated_again():
    def generate(model):
        rare_first = lambda row, ids: [cases.RARE] if len(ids) == 12 else list(range(3, 60))  # noqa: E731
        torch.manual_seed(0)
        return model.generate(
            CALM[0]["input_ids"], max_new_tokens=4, do_sample=True, prefix_allowed_tokens_fn=rare_first
        )

    accelerator, model, optimizer = prepared(cases.rare_overflow())
    loop(accelerator, model, optimizer, CALM)
    assert torch.equal(generate(model), generate(cases.rare_overflow()))
    assert accelerator.autoprec.state_dict()["progress"]["plan_changes"] == 1


def test_unfreezing_what_no_optimizer_holds_is_named(tmp_path, said):
    class Unfreeze(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.requires_grad_(True)

    model = cases.causal()
    model.model.requires_grad_(False)
    trained(model, cases.rows(CALM), tmp_path, extra={"callbacks": [Unfreeze()]})
    assert said().count("in no optimizer") == 1


def test_noise_in_the_model_is_not_taken_for_rounding_error(tmp_path):
    model = cases.lora(cases.causal().half())
    plan = trained(model, cases.rows(CALM[:1]), tmp_path, neftune_noise_alpha=5).autoprec.plan
    assert (plan.entries, plan.gradient_error < 0.01) == ((), True)


def test_torchs_own_encoder_evaluates_first_with_nan_labels(tmp_path, said):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)

        def forward(self, features, labels):
            padding = torch.arange(6).expand(len(features), 6) > 4
            scores = self.layers(features, src_key_padding_mask=padding)[:, 0]
            return {"loss": (scores - labels)[labels.isfinite()].square().mean(), "logits": scores}

    data = [{"features": torch.randn(6, 8), "labels": torch.tensor([math.nan, *range(7)])} for _ in range(4)]
    found = trainer_for(Encoder(), data, tmp_path).predict(data).metrics["test_loss"]
    assert found == pytest.approx(in_fp32(Encoder(), data, tmp_path, learning_rate=0).evaluate()["eval_loss"], rel=1e-3)
    assert "fails" not in said()


def test_a_finite_gradient_too_large_for_adam_is_a_bad_batch():
    model = cases.causal()
    engine, before = engine_for(model, lr=0.1, dtype="bf16", warmup_steps=0), weights(model)
    engine.backward(lambda: loss_of(model, CALM[0]) * 1e24)
    assert not engine.step()
    assert same_weights(before, weights(model))


def test_grouped_queries_give_the_same_reference():
    # With one key head, any order of repeating it would do.
    model = cases.causal(num_attention_heads=4, num_key_value_heads=2)
    assert reference_error(model, CALM[0], fp32_gradients(model, CALM[:1])) < 1e-5
    assert_like_fp32(autoprec_errors(model, CALM[:1], tolerance=0.002)[0], 0.002)

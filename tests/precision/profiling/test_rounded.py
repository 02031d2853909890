"""A buffer that was rounded before the run is named, although the reference has the same values."""

import cases
import peft
import pytest
import torch
from conformance.runs import EVERY, run
from support import engine_for, fp32_gradients, loss_of

from benchmarks.instruments import gradient_error

# Positions as in a row of 2,048 tokens.
BATCH = {**cases.batch(), "position_ids": torch.arange(0, 2048, 171).repeat(4, 1)}


def attentive():
    model = cases.causal(use_cache=True, num_hidden_layers=1)
    for layer in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        layer.weight.data *= 20
    return model


def with_only_its_weights_cast():
    model = attentive()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


@pytest.mark.parametrize("front_end", EVERY)
def test_a_cast_of_the_whole_model_is_named_once_though_warm_up_has_only_short_rows(front_end, tmp_path):
    exact, rounded = (fp32_gradients(one, [BATCH]) for one in (with_only_its_weights_cast(), attentive().bfloat16()))
    assert gradient_error(rounded, exact) > 0.05
    model = attentive().bfloat16()
    before = model.model.rotary_emb.inv_freq
    found = run(front_end, model, [cases.batch(), cases.batch(), BATCH], tmp_path, dtype="bf16")
    (message,) = (event["message"] for event in found.told("audit"))
    assert "have been rounded to 16 bits, as model.to(torch.bfloat16) does: model.rotary_emb.inv_freq" in message
    assert "from_pretrained(..., dtype=torch.bfloat16)" in message
    assert model.model.rotary_emb.inv_freq is before


def test_a_cast_back_to_fp32_does_not_hide_it(said):
    model = attentive().bfloat16().float()
    engine_for(model).backward(lambda: loss_of(model, BATCH))
    assert "does: model.rotary_emb.inv_freq" in said()


def test_exact_buffers_are_passed_over(said):
    model = with_only_its_weights_cast()
    model.register_buffer("counts", torch.arange(200.0).bfloat16())
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * model.counts[199].cos())
    engine_for(model).backward(lambda: loss_of(model, BATCH))
    assert "rounded" not in said()


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 7]),
        peft.DeloraConfig(target_modules=["q_proj"]),
    ],
    ids=["copied rows", "norms"],
)
def test_what_an_adapter_keeps_of_16_bit_weights_is_passed_over(adapter, said):
    model = peft.get_peft_model(with_only_its_weights_cast(), adapter)
    engine_for(model, dtype="bf16").backward(lambda: loss_of(model, BATCH))
    assert "rounded" not in said()

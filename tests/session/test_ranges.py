"""Values that leave fp16's range: the stock stack fails, and autoprec gives fp32's gradients."""

import math

import cases
import pytest
import torch
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    fp32_gradients,
    loss_of,
    stock_error,
    stock_gradients,
)

from autoprec import AutoPrecError, Policy
from benchmarks.instruments import LinearFlops, gradient_error, gradients

BATCHES = [cases.batch(seed) for seed in range(5)]

OVERFLOWS = {
    "mt5": cases.mt5,
    "mt5-fp16-lora": lambda: cases.lora(cases.mt5().half()),
    "mt5-bf16-lora": lambda: cases.lora(cases.mt5().bfloat16()),
    "gemma3": cases.gemma3,
    "gemma3-fp16-lora": lambda: cases.lora(cases.gemma3().half()),
    "qwen2": lambda: cases.hot_attention("qwen2"),
    "qwen2-fp16-lora": lambda: cases.lora(cases.hot_attention("qwen2").half()),
    "phi": lambda: cases.hot_attention("phi"),
    "gpt-neox": lambda: cases.hot_attention("gpt_neox"),
    "tiny-stream": cases.tiny_stream,
    "deberta": cases.deberta,
    "mask": cases.Masked,
}


@pytest.mark.parametrize("case", OVERFLOWS)
def test_trains_like_fp32_where_stock_fails(case, device):
    model = OVERFLOWS[case]().to(device)
    assert stock_error(model, BATCHES[0]) > 0.2
    assert_like_fp32(autoprec_errors(model, BATCHES)[0])


@pytest.mark.parametrize("case", ["mt5", "gemma3-fp16-lora", "tiny-stream", "deberta"])
def test_range_alone_keeps_every_linear_layer_in_fp16(case, device):
    model = OVERFLOWS[case]().to(device)
    errors, engine = autoprec_errors(model, BATCHES[:1], tolerance=None, warmup_steps=1)
    with LinearFlops() as counter:
        engine.backward(lambda: loss_of(model, BATCHES[1]))
    assert_like_fp32(errors)
    assert counter.shares()["fp16"] == 1


def test_left_padding_with_low_scores(device):
    batches = [cases.batch(seed, left_padding=4) for seed in range(4)]
    model = cases.lora(cases.low_scores().half()).to(device)
    assert stock_error(model, batches[0]) == math.inf
    assert_like_fp32(autoprec_errors(model, batches)[0])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_healthy_model_is_left_alone_despite_its_masks(attention, dtype, device):
    model = cases.lora(cases.causal(attention=attention).to(device, dtype))
    errors, engine = autoprec_errors(model, [cases.batch(seed, left_padding=3) for seed in range(4)])
    assert_like_fp32(errors, 0.01)
    assert engine.plan.entries == ()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("case", ["mt5", "gemma3-fp16-lora", "qwen2-fp16-lora"])
def test_both_kinds_of_checkpointing(case, reentrant, device):
    model = OVERFLOWS[case]().to(device).train()
    exact = [fp32_gradients(model, [batch]) for batch in BATCHES[:4]]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_fp32(autoprec_errors(model, BATCHES[:4], exact)[0])


def test_a_wide_checkpointed_layer_with_frozen_fp16_children(device):
    model = cases.lora(
        cases.causal("opt", ffn_dim=64, word_embed_proj_dim=32, dropout=0.0).half(), target_modules=["q_proj"]
    )
    model = model.to(device).train()
    exact = [fp32_gradients(model, BATCHES[:1])]
    model.gradient_checkpointing_enable()
    overrides = {"*.layers.0": "fp32", "*.layers.0.fc1": "fp16"}
    assert_like_fp32(autoprec_errors(model, BATCHES[:1], exact, overrides=overrides)[0])


def test_a_tied_weight_runs_under_two_policies(device):
    model = cases.causal(tie_word_embeddings=True).to(device)
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    overrides = {"lm_head": "fp32", "model.layers.0.mlp": "bf16"}
    assert_like_fp32(autoprec_errors(model, BATCHES[:2], overrides=overrides)[0])
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_conv1d_is_rescaled(device):
    model = cases.causal("gpt2").eval().to(device)
    model.transformer.h[0].mlp.c_proj.weight.data *= 1e7
    assert stock_error(model, BATCHES[0]) == math.inf
    errors, engine = autoprec_errors(model, BATCHES)
    assert_like_fp32(errors)
    assert engine.plan.policies["transformer.h.0.mlp.c_proj"] is Policy.RESCALED


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("policy", [None, "bf16", "fp32"])
def test_quantized_layers_follow_their_policy(bits, policy, device, tmp_path):
    source = cases.causal()
    mlp = source.model.layers[0].mlp
    mlp.up_proj.weight.data *= 3e3
    mlp.down_proj.weight.data *= 1e5
    model = cases.lora(cases.quantized(source, tmp_path, bits, device)).train()
    dense = cases.lora(cases.quantized(source, tmp_path, bits, device).dequantize())
    dense.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, strict=False)
    with torch.autocast(device, enabled=False):
        layer = model.base_model.model.model.layers[0].mlp.down_proj.base_layer
        inputs = torch.full((2, 64), 300.0, device=device)
        assert not layer(inputs if bits == 4 else inputs.half()).isfinite().all()
    exact = [fp32_gradients(dense, [batch]) for batch in BATCHES[:4]]
    overrides = {"*.mlp": policy} if policy else {}
    assert_like_fp32(autoprec_errors(model, BATCHES[:4], exact, overrides=overrides)[0])


def test_a_weight_that_fp16_cannot_hold_is_named(device):
    model = cases.causal().bfloat16()
    model.model.norm.weight.data[0] = 1e5
    model = model.half().to(device)
    assert stock_error(model, BATCHES[0]) == math.inf
    with pytest.raises(AutoPrecError, match=r"model\.norm\.weight.*dtype=torch\.bfloat16"):
        engine_for(model).backward(lambda: loss_of(model, BATCHES[0]))


def test_bf16_is_the_remedy_where_it_is_allowed():
    plans = [autoprec_errors(cases.gemma3(), BATCHES[:1], allow_bf16=allow)[1].plan for allow in (True, "auto")]
    norm = "model.layers.0.post_feedforward_layernorm"
    assert [plan.policies[norm] for plan in plans] == [Policy.BF16, Policy.FP32]


def test_a_tiny_loss_gets_a_scale_above_the_stock_one(device):
    model = cases.causal().to(device)
    exact = {name: gradient * 1e-12 for name, gradient in fp32_gradients(model, BATCHES[:1]).items()}
    assert stock_error(model, BATCHES[0], scale=65536 * 1e-12) > 0.5
    engine = engine_for(model)
    engine.backward(lambda: loss_of(model, BATCHES[0]) * 1e-12)
    assert gradient_error(gradients(model), exact) < 0.01
    assert engine.plan.entries == ()


def test_a_branch_whose_gradients_underflow_is_caught(device):
    model = cases.causal().to(device)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.float() * 1e-11)
    exact = {k: g for k, g in fp32_gradients(model, BATCHES[:1]).items() if "layers.0.mlp" in k}
    engine = engine_for(model)
    engine.backward(lambda: loss_of(model, BATCHES[0]))
    assert gradient_error(gradients(model), exact) < 0.01
    engine.remove()
    model.zero_grad()
    assert gradient_error(stock_gradients(model, BATCHES[0], scale=65536), exact) > 0.5

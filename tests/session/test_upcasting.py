"""Adapters are upcast to fp32, and all other weights stay as they were."""

import cases
import peft
import pytest
import torch
import transformers as tf
from support import engine_for, in_fp32, logged, loss_of, same_weights, trained, trainer_for, weights

from autoprec import AutoPrec, AutoPrecError
from autoprec.core.plan.names import is_adapter
from autoprec.weights import upcasting
from benchmarks.stock import StockTrainer

BATCH = cases.batch()
DATA = cases.rows([BATCH] * 4)
TARGETS = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "full": None,
    "modules_to_save": peft.LoraConfig(modules_to_save=["lm_head", "norm"], **TARGETS),
    "bias": peft.LoraConfig(bias="all", **TARGETS),
    "dora": peft.LoraConfig(use_dora=True, **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


def dtypes(model, trainable):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trainable}


@pytest.mark.parametrize("method", ADAPTERS)
def test_fp16_trainable_weights_train(method, tmp_path, device):
    def model():
        base = cases.causal("qwen2")
        base.model.layers[0].mlp.down_proj.weight.data *= 1e3
        base.model.layers[0].mlp.up_proj.weight.data *= 1e4 if method != "full" else 1
        return (peft.get_peft_model(base, ADAPTERS[method]) if ADAPTERS[method] else base).half()

    with pytest.raises(ValueError, match="unscale FP16"):
        trained(model(), DATA, tmp_path, StockTrainer, device=device)
    trainer = trained(model(), DATA, tmp_path, device=device)
    assert logged(trainer) == pytest.approx(logged(in_fp32(model(), DATA, tmp_path, device=device)), rel=0.002)
    for name, weight in trainer.model.named_parameters():
        assert weight.dtype is (torch.float32 if is_adapter(name) else torch.float16)


def test_full_eval_does_not_round_the_master_weights(tmp_path):
    stock = trainer_for(cases.causal(), DATA, tmp_path, StockTrainer, fp16_full_eval=True)
    stock.evaluate()
    with pytest.raises(ValueError, match="unscale FP16"):
        stock.train()
    trainer = trainer_for(cases.causal(), DATA, tmp_path, fp16_full_eval=True)
    trainer.evaluate()
    assert same_weights(weights(trainer.model), weights(cases.causal()))
    trainer.train()
    assert logged(trainer)[-1] < logged(trainer)[0]


def test_fp16_whisper_generates_from_fp32_features(device):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(
        vocab_size=64, d_model=32, max_source_positions=8, begin_suppress_tokens=None, **sizes, **tokens
    )
    model = tf.WhisperForConditionalGeneration(config).to(device, torch.float16).eval().requires_grad_(False)
    features = torch.randn(2, 80, 16, device=device)
    with pytest.raises(RuntimeError, match="should be the same"):
        model.generate(features, max_new_tokens=3)
    model.proj_out.requires_grad_(True)
    engine = engine_for(model)
    found = model.generate(features, max_new_tokens=3)
    engine.remove()
    assert torch.equal(found, model.float().generate(features, max_new_tokens=3))


def test_identity_ties_and_optimizer_state_survive_a_cast_in_mid_run(device):
    model = cases.causal(tie_word_embeddings=True).to(device, torch.bfloat16)
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters)
    loss_of(model, BATCH).backward()
    optimizer.step()
    optimizer.zero_grad()
    engine = AutoPrec(model, optimizer, {"dtype": "fp16", "warmup_steps": 1, "storage": "fp32"})
    for _ in range(2):
        engine.backward(lambda: loss_of(model, BATCH))
        assert engine.step()
        assert dtypes(model, True) == {torch.float32}
        model.half()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(state["step"] == 3 and state["exp_avg"].dtype is torch.float32 for state in optimizer.state.values())


def test_an_upcast_that_cannot_fit_is_refused_with_its_sizes(monkeypatch):
    monkeypatch.setattr(upcasting, "free_memory", lambda device: 1000)
    model = cases.causal().half()
    with pytest.raises(AutoPrecError, match=r"24,736 trainable parameters.*0\.05 MiB to 0\.09 MiB"):
        engine_for(model, storage="fp32")
    assert dtypes(model, True) == {torch.float16}


@pytest.mark.parametrize(
    ("bits", "optimizer"), [(4, "paged_adamw_8bit"), (8, "adamw_bnb_8bit"), (4, "paged_adamw_32bit")]
)
def test_qlora_learns_with_evaluation_and_a_short_window(bits, optimizer, tmp_path, device):
    model = cases.lora(cases.quantized(cases.causal("qwen2"), tmp_path, bits, device), bias="all")
    settings = {"gradient_accumulation_steps": 8, "num_train_epochs": 4, "eval_strategy": "epoch"}
    trainer = trainer_for(model, DATA[:8], tmp_path, optim=optimizer, learning_rate=1e-2, device=device, **settings)
    trainer.evaluate()
    trainer.train()
    losses = logged(trainer, "eval_loss")
    assert len(losses) == 4
    assert losses == sorted(set(losses), reverse=True)
    assert all((weight.dtype is torch.float32) == is_adapter(name) for name, weight in model.named_parameters())


def test_evaluation_does_not_repack_4bit_weights(tmp_path):
    model = cases.lora(cases.quantized(cases.causal(), tmp_path, 4))
    layers = [module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True
    trainer_for(model, DATA, tmp_path).evaluate()
    assert layers
    assert not any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)

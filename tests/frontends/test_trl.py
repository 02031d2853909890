"""TRL's real trainers under `with_autoprec`."""

import math

import cases
import pytest
import torch
import transformers as tf
from datasets import Dataset
from older_libraries import is_before, since
from peft import LoraConfig
from support import arguments, events, logged

from autoprec import with_autoprec
from benchmarks.instruments import LinearFlops
from benchmarks.stock import StockFp16

trl = pytest.importorskip("trl")


def words(seed, count):
    return " ".join(f"w{token}" for token in cases.batch(seed)["input_ids"][0, :count].tolist())


PAIRS = Dataset.from_list(
    [{"prompt": words(i, 5), "chosen": " w5 w6 w7 w8", "rejected": " " + words(100 + i, 5)} for i in range(32)]
)
TEXTS = Dataset.from_list([{"text": words(i, 10)} for i in range(16)])
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"]}


def run(name, stack, model, data, folder, extra=None, **settings):
    """`stack` is "fp32", "stock" or "autoprec"."""
    kind = getattr(trl, f"{name}Trainer")
    kind = {"fp32": kind, "stock": type("Stock", (StockFp16, kind), {}), "autoprec": with_autoprec(kind)}[stack]
    settings = {"fp16": stack != "fp32", "bf16": False, **settings}
    args = arguments(folder, getattr(trl, f"{name}Config"), **settings)
    torch.manual_seed(0)
    model = model.float() if stack == "fp32" else model
    trainer = kind(model=model, args=args, train_dataset=data, processing_class=cases.tokenizer(), **(extra or {}))
    trainer.train()
    return trainer


MULTIMODAL = pytest.param(True, marks=since("trl", "0.29", "DPO of a vision model on text alone"))


@pytest.mark.parametrize("multimodal", [False, MULTIMODAL], ids=["text", "multimodal"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dpo_with_lora_follows_fp32(multimodal, dtype, tmp_path, device):
    def dpo(stack):
        model, extra = cases.gemma3(multimodal).to(dtype), {"peft_config": LoraConfig(**LORA)}
        settings = {"gradient_accumulation_steps": 2, "learning_rate": 0.003, "beta": 1.0, "device": device}
        return run("DPO", stack, model, PAIRS, tmp_path, extra, **settings)

    stock, exact, found = dpo("stock"), dpo("fp32"), dpo("autoprec")
    assert set(logged(stock)) == {0.0}
    assert math.isnan(logged(stock, "rewards/chosen")[0])
    assert logged(found)[0] == pytest.approx(0.693, abs=1e-3)
    assert logged(found)[-1] < 0.69
    assert logged(found) == pytest.approx(logged(exact), rel=0.01)
    assert logged(found, "rewards/margins") == pytest.approx(logged(exact, "rewards/margins"), abs=0.005)
    assert logged(found, "num_tokens") == logged(exact, "num_tokens")


@pytest.mark.parametrize("reference", ["separate", "precomputed"])
def test_the_plan_covers_dpos_reference(reference, tmp_path):
    def dpo(stack):
        extra = {"ref_model": cases.gemma3()} if reference == "separate" else {}
        data = Dataset.from_list(PAIRS.to_list()[:12])
        return run("DPO", stack, cases.gemma3(), data, tmp_path, extra, precompute_ref_log_probs=not extra)

    found = dpo("autoprec")
    assert logged(found)[0] == pytest.approx(0.693, abs=1e-3)
    assert logged(found) == pytest.approx(logged(dpo("fp32")), rel=0.01)


def test_sft_covers_the_fused_loss(tmp_path, device):
    def sft(stack):
        model = cases.causal()
        model.model.norm.weight.data *= 1e3
        model.lm_head.weight.data *= 1e3
        return run("SFT", stack, model, TEXTS, tmp_path, device=device, learning_rate=1e-5)

    assert set(logged(sft("stock"))) == {0.0}
    found = sft("autoprec")
    assert logged(found) == pytest.approx(logged(sft("fp32")), rel=0.01)
    with LinearFlops() as counter, torch.no_grad():
        found.model(
            cases.batch()["input_ids"].to(device),
            labels=cases.batch()["labels"].to(device),
            fused_lm_head=True,
        )
    assert counter.shares()["fp16"] > 0.85
    # Only a fused loss takes the head into fp32.
    assert (counter.shares()["fp16"] < 1) != is_before("trl", "1")


def test_sft_does_not_log_zero_for_a_batch_without_labels(tmp_path, said):
    data = Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [5, 6, 7] if i < 4 else [-100] * 3} for i in range(8)])
    settings = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    assert logged(run("SFT", "stock", cases.causal(), data, tmp_path, **settings))[1] == 0.0
    assert math.isnan(logged(run("SFT", "autoprec", cases.causal(), data, tmp_path, **settings))[1])
    assert "-100" in said()


def test_reward_modelling_follows_fp32(tmp_path):
    def reward(stack):
        config = cases.gemma3().config
        config.num_labels = 1
        model = tf.AutoModelForSequenceClassification.from_config(config)
        model.model.layers[0].post_feedforward_layernorm.weight.data[:8] = 6e4
        return run("Reward", stack, model, PAIRS.select(range(12)), tmp_path)

    assert set(logged(reward("stock"))) == {0.0}
    assert logged(reward("autoprec")) == pytest.approx(logged(reward("fp32")), rel=0.01)


@pytest.mark.parametrize("adapter", [False, True])
def test_grpo_generates_once_per_step_and_follows_fp32(adapter, tmp_path):
    def grpo(stack):
        seen = []

        def reward(completions, **kwargs):
            seen.append(completions)
            return [float(sum(map(ord, text)) % 7) for text in completions]

        model = cases.gemma3().half() if adapter else cases.gemma3()
        extra = {"reward_funcs": reward, "peft_config": LoraConfig(**LORA) if adapter else None}
        settings = {"num_generations": 4, "max_completion_length": 4, "beta": 0.04 * adapter, "max_steps": 2}
        data = PAIRS.select_columns("prompt")
        trainer = run("GRPO", stack, model, data, tmp_path, extra, train_sampling_strategy="random", **settings)
        return seen, logged(trainer, "grad_norm")

    with pytest.raises(RuntimeError, match="nan"):
        grpo("stock")
    (completions, norms), (exact_completions, exact_norms) = grpo("autoprec"), grpo("fp32")
    assert completions == exact_completions
    assert norms == pytest.approx(exact_norms, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "offset"), [(0.0, 100), (0.04, 100), (0.04, 0)])
def test_grpo_whose_first_rewards_tie_is_verified_once_they_differ(beta, offset, tmp_path):
    def grpo(stack):
        ties = [True, True]

        def reward(completions, **kwargs):
            return [0.0] * 4 if ties and ties.pop() else [0.0, 1.0, 2.0, 5.0]

        model = cases.causal("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
        model.transformer.h[0].mlp.c_proj.bias.data += offset
        extra = {"reward_funcs": reward, "peft_config": LoraConfig(r=4, target_modules=["c_fc"], fan_in_fan_out=True)}
        settings = {"num_generations": 4, "max_completion_length": 2, "beta": beta, "max_steps": 3}
        data = PAIRS.select_columns("prompt")
        return run("GRPO", stack, model, data, tmp_path, extra, train_sampling_strategy="random", **settings)

    found = grpo("autoprec")
    assert [event["step"] for event in events(tmp_path, "verify")] == [3]
    assert found.autoprec.plan.share_16bit > 0.9
    # The search starts from stock's error.
    assert [event["error"] > 0.05 for event in events(tmp_path, "search")] == [True] * bool(offset)
    assert logged(found, "grad_norm")[2] == pytest.approx(logged(grpo("fp32"), "grad_norm")[2], rel=0.01)


@since("trl", "0.26", "the cast of adapters to bf16")
def test_qlora_adapters_stay_fp32_and_unrounded(tmp_path):
    def adapters(kind):
        model = cases.lora(cases.quantized(cases.causal(), tmp_path, 4))
        args = arguments(tmp_path, trl.SFTConfig, fp16=False, bf16=True)
        kind(model=model, args=args, train_dataset=TEXTS, processing_class=cases.tokenizer())
        return next(weight for weight in model.parameters() if weight.requires_grad)

    assert adapters(trl.SFTTrainer).dtype is torch.bfloat16
    kept = adapters(with_autoprec(trl.SFTTrainer))
    assert kept.dtype is torch.float32
    assert not torch.equal(kept, kept.bfloat16().float())

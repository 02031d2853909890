"""Teachers and reward models in TRL's trainers."""

import warnings

import cases
import pytest
import torch
import transformers as tf
from datasets import Dataset
from support import arguments, logged

from autoprec import with_autoprec
from benchmarks.stock import StockFp16

trl = pytest.importorskip("trl")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    gkd = pytest.importorskip("trl.experimental.gkd")


def words(seed, count):
    return " ".join(f"w{token}" for token in cases.batch(seed)["input_ids"][0, :count].tolist())


PROMPTS = Dataset.from_list([{"prompt": words(i, 5)} for i in range(8)])
CHATS = Dataset.from_list(
    [
        {"messages": [{"role": "user", "content": words(i, 5)}, {"role": "assistant", "content": words(50 + i, 5)}]}
        for i in range(8)
    ]
)


def run(kind, config, stack, folder, model, data, extra, **settings):
    kind = {"fp32": kind, "stock": type("Stock", (StockFp16, kind), {}), "autoprec": with_autoprec(kind)}[stack]
    args = arguments(folder, config, fp16=stack != "fp32", bf16=False, max_steps=2, **settings)
    tokenizer = cases.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    torch.manual_seed(0)
    trainer = kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, **extra)
    trainer.train()
    return trainer


def overflowing(model, stack):
    return model.half().float() if stack == "fp32" else model.half()


def assert_follows_fp32(train, helper):
    exact, found = train("fp32"), train("autoprec")
    assert logged(found, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.02)
    assert min(logged(exact, "grad_norm")) > 0
    assert {name.partition(".")[0] for name in found.autoprec.plan.policies} == {helper}


@pytest.mark.parametrize("teacher_generates", [False, True])
def test_gkd_widens_its_teacher(teacher_generates, tmp_path):
    def train(stack):
        extra = {"teacher_model": overflowing(cases.gemma3(), stack)}
        settings = {"lmbda": 0.0, "seq_kd": teacher_generates, "max_new_tokens": 3}
        return run(gkd.GKDTrainer, gkd.GKDConfig, stack, tmp_path, cases.causal(), CHATS, extra, **settings)

    assert teacher_generates or set(logged(train("stock"))) == {0.0}
    assert_follows_fp32(train, "@Gemma3ForCausalLM")


def test_gkd_generates_before_its_first_step(tmp_path):
    def train(stack):
        extra, settings = {"teacher_model": cases.causal()}, {"lmbda": 1.0, "max_new_tokens": 3}
        return run(gkd.GKDTrainer, gkd.GKDConfig, stack, tmp_path, cases.gemma3(), CHATS, extra, **settings)

    with pytest.raises(RuntimeError, match="nan"):
        train("stock")
    assert_follows_fp32(train, "model")


def test_distillation_widens_its_teacher(tmp_path):
    def train(stack):
        extra = {"teacher_model": overflowing(cases.gemma3(), stack)}
        kinds = trl.DistillationTrainer, trl.DistillationConfig
        return run(*kinds, stack, tmp_path, cases.causal(), PROMPTS, extra, max_completion_length=3)

    assert set(logged(train("stock"))) == {0.0}
    assert_follows_fp32(train, "@Gemma3ForCausalLM")


def test_grpo_widens_its_reward_model(tmp_path):
    def train(stack):
        config = cases.gemma3().config
        config.num_labels = 1
        judge = tf.AutoModelForSequenceClassification.from_config(config).eval()
        judge.model.layers[0].post_feedforward_layernorm.weight.data[8:16] = 6e4
        extra = {"reward_funcs": overflowing(judge, stack), "reward_processing_classes": cases.tokenizer()}
        settings = {"num_generations": 4, "max_completion_length": 3, "train_sampling_strategy": "random"}
        return run(trl.GRPOTrainer, trl.GRPOConfig, stack, tmp_path, cases.causal(), PROMPTS, extra, **settings)

    assert not any(norm > 0 for norm in logged(train("stock"), "grad_norm"))
    assert_follows_fp32(train, "@Gemma3TextForSequenceClassification")

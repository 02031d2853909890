"""Skipping padding, and the head's work on tokens without a label, under Trainer and TRL."""

import cases
import pytest
import torch
import transformers as tf
from datasets import Dataset
from support import arguments, assert_like_fp32, gradient_errors_under_trainer, logged, trainer_for
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autoprec import AutoPrecTrainer, with_autoprec

BOTH = ("padding", "unlabelled")


class Rows(torch.utils._python_dispatch.TorchDispatchMode):
    """How many rows the products with a matrix of so many outputs have."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.seen.setdefault(args[-1].shape[1], args[-2].shape[0])
        return func(*args, **(kwargs or {}))


def run(model, batches, folder, kind=AutoPrecTrainer, config=None, **changes):
    """The plan, and the rows of the products in the last step."""
    rows = Rows()

    class Last(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == len(batches) - 1:
                rows.__enter__()

        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == len(batches) - 1:
                rows.__exit__(None, None, None)

    extra = {"autoprec": config, "callbacks": [Last]}
    errors, trainer = gradient_errors_under_trainer(model, batches, folder, kind, extra, **changes)
    assert_like_fp32(errors, 0.01)
    return trainer.autoprec.plan, rows.seen


def shortcuts(plan):
    return tuple(kind for kind in plan.fused if kind in BOTH)


MODELS = {
    "llama": lambda: cases.causal(intermediate_size=48, num_key_value_heads=1),
    "sliding window": lambda: cases.causal("mistral", intermediate_size=48, sliding_window=3),
    "absolute positions": lambda: cases.causal("gpt2", n_inner=48, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
    "lora": lambda: cases.lora(cases.causal(intermediate_size=48).half()),
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_only_the_tokens_that_count_are_computed(name, side, tmp_path, device):
    batches = [cases.padded(seed, side) for seed in range(4)]
    plan, rows = run(MODELS[name](), batches, tmp_path, device=device, gradient_checkpointing=side == "left")
    assert shortcuts(plan) == BOTH
    # The last padding on the left predicts a row's first token, which has a label here.
    assert rows[48] == int(batches[-1]["attention_mask"].sum()) + 3 * (side == "left")
    assert rows[cases.VOCABULARY] == int((batches[-1]["labels"][:, 1:] != -100).sum())
    assert "skipped: padding, unlabelled tokens" in " ".join(str(plan).split())
    assert not any(hasattr(one, "func") for one in ALL_ATTENTION_FUNCTIONS.values())


@pytest.mark.parametrize("side", ["right", "left"])
def test_causal_attention_gets_no_mask_for_padding_on_the_right(side, tmp_path, monkeypatch):
    stock, masks = ALL_ATTENTION_FUNCTIONS["sdpa"], []

    def attend(module, query, key, value, mask, **kwargs):
        masks.append(mask)
        return stock(module, query, key, value, mask, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    run(MODELS["llama"](), [cases.padded(seed, side) for seed in range(3)], tmp_path)
    assert (masks[-1] is None) == (side == "right")


def test_a_loss_that_balances_experts_by_the_mask_survives_any_padding(tmp_path):
    model = cases.causal("mixtral", num_local_experts=2, output_router_logits=True, router_aux_loss_coef=0.5)
    run(model, [cases.padded(0), cases.padded(1), cases.padded(2, "left")], tmp_path)


def test_a_plan_holds_while_tokens_are_skipped(tmp_path):
    plan, _ = run(cases.gemma3(), [cases.padded(seed) for seed in range(5)], tmp_path)
    assert plan.entries
    assert shortcuts(plan) == BOTH


def test_an_encoder_skips_padding(tmp_path):
    torch.manual_seed(0)
    config = tf.BertConfig(
        **{**cases.SIZES, "intermediate_size": 48}, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    batches = [{**cases.padded(seed), "labels": torch.tensor([0, 1, 1, 1])} for seed in range(3)]
    plan, rows = run(tf.BertForSequenceClassification(config), batches, tmp_path)
    assert shortcuts(plan) == ("padding",)
    assert rows[48] == int(batches[-1]["attention_mask"].sum())


def test_later_batches_may_be_dense_or_have_labels_on_their_padding(tmp_path):
    batches = [cases.padded(0), cases.padded(1), cases.batch(2), cases.padded(3, labels_padding=True)]
    plan, rows = run(MODELS["llama"](), batches, tmp_path)
    assert shortcuts(plan) == BOTH
    assert rows[48] == 48


class Smoothing(nn.Module):
    """Adds a little of the token before."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, values):
        return self.inner(values + 0.02 * nn.functional.pad(values, (0, 0, 1, -1)))


def test_a_model_that_mixes_tokens_outside_attention_is_found_out(tmp_path):
    model = MODELS["llama"]()
    model.model.layers[1].mlp = Smoothing(model.model.layers[1].mlp)
    plan, rows = run(model, [cases.padded(seed) for seed in range(3)], tmp_path)
    assert "mixes tokens outside attention" in plan.details
    assert (shortcuts(plan), rows[48]) == (("unlabelled",), 48)


class OwnLoss(tf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model(**inputs).loss


@pytest.mark.parametrize("reader", ["own loss", "hook", "later hook", "fuse: false"])
def test_nothing_is_skipped_where_the_user_could_see_it(reader, tmp_path):
    model, shapes = MODELS["llama"](), set()

    def look(module, inputs, output):
        shapes.add(output.shape[:2])

    class Later(AutoPrecTrainer):
        def log(self, *args, **kwargs):
            model.model.norm.register_forward_hook(look)

    if reader == "hook":
        model.model.norm.register_forward_hook(look)
    kind = {"own loss": with_autoprec(OwnLoss), "later hook": Later}.get(reader, AutoPrecTrainer)
    plan, rows = run(
        model, [cases.padded(seed) for seed in range(3)], tmp_path, kind, {"fuse": reader != "fuse: false"}
    )
    assert shortcuts(plan) == BOTH * (reader == "later hook")
    assert (rows[48], rows[cases.VOCABULARY]) == (48, 48)
    assert shapes <= {(4, 12)}


def test_dropout_does_not_keep_a_shortcut_from_being_verified(tmp_path):
    model = cases.lora(cases.causal(attention_dropout=0.2), lora_dropout=0.2)
    trainer = trainer_for(model, cases.rows([cases.padded(seed) for seed in range(2)]), tmp_path)
    trainer.train()
    assert shortcuts(trainer.autoprec.plan) == BOTH
    assert {module.p for module in model.modules() if isinstance(module, nn.Dropout)} == {0.2}


def test_a_quantized_base_skips_too(tmp_path):
    def losses(fuse):
        model = cases.lora(cases.quantized(cases.causal(hidden_size=64), tmp_path / "base", 4))
        data = cases.rows([cases.padded(seed) for seed in range(4)])
        trainer = trainer_for(model, data, tmp_path, extra={"autoprec": {"fuse": fuse}}, learning_rate=1e-2)
        trainer.train()
        assert shortcuts(trainer.autoprec.plan) == BOTH * fuse
        return logged(trainer) + logged(trainer, "grad_norm")

    assert losses(True) == pytest.approx(losses(False), rel=0.01)


@pytest.mark.parametrize(("name", "expected"), [("SFT", BOTH), ("DPO", ("padding",))])
def test_trl_logs_what_it_logs_in_fp32(name, expected, tmp_path):
    trl = pytest.importorskip("trl")
    texts = [" ".join(f"w{token}" for token in cases.batch(seed)["input_ids"][0, : 2 + seed % 9]) for seed in range(16)]
    replies = {"completion": " w5 w6 w7"} if name == "SFT" else {"chosen": " w5 w6 w7", "rejected": " w9"}
    data, logs = Dataset.from_list([{"prompt": text, **replies} for text in texts]), []
    for kind in (stock := getattr(trl, f"{name}Trainer"), with_autoprec(stock)):
        args = arguments(tmp_path, getattr(trl, f"{name}Config"), fp16=kind is not stock, bf16=False)
        extra = {"ref_model": cases.causal()} if name == "DPO" else {}
        trainer = kind(model=cases.causal(), args=args, train_dataset=data, processing_class=cases.tokenizer(), **extra)
        trainer.train()
        logs.append([one for key in ("loss", "grad_norm", "entropy", "num_tokens") for one in logged(trainer, key)])
    assert logs[1] == pytest.approx(logs[0], rel=0.01)
    assert shortcuts(trainer.autoprec.plan) == expected

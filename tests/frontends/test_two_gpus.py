"""Trainers in a process that sees two GPUs, as a notebook on Kaggle does."""

import cases
import pytest
import torch
import transformers as tf
from datasets import Dataset
from support import arguments, logged, trainer_for, weights
from torch import nn

from autoprec import AutoPrecTrainer, with_autoprec
from benchmarks.instruments import gradient_error

pytestmark = pytest.mark.two_gpus
# Shares differ in their numbers of labels, and the last batch has one row for two GPUs.
DATA = cases.rows(cases.batch(seed, left_padding=2 * seed) for seed in range(5))[:17]


class Normed(nn.Module):
    """Its results depend on which rows share a GPU."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 64)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.norm(self.embed(input_ids).flatten(0, 1)))
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


@pytest.mark.parametrize(("make", "accumulation"), [(cases.mt5, 1), (cases.causal, 2), (Normed, 1)])
def test_trainer_takes_the_batches_and_steps_of_stock(make, accumulation, tmp_path, said):
    def train(kind, **settings):
        settings |= {"optim": "sgd", "learning_rate": 0.01, "gradient_accumulation_steps": accumulation}
        trainer = trainer_for(make().cuda(), DATA, tmp_path, kind, device="cuda", **settings)
        before = weights(trainer.model)
        trainer.train()
        trainer.evaluate()
        return trainer, {name: weight - before[name] for name, weight in weights(trainer.model).items()}

    stock, exact = train(tf.Trainer, fp16=False)
    # The last batch has one row, whose gradients overflow. A steady step would be skipped for that, as in stock fp16.
    own, updates = train(AutoPrecTrainer, extra={"autoprec": {"warmup_steps": 3}})
    assert type(stock.model_wrapped) is nn.DataParallel
    assert own.state.global_step == stock.state.global_step == (3 if accumulation == 1 else 2)
    for key in ("loss", "eval_loss"):
        assert logged(own, key) == pytest.approx(logged(stock, key), rel=2e-3)
    assert 0 < gradient_error(updates, exact) < 0.02
    assert own.autoprec.plan.gradient_error < 0.02
    torch.testing.assert_close(dict(own.model.named_buffers()), dict(stock.model.named_buffers()), atol=1e-3, rtol=0)
    assert f"computes on one, with {8 * accumulation} rows a step" in said()
    assert "torchrun" in said()


def test_a_trl_trainer_which_stock_refuses_runs_as_with_one_gpu_visible(tmp_path, said):
    trl = pytest.importorskip("trl")

    def build(kind):
        args = arguments(tmp_path, trl.SFTConfig, "cuda", bf16=False)
        data = Dataset.from_list([{"text": "w5 w6 w7 w8"}] * 8)
        return kind(cases.causal(), args, train_dataset=data, processing_class=cases.tokenizer())

    with pytest.raises(ValueError, match="DataParallel"):
        build(trl.SFTTrainer)
    trainer = build(with_autoprec(trl.SFTTrainer))
    trainer.train()
    assert trainer.state.global_step == 2
    assert "computes on one, with 4 rows a step" in said()

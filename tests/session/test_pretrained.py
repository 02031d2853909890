"""Real checkpoints."""

import copy
import math

import pytest
import torch
import transformers as tf
from conformance.runs import run
from support import assert_like_fp32, engine_for, fp32_gradients, loss_of, stock_error, trainer_for

from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.helpers import with_flan_t5
from benchmarks.instruments import LinearFlops, gradient_error, gradients
from benchmarks.workloads import SAMPLE, Workload

pytestmark = pytest.mark.pretrained


def batches_for(name, count):
    return Workload(name, rows=2, length=48).batches(count, SAMPLE, ["text", "summary"], "cpu")


def test_flan_t5_small_has_fp32s_gradients_with_all_linear_layers_in_fp16(device):
    name = "google/flan-t5-small"
    model, batches = Workload(name).load(device), batches_for(name, 2)
    assert stock_error(model, batches[0]) == math.inf
    exact = [fp32_gradients(model, [batch]) for batch in batches]
    engine, errors = engine_for(model, warmup_steps=1), []
    for batch, expected in zip(batches, exact, strict=True):
        with LinearFlops() as counter:
            engine.backward(lambda batch=batch: loss_of(model, batch))
        errors.append(gradient_error(gradients(model), expected))
        assert engine.step()
    assert_like_fp32(errors, 0.02)
    assert counter.shares()["fp16"] >= 0.99


def test_flan_t5_base_loaded_in_fp16_has_fp32s_loss(tmp_path, device):
    name = "google/flan-t5-base"
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float16).to(device)
    (batch,) = batches_for(name, 1)
    with torch.no_grad():
        exact = float(loss_of(copy.deepcopy(model).float(), batch))
        with rehearsal(device, torch.float16), torch.autocast(device, torch.float16):
            stock = float(loss_of(model, batch))
    rows = [{key: value[index] for key, value in batch.items()} for index in range(2)]
    assert trainer_for(model, rows, tmp_path, device=device).evaluate()["eval_loss"] == pytest.approx(exact, rel=0.001)
    assert math.isfinite(stock)
    assert stock != pytest.approx(exact, rel=0.005)


@pytest.mark.parametrize("front_end", ["autocast loop", "lightning"])
@pytest.mark.slow
def test_flan_t5_small_has_fp32s_gradients_in_unchanged_code(front_end, tmp_path):
    name = "google/flan-t5-small"
    found = run(front_end, Workload(name).load("cpu"), batches_for(name, 2), tmp_path, warmup_steps=1)
    assert list(found.errors) == [1, 2]
    assert_like_fp32(found.errors.values(), 0.02)


def test_flan_t5_small_as_a_frozen_fp16_encoder_gives_fp32s_gradients():
    stock, own = with_flan_t5("encoder", inside=False)
    assert own <= 0.02 < stock

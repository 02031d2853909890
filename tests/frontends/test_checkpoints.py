"""Resuming: exactly, from stock, by stock, from damage, and after a kill."""

import contextlib
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import cases
import pytest
import torch
import transformers as tf
from support import engine_for, logged, loss_of, python, same_weights, trained, weights

from autoprec import AutoPrecError, Plan
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.tools.cli import main
from benchmarks.stock import StockTrainer

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"
CALM = [cases.batch(seed) for seed in range(7)]
DATA = cases.rows([*CALM[:3], cases.batch(9, rare=True), *CALM[3:]])
SAVING = {"save_strategy": "steps", "save_steps": 1}
MODELS = {
    "full": lambda: cases.rare_overflow(attention_dropout=0.1),
    "fp16-full": lambda: cases.mt5(dropout=0.1).half(),
    "fp16-lora": lambda: cases.lora(cases.gemma3().half(), lora_dropout=0.1, modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize("case", MODELS)
def test_resume_is_bit_identical_and_does_not_profile_again(case, tmp_path):
    def counted():
        model = MODELS[case]()
        model.register_forward_pre_hook(lambda *args: calls.append(1))
        return model

    calls = []
    unbroken = trained(counted(), DATA, tmp_path, **SAVING)
    # The first is in the middle of warm-up.
    for step in (1, 5):
        calls.clear()
        resumed = trained(counted(), DATA, tmp_path / "again", resume=str(tmp_path / f"checkpoint-{step}"))
        assert same_weights(weights(resumed.model), weights(unbroken.model))
        assert resumed.autoprec.state_dict() == unbroken.autoprec.state_dict()
    assert len(calls) == 3


@pytest.mark.parametrize("state", ["drained", "empty", "missing", "sound"])
def test_a_stock_checkpoint_resumes_with_a_calibrated_scale(state, tmp_path, said):
    data = cases.rows(CALM[:4])
    unbroken = trained(cases.causal(), data, tmp_path, StockTrainer, **SAVING)
    folder = tmp_path / "checkpoint-2"
    if state == "missing":
        (folder / "scaler.pt").unlink()
    elif state == "empty":
        torch.save({}, folder / "scaler.pt")
        with pytest.raises(RuntimeError, match="state dict is empty"):
            trained(cases.causal(), data, tmp_path, StockTrainer, resume=str(folder))
    elif state == "drained":
        torch.save({**torch.load(folder / "scaler.pt"), "scale": 0.0}, folder / "scaler.pt")
        stock = trained(cases.causal(), data, tmp_path, StockTrainer, resume=str(folder))
        assert not stock.model.lm_head.weight.isfinite().all()
    resumed = trained(cases.causal(), data, tmp_path, resume=str(folder))
    assert logged(resumed) == pytest.approx(logged(unbroken), rel=1e-4)
    assert "calibrated anew" in said()


@pytest.mark.parametrize(("stock", "settings"), [(StockTrainer, {}), (tf.Trainer, {"fp16": False, "bf16": True})])
def test_stock_resumes_from_an_autoprec_checkpoint(stock, settings, tmp_path):
    data = cases.rows(CALM[:5])
    unbroken = trained(cases.causal(), data, tmp_path, extra={"autoprec": {"fuse": False}}, **SAVING, **settings)
    with rehearsal("cpu", torch.bfloat16) if settings else contextlib.nullcontext():
        resumed = trained(cases.causal(), data, tmp_path, stock, resume=str(tmp_path / "checkpoint-3"), **settings)
    assert same_weights(weights(resumed.model), weights(unbroken.model))


@pytest.mark.parametrize("name", ["autoprec_plan.json", "autoprec_state.json"])
@pytest.mark.parametrize("content", ['{"version": 1, "ent', '{"version": 99}', "[]", '{"version": 1}'])
def test_a_damaged_file_costs_no_weights(name, content, tmp_path, said):
    data = cases.rows(CALM[:2])
    unbroken = trained(cases.mt5(), data, tmp_path, **SAVING)
    (tmp_path / "checkpoint-1" / name).write_text(content)
    resumed = trained(cases.mt5(), data, tmp_path, resume=str(tmp_path / "checkpoint-1"))
    assert logged(resumed) == pytest.approx(logged(unbroken), rel=1e-3)
    assert "no plan or loss scale is taken from" in said()


def test_a_half_written_checkpoint_is_refused_by_name(tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    for resume in (True, str(tmp_path / "checkpoint-4")):
        with pytest.raises(AutoPrecError, match="whole checkpoint"):
            trained(cases.causal(), DATA, tmp_path, resume=resume)


@pytest.mark.slow
def test_a_run_killed_while_it_saves_resumes_to_the_same_weights(tmp_path):
    killed = python(__file__, tmp_path, OMP_NUM_THREADS=str(torch.get_num_threads()))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (tmp_path / "checkpoint-6").exists()
    resumed = trained(MODELS["full"](), DATA, tmp_path, resume=True, **SAVING)
    assert same_weights(weights(resumed.model), weights(trained(MODELS["full"](), DATA, tmp_path / "whole").model))


def test_version_1_files_still_open(tmp_path, capsys):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    assert main(["report", str(tmp_path)]) == 0
    assert "-100" in capsys.readouterr().out
    model = cases.mt5()
    engine = engine_for(model)
    saved = json.loads((SAMPLES / "autoprec_state.json").read_text())
    engine.load_state_dict({**saved, "plan": json.loads((SAMPLES / "autoprec_plan.json").read_text())})
    assert engine.plan == Plan.load(SAMPLES)
    for part in ("scaler", "progress"):
        assert saved[part].items() <= engine.state_dict()[part].items()
    assert math.isfinite(engine.backward(lambda: loss_of(model, CALM[0])))


if __name__ == "__main__":
    save_optimizer = tf.Trainer._save_optimizer_and_scheduler

    def die(self, folder):
        if self.state.global_step == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        save_optimizer(self, folder)

    tf.Trainer._save_optimizer_and_scheduler = die
    trained(MODELS["full"](), DATA, sys.argv[1], **SAVING)

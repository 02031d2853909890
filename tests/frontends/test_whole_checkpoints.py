"""A damaged checkpoint is named, file and all, and the run goes on from the last whole one."""

import functools
import json
import shutil
from pathlib import Path

import cases
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration
from loops import loop
from support import same_weights, trained, trainer_for, weights
from transformers import TrainerCallback

from autoprec import AutoPrecAccelerator, AutoPrecError
from autoprec.frontends.transformers.checkpoints import checkpoint_to_resume
from autoprec.persistence.checkpoints import LIST_FILE

CALM = [cases.batch(seed) for seed in range(3)]
DATA = cases.rows(CALM)
SAVING = {"save_strategy": "steps", "save_steps": 1}
DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "nearly whole": lambda path: path.write_bytes(path.read_bytes()[:-3]),
}
# Resuming never reads these, and only the list can tell that they were written.
UNSEEN_WITHOUT_LIST = {"README.md", "config.json", "adapter_config.json", "generation_config.json", "training_args.bin"}


def sharded():
    model = cases.causal()
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="40KB")
    return model


def two_adapters():
    model = cases.lora(cases.causal())
    model.add_adapter("other", model.peft_config["default"])
    return model


def forget_lists(run):
    """Leaves checkpoints as the first release wrote them."""
    for path in run.rglob(LIST_FILE):
        path.unlink()


def each_damage(folder, listed):
    """Damages each file in each way, one at a time, and gives its name."""
    for path in [path for path in sorted(folder.rglob("*")) if path.is_file()]:
        content = path.read_bytes()
        for kind, damage in DAMAGE.items():
            unseen = not listed and path.name in UNSEEN_WITHOUT_LIST and (kind == "missing" or path.suffix == ".md")
            # The first release saved no plan beside a second adapter.
            unseen |= not listed and kind == "missing" and path == folder / "other/autoprec_plan.json"
            if not (unseen or path.name == "scaler.pt" or (path.name, kind) == (LIST_FILE, "missing")):
                damage(path)
                yield path.relative_to(folder).as_posix()
                path.write_bytes(content)


@pytest.mark.parametrize(
    ("model", "settings", "holds"),
    [
        (cases.causal, {}, "optimizer.pt"),
        (sharded, {}, "model.safetensors.index.json"),
        (two_adapters, {}, "other/adapter_model.safetensors"),
        (cases.causal, {"save_only_model": True}, "model.safetensors"),
    ],
    ids=["full", "sharded", "adapters", "model only"],
)
def test_trainer_passes_over_a_checkpoint_with_any_file_damaged(model, settings, holds, tmp_path):
    trainer, newest = trained(model(), cases.rows(CALM[:2]), tmp_path, **SAVING, **settings), tmp_path / "checkpoint-2"
    assert (newest / holds).exists()
    for listed in (True, False):
        assert checkpoint_to_resume(trainer, True, pytest.fail) == str(newest)
        for name in each_damage(newest, listed):
            warnings = []
            assert checkpoint_to_resume(trainer, True, warnings.append) == str(tmp_path / "checkpoint-1"), name
            assert f"{newest}, which is not whole: {name} is" in warnings[0]
        forget_lists(tmp_path)


def test_the_run_goes_on_to_the_same_weights_and_mends_its_checkpoint(tmp_path, said):
    unbroken = trained(cases.causal(attention_dropout=0.1), DATA, tmp_path, **SAVING)
    (tmp_path / "checkpoint-3/optimizer.pt").unlink()
    DAMAGE["halved"](tmp_path / "checkpoint-2/rng_state.pth")
    resumed = trained(cases.causal(attention_dropout=0.1), DATA, tmp_path, resume=True, **SAVING)
    assert same_weights(weights(resumed.model), weights(unbroken.model))
    assert "optimizer.pt is missing. Resuming from checkpoint-1" in said()
    assert checkpoint_to_resume(resumed, True, pytest.fail) == str(tmp_path / "checkpoint-3")


def test_a_named_checkpoint_is_refused_or_taken_with_a_warning_by_what_it_lacks(tmp_path):
    trained(cases.causal(), cases.rows(CALM[:2]), tmp_path, **SAVING)
    trainer, folder, warnings = trainer_for(cases.causal(), DATA, tmp_path), tmp_path / "checkpoint-2", []
    state = folder / "trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text())))
    (folder / "scaler.pt").unlink()
    assert checkpoint_to_resume(trainer, folder, pytest.fail) == folder, "an edited file is not a damaged one"

    (folder / "optimizer.pt").unlink()
    with pytest.raises(AutoPrecError, match=r"optimizer\.pt is missing.* last whole one, .*checkpoint-1"):
        trainer.train(resume_from_checkpoint=str(folder))
    (folder / "scheduler.pt").unlink()
    assert checkpoint_to_resume(trainer, folder, warnings.append) == folder
    shutil.rmtree(tmp_path / "checkpoint-1")
    assert checkpoint_to_resume(trainer, True, warnings.append) == str(folder)
    assert ["scheduler.pt is missing. Resuming from it with that state made anew" in one for one in warnings] == [
        True
    ] * 2
    (folder / "model.safetensors").unlink()
    with pytest.raises(AutoPrecError, match=r"no whole checkpoint.*in checkpoint-2, model\.safetensors is missing"):
        trainer.train(resume_from_checkpoint=True)


def test_a_list_of_version_1_is_read(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "samples/v1", tmp_path / "checkpoint-1")
    with pytest.raises(AutoPrecError, match=r"rng_state_1\.pth is missing"):
        checkpoint_to_resume(trainer_for(cases.causal(), DATA, tmp_path), True, pytest.fail)


def prepared(folder, **project):
    AcceleratorState._reset_state(True)
    config = ProjectConfiguration(str(folder), **{"automatic_checkpoint_naming": True, **project})
    accelerator, model = AutoPrecAccelerator(mixed_precision="fp16", cpu=True, project_config=config), cases.causal()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model, optimizer, _ = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer))
    accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    return accelerator, model, optimizer


def test_load_state_passes_over_a_state_with_any_file_damaged(tmp_path, said):
    accelerator, model, optimizer = prepared(tmp_path)
    saved = []
    for batch in CALM[:2]:
        loop(accelerator, model, optimizer, [batch])
        saved.append((accelerator.save_state(), weights(model)))
    for listed in (True, False):
        accelerator.load_state()
        assert same_weights(weights(model), saved[1][1])
        for name in each_damage(saved[1][0], listed):
            accelerator.load_state()
            assert same_weights(weights(model), saved[0][1]), name
            assert f"not whole: {name} is" in said().rpartition("passing over")[2]
        forget_lists(tmp_path)


def test_a_state_that_was_passed_over_is_kept_and_makes_way_for_the_next(tmp_path):
    accelerator, _, _ = prepared(tmp_path)
    folders = [accelerator.save_state(), accelerator.save_state()]
    (folders[1] / "optimizer.bin").unlink()
    accelerator, _, _ = prepared(tmp_path, iteration=1, total_limit=2)
    with pytest.raises(AutoPrecError, match=r"optimizer\.bin is missing.*checkpoint_0"):
        accelerator.load_state(folders[1])
    accelerator.load_state()
    assert accelerator.save_state() == folders[1]
    assert all((folder / "optimizer.bin").exists() for folder in folders)
    assert (tmp_path / "damaged_checkpoints/checkpoint_1/model.safetensors").exists()


def test_a_state_that_was_half_overwritten_is_refused(tmp_path, monkeypatch):
    accelerator, _, optimizer = prepared(tmp_path, automatic_checkpoint_naming=False)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    # accelerate has written the new weights by the time it asks for this.
    monkeypatch.setattr(optimizer, "state_dict", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state(tmp_path)
    with pytest.raises(AutoPrecError, match="the saving never ended"):
        accelerator.load_state(tmp_path)


@pytest.mark.parametrize(
    "name", ["_models", "_optimizers", "_schedulers", "_custom_objects", "_load_model_state_pre_hook"]
)
def test_accelerate_keeps_what_it_loads_under_the_names_that_autoprec_reads(name):
    assert name in Accelerator.load_state.__code__.co_names


@pytest.mark.parametrize(("file", "loaded"), [("model.safetensors", False), ("optimizer.pt", True)])
def test_a_damaged_best_checkpoint_does_not_cost_the_run(file, loaded, tmp_path, said):
    last = {}

    class Damage(TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **kwargs):
            last.update(weights(model))
            DAMAGE["halved"](Path(state.best_model_checkpoint) / file)

    # The highest loss is the first step's.
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    trainer = trained(cases.causal(), DATA, tmp_path, extra={"callbacks": [Damage()]}, **SAVING, **best)
    kept_last = all(torch.equal(last[name], weight) for name, weight in weights(trainer.model).items())
    assert kept_last == (tmp_path / "checkpoint-3").exists() == (not loaded)
    assert (f"checkpoint-1, cannot be loaded: {file} is cut short" in said()) == (not loaded)

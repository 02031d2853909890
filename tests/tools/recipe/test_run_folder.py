"""A run's folder is never overwritten unasked, and an interrupted run goes on to the same weights."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from autoprec.tools.inspection.source import find_source
from autoprec.tools.recipe.callbacks import Progress
from autoprec.tools.recipe.owned_files import RECORD_FILE


@pytest.fixture
def train(autoprec, tiny):
    def run(*words):
        return autoprec("train", "quickstart", f"model.name={tiny('t5')}", "training.max_steps=1", *words)

    return run


@pytest.fixture
def interrupt(monkeypatch):
    """Arranges for signals to arrive in the middle of a step."""

    def at(step, *numbers):
        def on_step_begin(self, args, state, control, **kwargs):
            for number in numbers if state.global_step + 1 == step else ():
                signal.raise_signal(number)

        monkeypatch.setattr(Progress, "on_step_begin", on_step_begin)

    return at


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_moves_none_of_its_own_files_aside(train):
    for words in ((), ("--overwrite",)):
        assert train(*words).status == 0
        assert not list(Path("runs/quickstart").glob("_replaced*"))
        assert Path("runs/quickstart/autoprec_events.jsonl").read_text().count("rehearsing true fp16") == 1


def test_a_finished_run_is_replaced_only_when_asked_and_only_by_a_run_that_starts(train):
    folder = Path("runs/quickstart")
    assert train("training.save_strategy=steps").status == 0
    (folder / "notes.txt").write_text("mine")
    first = contents(folder)

    refused = train()
    assert refused.status == 1
    assert "finished run. Pass --overwrite" in refused.err
    assert train("--overwrite", "peft.target_modules=nothing").status == 1
    assert "the model that it starts from" in train("--overwrite", f"model.name={folder}").err
    assert contents(folder) == first

    assert train("--overwrite", "peft.method=lora").status == 0
    assert (folder / "adapter_model.safetensors").exists()
    assert not any((folder / name).exists() for name in ("model.safetensors", "config.json", "checkpoint-1"))
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_folder_that_holds_a_model_or_is_a_file_is_refused(train, tiny):
    assert "already holds a model" in train(f"training.output_dir={tiny('bert')}").err
    Path("file").touch()
    assert "not a writable folder" in train("training.output_dir=file/run").err


def test_the_saved_recipe_repeats_the_run(train, autoprec):
    train("training.output_dir=first", "training.hub_token=not-for-disk")
    assert "not-for-disk" not in Path("first/autoprec_recipe.yaml").read_text()
    assert autoprec("train", "first/autoprec_recipe.yaml", "training.output_dir=second").status == 0
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_weights(train, interrupt, number):
    steps, handler = "training.max_steps=6", signal.getsignal(number)
    train(steps, "training.output_dir=unbroken")
    interrupt(4, number)
    stopped = train(steps)
    assert stopped.status == 128 + number
    assert "stopped at step 4" in stopped.err
    assert f"{steps} --resume" in stopped.err
    assert signal.getsignal(number) == handler
    assert "unfinished run" in train(steps).err
    assert "data.max_length was 256 and is 9" in train(steps, "data.max_length=9", "--resume").err

    assert train(steps, "--resume").status == 0
    assert Path("runs/quickstart/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


def test_a_second_ctrl_c_stops_at_once(train, interrupt):
    interrupt(1, signal.SIGINT, signal.SIGINT)
    result = train()
    assert result.status == 130
    assert "interrupted" in result.err
    assert not Path("runs/quickstart/train_results.json").exists()


def test_a_named_checkpoint_resumes_into_another_folder(train):
    train(
        "training.max_steps=2",
        "training.save_strategy=steps",
        "training.save_steps=1",
        "training.output_dir=a",
    )
    again = [
        "training.max_steps=2",
        "training.resume_from_checkpoint=a/checkpoint-1",
        "training.output_dir=b",
    ]
    assert train(*again, "training.learning_rate=1").status == 0
    # The learning rate comes from the checkpoint's scheduler, so equal weights show that it was loaded.
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert "finished run" in train(*again).err


def test_resume_names_a_damaged_checkpoint_and_takes_the_last_whole_one(train, said):
    saving, model = (
        ["training.max_steps=2", "training.save_strategy=steps", "training.save_steps=1"],
        "model.safetensors",
    )
    train(*saving, "training.output_dir=a")
    unbroken = Path("a", model).read_bytes()
    Path("a/checkpoint-2", model).write_bytes(unbroken[:1000])
    shutil.copytree("a", "b")
    refused = train(*saving, "training.output_dir=b", "training.resume_from_checkpoint=a/checkpoint-2", "--overwrite")
    assert f"{model} is cut short" in refused.err
    assert Path("b", model).read_bytes() == unbroken

    Path("a", model).unlink()
    assert train(*saving, "training.output_dir=a", "--resume").status == 0
    assert f"{model} is cut short or damaged. Resuming from checkpoint-1" in said()
    assert Path("a", model).read_bytes() == unbroken


SAVING = ("training.save_strategy=steps", "training.save_steps=1")


@pytest.mark.parametrize("has_record", [True, False], ids=["this release", "an earlier release"])
def test_overwriting_and_the_limit_on_checkpoints_leave_the_users_files(train, has_record):
    folder = Path("runs/quickstart")
    train(*SAVING, "training.max_steps=2")
    old_weights = (folder / "model.safetensors").read_bytes()
    if not has_record:
        (folder / RECORD_FILE).unlink()
    before = contents(folder)
    shutil.copytree(folder / "checkpoint-1", folder / "checkpoint-1-best")
    for name in ("model.safetensors.bak", "adapter_model.old", "README.md", "checkpoint-1/notes.txt"):
        (folder / name).write_text("mine")
    users = {path: content for path, content in contents(folder).items() if path not in before}

    again = train(*SAVING, "training.max_steps=3", "training.save_total_limit=1", "peft.method=lora", "--overwrite")
    assert again.status == 0, again.err
    assert users.items() <= contents(folder).items()
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (1, "1-best", 3)]
    assert os.listdir(folder / "checkpoint-1") == ["notes.txt"]
    assert not (folder / "model.safetensors").exists()
    assert (old_weights in contents(folder / "_replaced-1").values()) == (not has_record)


def test_the_limit_on_checkpoints_keeps_the_best_one(train):
    best = ["training.eval_strategy=steps", "training.eval_steps=1", "training.metric_for_best_model=loss"]
    # The loss falls, so the first step counts as the best.
    train(*SAVING, *best, "training.greater_is_better=true", "training.max_steps=4", "training.save_total_limit=2")
    assert sorted(path.name for path in Path("runs/quickstart").glob("checkpoint-*")) == [
        "checkpoint-1",
        "checkpoint-4",
    ]


def test_an_interrupted_overwrite_keeps_the_old_model_and_stands_for_its_own_checkpoint(train, interrupt):
    train()
    weights = Path("runs/quickstart/model.safetensors").read_bytes()
    interrupt(1, signal.SIGTERM)
    train("training.max_steps=2", "--overwrite")
    assert Path("runs/quickstart/model.safetensors").read_bytes() == weights
    assert find_source("runs/quickstart").base.name.endswith("checkpoint-1")


def test_an_earlier_releases_run_resumes(train):
    folder = Path("runs/quickstart")
    train(*SAVING)
    (folder / RECORD_FILE).unlink()
    recipe = folder / "autoprec_recipe.yaml"
    recipe.write_text(recipe.read_text().replace("  use_kernels: false\n", ""))
    assert train(*SAVING, "training.max_steps=2", "training.save_total_limit=1", "--resume").status == 0
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("words", "failure"),
    [
        ((), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
        (SAVING, RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed")),
    ],
    ids=["the model", "a checkpoint"],
)
def test_a_full_disk_is_named_and_leaves_the_old_model(train, monkeypatch, words, failure):
    def save(*args, **kwargs):
        raise failure

    train()
    weights = Path("runs/quickstart/model.safetensors").read_bytes()
    monkeypatch.setattr(torch, "save", save)
    result = train(*words, "training.learning_rate=1e-2", "--overwrite")
    assert (result.status, "error: the disk is full" in result.err) == (1, True)
    assert Path("runs/quickstart/model.safetensors").read_bytes() == weights
    assert not list(Path("runs/quickstart").glob(".autoprec*"))

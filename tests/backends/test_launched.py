"""DeepSpeed and FSDP2 as users start them: unchanged scripts under a launcher, and recipes."""

import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as tf
from command_fixtures import autoprec, tiny  # noqa: F401
from support import python

SCRIPT = """
import json, os, sys
import zero, cases, torch, transformers as tf
from support import arguments, logged

folder, backend, fault = sys.argv[-3:]
model = cases.gemma3()
sharding = {"fsdp": True} if backend == "fsdp2" else {"deepspeed": zero.settings(int(backend[-1])), "max_grad_norm": 0}
calls = iter(range(1000))

def fail(*args):
    if os.environ["RANK"] == "1" and next(calls) >= {"dies": 1, "is full": 0}.get(fault, 1000):
        os._exit(9) if fault == "dies" else torch.empty(2**60)

model.model.layers[1].mlp.up_proj.register_forward_hook(fail)
data = cases.rows([cases.batch(seed) for seed in range(8)])
trainer = tf.Trainer(model, arguments(folder, **sharding), train_dataset=data)
trainer.train()
trainer.save_model()
trainer.save_state()
"""


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def launched(launcher, folder, backend, fault="none"):
    importlib.metadata.version("deepspeed")
    (folder / "train.py").write_text(SCRIPT)
    tests = Path(__file__).parents[1]
    paths = {
        "PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [sys.executable, "-m", "autoprec", "run", *launcher, folder / "train.py", folder, backend, fault]
    environment = {**os.environ, **paths, "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def train_on_two_ranks(folder, *words):
    (script := folder / "command.py").write_text(
        "import zero, runpy\nrunpy.run_module('autoprec', run_name='__main__')"
    )
    process = python(script, "train", *words, f"training.output_dir={folder / 'run'}", ranks=2)
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.slow
def test_an_unchanged_script_trains_under_deepspeeds_launcher(tmp_path):
    launcher = ["deepspeed", "--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    process = launched(launcher, tmp_path, "zero3")
    assert process.returncode == 0, process.stderr[-3000:]
    logs = [one for one in json.loads((tmp_path / "trainer_state.json").read_text())["log_history"] if "loss" in one]
    assert [(4 < one["loss"] < 4.3, one["skipped_steps"]) for one in logs] == [(True, 0)] * 4
    assert json.loads((tmp_path / "autoprec_plan.json").read_text())["entries"]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "fault"), [("zero3", "dies"), ("zero3", "is full"), ("fsdp2", "is full")])
def test_a_rank_that_fails_ends_the_run(backend, fault, tmp_path):
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    process = launched(launcher, tmp_path, backend, fault)
    assert process.returncode != 0
    assert ("exitcode  : 9" if fault == "dies" else "allocate") in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("deepspeed", []),
        ("deepspeed", ["training.deepspeed.zero_optimization.stage=2", "peft.r=4", "merge=true"]),
        ("fsdp", ["training.fsdp_config.state_dict_type=SHARDED_STATE_DICT"]),
    ],
    ids=["zero3", "zero2 merged", "fsdp2"],
)
def test_a_bundled_recipe_saves_the_model_that_it_has_evaluated(recipe, changes, tiny, tmp_path):  # noqa: F811
    importlib.metadata.version("deepspeed")
    model, folder = tiny("llama"), tmp_path / "run"
    settings = [f"model.name={model}", "training.learning_rate=3e-3", "training.save_steps=2", "training.max_steps=4"]
    train_on_two_ranks(tmp_path, recipe, *settings, *changes)
    results = json.loads((folder / "eval_results.json").read_text())
    assert results["eval_loss"] < results["eval_loss_before"]
    assert (folder / "autoprec_plan.json").exists()
    saved = folder / "merged" if "merge=true" in changes else folder
    before, after = (tf.AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32) for one in (model, saved))
    moves = [(one - other).abs().max() for one, other in zip(before.parameters(), after.parameters(), strict=True)]
    assert 2e-3 < max(moves) < 0.05 or (saved != folder and max(moves) > 0)


@pytest.mark.slow
def test_zero3_loads_a_head_that_the_config_calls_tied(tiny, tmp_path):  # noqa: F811
    """As flan-t5 has one."""
    importlib.metadata.version("deepspeed")
    base = shutil.copytree(tiny("t5"), tmp_path / "base")
    stored = safetensors.torch.load_file(base / "model.safetensors")
    stored["lm_head.weight"] = torch.randn_like(stored["shared.weight"])
    safetensors.torch.save_file(stored, base / "model.safetensors", {"format": "pt"})
    settings = [f"model.name={base}", "training.deepspeed.zero_optimization.stage=3", "training.max_steps=1"]
    train_on_two_ranks(tmp_path, "quickstart", *settings)
    saved = tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run", dtype=torch.float32)
    for name in ("lm_head.weight", "shared.weight"):
        assert torch.allclose(saved.get_parameter(name), stored[name].float(), atol=0.01)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fsdp"], "torchrun --nproc-per-node"),
        (["fsdp", "training.deepspeed=zero.json"], "do not go together"),
        (["lora", "training.deepspeed=zero.json"], "zero.json"),
        (["deepspeed", "training.deepspeed.zero_optimization.stage=4"], "use 1, 2 or 3"),
    ],
)
def test_a_mistake_in_sharding_is_named_before_any_download(words, message, autoprec):  # noqa: F811
    importlib.metadata.version("deepspeed")
    result = autoprec("train", *words, "model.name=nobody/nothing")
    assert result.status == 1
    assert message in result.err

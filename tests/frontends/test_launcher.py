"""`autoprec run` on unchanged scripts, and the examples."""

import json
import math
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import cases
import pytest
from support import events, loss_of, python, stock_error

from autoprec import AutoPrecError, Plan
from autoprec.frontends.launch import launcher
from autoprec.tools.cli import main

ROOT = Path(__file__).parents[2]
SCRIPT = """
import math, sys
import cases, torch, transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support import arguments, logged
from neighbour import VALUE

assert __name__ == "__main__" and sys.argv[1:] == ["--help", "a b"] and VALUE == 1

class Mine(transformers.Trainer):
    def __init__(self, extra, **kwargs):
        super().__init__(**kwargs)

data = cases.rows([cases.batch(seed) for seed in range(4)])
trainer = Mine(1, model=cases.mt5(), args=arguments("out"), train_dataset=data)
trainer.train()
assert isinstance(trainer, Mine) and trainer.autoprec.config.headroom == 8
assert all(loss > 0 for loss in logged(trainer))

accelerator, model = Accelerator(mixed_precision="fp16", cpu=True), cases.mt5()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
accelerator.backward(model(**cases.batch()).loss)
optimizer.step()
assert accelerator.autoprec.plan.entries and not accelerator.optimizer_step_was_skipped
print("finished")
sys.exit(0 if accelerator.num_processes > 1 else 7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [0, 2], ids=["alone", "torchrun"])
def test_an_unchanged_script_runs_with_its_arguments_and_exit_code(ranks, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/script.py").write_text(SCRIPT)
    (tmp_path / "src/neighbour.py").write_text("VALUE = 1")
    (tmp_path / "config.yaml").write_text("headroom: 8")
    command = ["-m", "autoprec", "run", "src/script.py", "--help", "a b"]
    process = python(*command, ranks=ranks, cwd=tmp_path, AUTOPREC_CONFIG="config.yaml")
    assert process.stdout.count("finished") == max(ranks, 1), process.stderr
    assert process.returncode == (0 if ranks else 7)
    assert Plan.load(tmp_path / "out").entries


def test_a_child_pays_for_no_library_and_runs_the_users_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, {'torch', 'yaml'} & set(sys.modules), sys.argv[1:])"
    command = ["-m", "autoprec", "run", sys.executable, "-c", f"{code}; sys.exit(7)", "--help", "a b"]
    process = python(*command, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert (process.returncode, process.stdout, process.stderr) == (7, "True set() ['--help', 'a b']\n", "")


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize(("handler", "status"), [("lambda *_: sys.exit(5)", 5), ("signal.SIG_DFL", -signal.SIGTERM)])
def test_a_signal_reaches_the_command_and_its_fate_comes_back(handler, status):
    code = f"import signal, sys; signal.signal(signal.SIGTERM, {handler}); print(flush=True); input()"
    command = [sys.executable, "-m", "autoprec", "run", sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == status


def test_a_module_runs_as_main_and_unmanaged_training_is_told_before_it_exits(tmp_path, monkeypatch, said):
    (tmp_path / "my_training.py").write_text(
        "import sys, torch\n"
        "torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.1).step()\n"
        "sys.exit(f'{__name__} {sys.argv[1:]}')"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=re.escape("__main__ ['-m', 'x']")):
        main(["run", "-m", "my_training", "-m", "x"])
    assert "this SGD trains its float32 weights as the script is written, without autoprec" in said()
    with pytest.raises(AutoPrecError, match="there is no module 'my_trainig'"):
        launcher.run_module("my_trainig", [])
    with pytest.raises(AutoPrecError, match=r"there is no module 'json\.nil'"):
        launcher.run_module("json.nil", [])


def test_a_script_knows_its_file_after_it_changes_folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text("import os, sys\nos.chdir('..')\nsys.exit((os.path.exists(__file__), *sys.argv))")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=re.escape("(True, 'job.py')")):
        main(["run", "job.py"])


@pytest.mark.parametrize(
    ("target", "advice"),
    [("job.sh", "autoprec run bash job.sh"), ("job.ipynb", "enable"), ("src", "Name the script"), ("nil", "-m nil")],
)
def test_what_cannot_be_run_gets_advice(target, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("job.sh", "job.ipynb"):
        Path(name).write_text("{}")
    Path("src").mkdir()
    with pytest.raises(AutoPrecError, match=advice):
        launcher.run(target, [])


@pytest.mark.slow
def test_trls_own_command_trains_a_model_that_overflows_in_its_child_process(tmp_path):
    pytest.importorskip("trl")
    model, tokenizer = cases.rare_overflow(), cases.tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    inputs = cases.batch(rare=True)
    assert stock_error(model, inputs) == math.inf
    (tmp_path / "data").mkdir()
    rows = (json.dumps({"input_ids": row}) for row in inputs["input_ids"].tolist())
    (tmp_path / "data/train.jsonl").write_text("\n".join(rows))
    options = "--model_name_or_path model --dataset_name data --output_dir out --fp16 --use_cpu --max_steps 2"
    command = ["-m", "autoprec", "run", Path(sys.executable).with_name("trl"), "sft", *options.split()]
    process = python(*command, cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 0, process.stderr
    losses = [event["loss"] for event in events(tmp_path / "out", "step")]
    assert len(losses) == 2
    assert losses[0] == pytest.approx(loss_of(model, {**inputs, "labels": inputs["input_ids"]}).item(), rel=0.01)
    assert "without autoprec" not in process.stderr


def test_importing_autoprec_patches_nothing():
    import accelerate
    import transformers

    import autoprec

    assert all(getattr(autoprec, name) for name in autoprec.__all__)
    assert all(type(cls.__new__(cls)) is cls for cls in (transformers.Trainer, accelerate.Accelerator))


@pytest.mark.parametrize("name", ["trainer", "accelerate_loop", "plain_pytorch", "lightning_module", "autocast_loop"])
def test_an_example_trains_a_model_that_overflows(name, tmp_path, monkeypatch, capsys):
    cases.mt5().save_pretrained(tmp_path / "model")
    cases.tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "model"])
    monkeypatch.setenv("AUTOPREC_CONFIG", str(ROOT / "recipes/accelerate/autoprec.yaml"))
    path = str(ROOT / f"examples/{name}.py")
    main(["run", path, "model"]) if name == "autocast_loop" else runpy.run_path(path)
    assert 0 < float(re.search(r"final loss (\S+)", capsys.readouterr().out)[1]) < math.inf
    assert name == "autocast_loop" or Plan.load(next((tmp_path / "runs").iterdir())).entries


def test_the_notebook_trains_and_shows_its_verdict(tmp_path, monkeypatch):
    cases.mt5().save_pretrained(tmp_path / "google/flan-t5-small")
    cases.tokenizer().save_pretrained(tmp_path / "google/flan-t5-small")
    monkeypatch.chdir(tmp_path)
    names, shown = {}, []
    try:
        for cell in json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]:
            if cell["cell_type"] == "code":
                *lines, last = cell["source"]
                exec("".join(lines) + (last if " = " in last else f"shown = {last}"), names)
                shown.append(names.pop("shown", None))
    finally:
        names["autoprec"].disable()
    *_, loss, plan, report = shown
    assert 0 < loss < math.inf
    assert all("would have overflowed" in one._repr_html_() for one in (plan, report))

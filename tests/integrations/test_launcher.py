"""`autoprec run` on unchanged scripts, and the examples."""

import math
import re
import runpy
import sys
from pathlib import Path

import cases
import pytest
from support import python

from autoprec import Plan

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


def test_importing_autoprec_patches_nothing():
    import accelerate
    import transformers

    import autoprec

    assert all(getattr(autoprec, name) for name in autoprec.__all__)
    assert all(type(cls.__new__(cls)) is cls for cls in (transformers.Trainer, accelerate.Accelerator))


@pytest.mark.parametrize("name", ["trainer", "accelerate_loop", "plain_pytorch"])
def test_an_example_trains_a_model_that_overflows(name, tmp_path, monkeypatch, capsys):
    cases.mt5().save_pretrained(tmp_path / "model")
    cases.tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "model"])
    monkeypatch.setenv("AUTOPREC_CONFIG", str(ROOT / "recipes/accelerate/autoprec.yaml"))
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert 0 < float(re.search(r"final loss (\S+)", capsys.readouterr().out)[1]) < math.inf
    assert Plan.load(next((tmp_path / "runs").iterdir())).entries

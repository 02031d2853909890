"""DDP, FSDP2 and DeepSpeed on two real gloo processes. The scenarios are in the files that `SCRIPTS` names."""

import ast
import functools
import importlib.metadata
import sys
from pathlib import Path

import pytest
from support import python

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
SCRIPTS = {
    "ddp": "two_ranks.py",
    "fsdp2": "two_ranks.py",
    "fsdp2 alone": "fsdp_ranks.py",
    **{f"zero{stage}": "zero_ranks.py" for stage in (1, 2, 3)},
}


def scenarios_in(script):
    """Read and not imported, since importing DeepSpeed changes this process."""
    statements = (one for one in ast.parse((TESTS / script).read_text()).body if isinstance(one, ast.Assign))
    return [
        name.id for one in statements if getattr(one.targets[0], "id", "") == "SCENARIOS" for name in one.value.elts
    ]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def run(backend):
        if backend.startswith("zero"):
            importlib.metadata.version("deepspeed")
        folder = tmp_path_factory.mktemp("ranks")
        return folder, python(TESTS / SCRIPTS[backend], folder, backend, ranks=2)

    return run


@pytest.mark.parametrize(
    ("backend", "scenario"), [(backend, one) for backend, script in SCRIPTS.items() for one in scenarios_in(script)]
)
def test_on_two_ranks(backend, scenario, results):
    folder, process = results(backend)
    failure = folder / f"{scenario}.failed"
    assert (folder / f"{scenario}.passed").exists(), failure.read_text() if failure.exists() else process.stderr[-3000:]


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero3"])
def test_only_rank_0_speaks(backend, results):
    folder, _ = results(backend)
    assert "widened" in (folder / "rank0.log").read_text()
    assert (folder / "rank1.log").read_text() == ""


ENDS_AFTER_A_STEP = """
import os, sys
from pathlib import Path
import torch, torch.distributed as dist
import autoprec

autoprec.enable()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

# As on a busy machine: gloo's threads get the core only while the script waits.
cores = sorted(os.sched_getaffinity(0))
workers = 0
for task in Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(task.name), {cores[dist.get_rank() % len(cores)]})
    if "runloop" in (task / "comm").read_text():
        os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
        workers += 1
assert workers

with torch.autocast("cpu", torch.bfloat16):
    loss = model(torch.randn(4, 8)).float().square().mean()
loss.backward()
optimizer.step()
if sys.argv[1] == "destroyed":
    dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.parametrize("group", ["left", "destroyed"])
def test_a_script_that_ends_right_after_a_step_exits_cleanly(group, tmp_path):
    (tmp_path / "script.py").write_text(ENDS_AFTER_A_STEP)
    process = python("script.py", group, ranks=2, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "gradient error against fp32" in process.stderr

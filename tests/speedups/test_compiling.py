"""Compiling the repeated layers. Most tests trace them as usual, and leave out only the building of kernels."""

import importlib

import cases
import pytest
import torch
from support import (
    assert_like_fp32,
    autoprec_errors,
    gradient_errors_under_trainer,
    logged,
    trained,
)
from torch._dynamo.backends.debugging import aot_eager

from autoprec.speedups import compiling

ON = {"autoprec": {"compile": True}}
BATCHES = [cases.padded(seed, length=12 + seed) for seed in range(5)]


@pytest.fixture(autouse=True)
def no_graphs():
    compiling._graphs_for.cache_clear()
    yield
    torch.compiler.reset()


class Compiler:
    def __init__(self):
        self.graphs = self.calls = 0
        self.breaks_at, self.factor = None, 1.0

    def __call__(self, graph, inputs):
        if self.breaks_at is not None and self.graphs >= self.breaks_at:
            raise OSError("no C++ compiler was found")
        self.graphs += 1
        run = aot_eager(graph, inputs)

        def counted(*args):
            self.calls += 1
            return [one * self.factor if torch.is_tensor(one) and one.requires_grad else one for one in run(*args)]

        return counted


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(importlib.import_module("torch._inductor.compile_fx"), "compile_fx", found := Compiler())
    return found


@pytest.mark.slow
@pytest.mark.real_gpu("Triton")
def test_real_kernels_hold_a_plan_while_tokens_are_skipped(tmp_path, device):
    settings = {"extra": ON, "device": device, "gradient_checkpointing": True}
    errors, trainer = gradient_errors_under_trainer(cases.gemma3(), BATCHES, tmp_path, **settings)
    assert_like_fp32(errors)
    assert trainer.autoprec.plan.entries
    assert {"padding", "compiled"} <= set(trainer.autoprec.plan.fused)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_and_batches_of_any_size_share_their_graphs(checkpointing, compiler, tmp_path, said):
    model = cases.lora(cases.causal(num_hidden_layers=5).half())
    errors, trainer = gradient_errors_under_trainer(
        model, BATCHES, tmp_path, extra=ON, gradient_checkpointing=checkpointing
    )
    assert_like_fp32(errors, 0.01)
    # The first layer's input has no gradient, and the loss has a graph of its own.
    assert compiler.graphs <= 3
    assert compiler.calls >= 5 * len(BATCHES)
    assert "skipped: padding, unlabelled tokens; layers compiled" in str(trainer.autoprec.plan)
    assert "new form" not in said()


def test_a_reentrant_checkpoint_is_not_compiled_in_one_of_its_two_passes(compiler, tmp_path):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    errors, trainer = gradient_errors_under_trainer(cases.causal(), BATCHES[:2], tmp_path, extra=ON, **reentrant)
    assert_like_fp32(errors, 0.01)
    # That of the loss.
    assert compiler.graphs == 1
    assert "reentrant checkpoint" in " ".join(trainer.autoprec.plan.details.split())


def test_a_plain_loop_compiles_too(compiler):
    errors, engine = autoprec_errors(cases.causal(use_cache=False), BATCHES[:3], compile=True)
    assert_like_fp32(errors, 0.01)
    assert "compiled" in engine.plan.fused
    assert compiler.calls


@pytest.mark.parametrize(
    ("fault", "reason"), [({"breaks_at": 0}, "no C++ compiler was found"), ({"factor": 1.2}, "error would rise")]
)
def test_a_compiler_that_fails_or_is_wrong_costs_only_the_compiling(fault, reason, compiler, tmp_path):
    vars(compiler).update(fault)
    errors, trainer = gradient_errors_under_trainer(cases.causal(), BATCHES, tmp_path, extra=ON)
    assert_like_fp32(errors, 0.01)
    dropped = {one.kind: one.dropped for one in trainer.autoprec.plan.fusions}
    assert reason in dropped["compiled"]
    assert dropped["padding"] is None


@pytest.mark.parametrize(("breaks_at", "line"), [(None, "holds up this one step"), (2, "run without compiling")])
def test_inputs_of_a_new_form_in_mid_run_cost_one_line(breaks_at, line, compiler, tmp_path, said):
    compiler.breaks_at = breaks_at
    batches = [*BATCHES[:4], cases.batch(7), BATCHES[4], cases.batch(8)]
    errors, trainer = gradient_errors_under_trainer(cases.causal(), batches, tmp_path, extra=ON)
    assert_like_fp32(errors, 0.01)
    assert "compiled" in trainer.autoprec.plan.fused
    assert said().count(line) == 1


@pytest.mark.parametrize("config", [{}, {"compile": False}, {"compile": True, "fuse": False}])
def test_nothing_is_compiled_on_a_cpu_by_default_or_when_forbidden(config, compiler, tmp_path):
    trainer = trained(cases.causal(), cases.rows([cases.batch(0)]), tmp_path, extra={"autoprec": config})
    assert (compiler.graphs, len(logged(trainer))) == (0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("seconds", "compiles"), [(1e9, False), (0.0, True)])
def test_auto_compiles_on_a_gpu_where_the_run_repays_it(seconds, compiles, compiler, tmp_path, monkeypatch):
    monkeypatch.setattr("autoprec.precision.tuning.tuner.REPAYING_SECONDS", seconds)
    monkeypatch.setattr("autoprec.precision.tuning.trials.Trials.can_be_timed", True)
    trainer = trained(cases.causal(), cases.rows([cases.batch(0)]), tmp_path, device="cuda")
    assert ("compiled" in {one.kind for one in trainer.autoprec.plan.fusions}) == compiles

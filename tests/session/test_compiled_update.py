"""Adam's update as one kernel: it follows fp32 in each format, and a run does without it wherever it cannot be had."""

import copy

import pytest
import torch
from one_weight import Training, errors

from autoprec.runtime import compiled_adam, piecewise
from autoprec.runtime.stored_weight import width_of
from autoprec.tuning import compiling

COMPILED = {"compile_update": True}
# The optimizer's settings, and the extra bits and the packing that they lead to.
FORMATS = [
    ({"lr": 3e-4, "weight_decay": 0.5}, (8, False)),
    ({"lr": 1e-5, "weight_decay": 0.5, "fused": True}, (16, True)),
    ({"lr": 1e-5, "weight_decay": 0.1, "betas": (0.99, 0.95), "eps": 1e-3, "kind": torch.optim.Adam}, (16, False)),
]


@pytest.fixture
def calls(monkeypatch):
    """The kernel's arithmetic runs without the compiler. This has the rows of each call."""
    rows = []

    def kernel(*operands):
        rows.append(len(operands[0]))
        compiled_adam._arithmetic(*operands)

    monkeypatch.setattr(compiled_adam, "_kernel", lambda: kernel)
    return rows


def assert_follows_fp32(settings, formats, device):
    def script(training):
        found = training.run(40)
        if training.engine:
            assert (width_of(training.state), training.is_packed) == formats
            assert training.state["step"] == 41
            assert training.engine.plan.update_error < 0.02
        return found

    stock, own = errors(script, device=device, config=COMPILED, **settings)
    assert own < 0.02 < 0.3 < stock


@pytest.mark.parametrize(("settings", "formats"), FORMATS)
def test_its_arithmetic_follows_fp32(settings, formats, calls, device):
    assert_follows_fp32(settings, formats, device)
    assert calls.count(256) == 40


@pytest.mark.slow
@pytest.mark.real_gpu("inductor")
@pytest.mark.parametrize(("settings", "formats"), FORMATS)
def test_the_compilers_kernel_follows_fp32(settings, formats, said, device):
    assert_follows_fp32(settings, formats, device)
    assert "is being compiled" in said()
    assert "eager operations" not in said()


def test_a_run_resumes_exactly_across_the_step_at_which_it_begins(calls, monkeypatch):
    monkeypatch.setattr(compiling.CompiledUpdates, "_worthwhile", lambda _, found: found * (found[0].steps >= 3))
    for stop in (2, 4):
        whole, resumed = Training("autoprec"), Training("autoprec")
        whole.run(stop)
        resumed.layer.load_state_dict(whole.layer.state_dict())
        resumed.optimizer.load_state_dict(copy.deepcopy(whole.optimizer.state_dict()))
        resumed.done = stop
        assert torch.equal(resumed.run(3), whole.run(3))
    assert calls.count(256) == 11


@pytest.mark.parametrize("settings", [{"amsgrad": True}, {"maximize": True}, {"kind": torch.optim.NAdam}])
def test_other_arithmetic_is_left_to_the_optimizer(settings, calls):
    assert errors(lambda training: training.run(8), config=COMPILED, **settings)[1] < 0.02
    assert not calls


def test_by_default_a_small_model_is_not_compiled(calls, device):
    Training("autoprec", device).run(34)
    assert not calls


@pytest.mark.gpu
def test_by_default_a_large_model_on_a_gpu_is_compiled_or_says_why_not(monkeypatch, said):
    monkeypatch.setattr(compiling, "_LEAST_WEIGHTS", 2**14)

    def script(training):
        training.run(31)
        assert "compiled" not in said()
        return training.run(4)

    assert errors(script, device="cuda")[1] < 0.02
    assert "is being compiled" in said()


def test_without_a_compiler_the_update_is_the_eager_one(said):
    with torch.compiler.set_stance("force_eager"):
        found = Training("autoprec", config=COMPILED).run(4)
    assert torch.equal(found, Training("autoprec").run(4))
    assert said().count("It was not compiled: torch.compile is turned off") == 1


def test_a_kernel_that_computes_something_else_is_never_used(monkeypatch, said):
    def kernel(*operands):
        compiled_adam._arithmetic(*operands[:6], operands[6] + 1, operands[7])

    monkeypatch.setattr(compiled_adam, "_kernel", lambda: kernel)
    assert torch.equal(Training("autoprec", config=COMPILED).run(4), Training("autoprec").run(4))
    assert "its results differ from those of plain operations" in said()


def test_a_failure_in_the_middle_of_a_weight_leaves_the_rest_to_the_optimizer(calls, monkeypatch, said):
    monkeypatch.setattr(piecewise, "_LEAST_AT_ONCE", 2**12)
    kernel = compiled_adam._kernel()
    monkeypatch.setattr(compiled_adam, "_kernel", lambda: kernel if len(calls) < 8 else 1 / 0)

    def script(training):
        found = training.run(4)
        assert training.state["step"] == 5
        return found

    assert errors(script, config=COMPILED)[1] < 0.02
    assert calls[2:] == [64] * 6
    assert "It was not compiled: division by zero" in said()

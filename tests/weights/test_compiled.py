"""Adam's update as one kernel: it follows fp32 in each format, and a run does without it wherever it cannot be had."""

import copy
import functools

import pytest
import torch
from one_weight import Training, adamw, error, gradient_at, movements, share

from autoprec.weights import bits, compiled, stored

CASES = {
    "8 extra bits": {"make": functools.partial(adamw, weight_decay=0.5, fused=True)},
    "16 extra bits": {
        "make": lambda weights: torch.optim.Adam(weights, 1e-5, (0.99, 0.95), eps=1e-3, weight_decay=0.1),
        "shape": (181,),
    },
}


@pytest.fixture
def calls(monkeypatch):
    """The kernel's arithmetic runs without the compiler. This has the size of each call after its proof."""
    sizes = []

    def kernel(*operands):
        sizes.extend([len(operands[0])] * (len(operands[0]) != compiled._PROVEN_SIZE))
        compiled._adam(*operands)

    monkeypatch.setattr(compiled, "_PROVEN_SIZE", 2**13)
    monkeypatch.setattr(compiled, "_kernel", lambda: kernel)
    return sizes


def assert_follows_fp32(case, device):
    said = []

    def script(training):
        found = training.run(40)
        assert training.state["step"] == 41
        said.extend(training.said)
        return found

    assert error(script, device=device, compile=True, **CASES[case]) < 0.02
    assert said == ["the update of the 16-bit weights is being compiled, which takes a while."]


@pytest.mark.parametrize("case", CASES)
def test_its_arithmetic_follows_fp32(case, calls, device):
    assert_follows_fp32(case, device)
    assert len(calls) == (80 if case == "8 extra bits" else 40)


@pytest.mark.slow
@pytest.mark.real_gpu("inductor")
@pytest.mark.parametrize("case", CASES)
def test_the_compilers_kernel_follows_fp32(case, device):
    assert_follows_fp32(case, device)


def test_without_room_it_rounds_stochastically(calls, monkeypatch):
    monkeypatch.setattr(bits, "has_room", lambda device, size: False)
    true, stock, own = movements(lambda one: one.run(20, lambda _, shape: gradient_at(0, shape)), compile=True).values()
    assert share(stock, true) < 0.2
    assert share(own, true) == pytest.approx(1, abs=0.05)
    assert len(calls) == 40


def test_a_run_resumes_exactly_across_the_step_at_which_it_begins(calls, monkeypatch):
    monkeypatch.setattr(compiled, "_worthwhile", lambda found, setting: found * (found[0].steps >= 3))
    for stop in (2, 4):
        whole, resumed = Training("autoprec"), Training("autoprec")
        whole.run(stop)
        resumed.weight.data.copy_(whole.weight)
        resumed.optimizer.load_state_dict(copy.deepcopy(whole.optimizer.state_dict()))
        resumed.done = stop
        assert torch.equal(resumed.run(3), whole.run(3))
    assert len(calls) == 22


@pytest.mark.parametrize("settings", [{"amsgrad": True}, {"maximize": True}])
def test_other_arithmetic_is_left_to_the_optimizer(settings, calls):
    assert error(make=functools.partial(adamw, **settings), compile=True) < 0.03
    assert not calls


def test_by_default_a_small_model_is_not_compiled(calls, device):
    Training("autoprec", device=device).run(34)
    assert not calls


@pytest.mark.gpu
def test_by_default_a_large_model_on_a_gpu_is_compiled_or_says_why_not(monkeypatch):
    monkeypatch.setattr(compiled, "_LEAST_WEIGHTS", 2**14)
    said = []

    def script(training):
        training.run(31)
        assert not training.said
        found = training.run(4)
        said.extend(training.said)
        return found

    assert error(script, device="cuda") < 0.02
    assert "is being compiled" in said[0]


def assert_is_eager(reason):
    training = Training("autoprec", compile=True)
    assert torch.equal(training.run(4), Training("autoprec").run(4))
    assert [text.partition("It was not compiled: ")[2] for text in training.said[1:]] == [reason]


def test_without_a_compiler_the_update_is_the_eager_one():
    with torch.compiler.set_stance("force_eager"):
        assert_is_eager("torch.compile is turned off")


def test_a_kernel_that_computes_something_else_is_never_used(calls, monkeypatch):
    def kernel(*operands):
        compiled._adam(*operands[:5], operands[5] + 1, *operands[6:])

    monkeypatch.setattr(compiled, "_kernel", lambda: kernel)
    assert_is_eager("its results differ from those of plain fp32 arithmetic")


def test_a_failure_in_the_middle_of_a_weight_leaves_the_rest_to_the_optimizer(calls, monkeypatch):
    monkeypatch.setattr(stored, "_LEAST_AT_ONCE", 2**12)
    kernel, said = compiled._kernel(), []
    monkeypatch.setattr(compiled, "_kernel", lambda: kernel if len(calls) < 12 else 1 / 0)

    def script(training):
        found = training.run(10)
        assert training.state["step"] == 11
        said.extend(training.said)
        return found

    assert error(script, compile=True) < 0.03
    assert said[-1].endswith("It was not compiled: division by zero")


@pytest.mark.slow
@pytest.mark.real_gpu("inductor")
def test_no_dither_or_piece_has_the_kernel_compiled_again(device):
    training = Training("autoprec", device=device, compile=True)
    training.run(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        training.run(700)
    assert len(training.said) == 1

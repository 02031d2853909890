"""Adam's first moment in 8 bits: as accurate as it has to be, and stock's tensor to whoever looks."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from one_weight import SIDE, Training, errors, noise

from autoprec.runtime import packed_moment
from autoprec.runtime.fp32 import InFp32
from autoprec.runtime.packed_moment import PACKS_KEY, Packed
from benchmarks.instruments import PeakBytes


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_it_follows_fp32_whatever_the_sizes_in_a_block(kind, device):
    def script(training):
        assert training.is_packed == bool(training.engine)
        return training.run(40)

    stock, own = errors(script, device=device, kind=kind)
    assert stock > 0.9
    assert own < 0.02


def test_a_weight_whose_gradient_has_stopped_comes_to_rest_beside_others_that_move():
    training, idle = Training("autoprec"), torch.arange(SIDE) % 2 == 0
    moved = training.run(1) - training.run(9)
    before = training.run(90, lambda step: noise(step) * ~idle)
    drift = training.run(50, lambda step: noise(step) * ~idle) - before
    assert drift[:, idle].norm() < 0.01 * moved[:, idle].norm()


def test_looking_at_the_state_and_saving_it_change_nothing(device):
    left_alone, watched = Training("autoprec", device), Training("autoprec", device)
    for _ in range(5):
        watched.run(1)
        saved, copied = watched.optimizer.state_dict()["state"][0], copy.deepcopy(watched.state)
        assert type(saved) is type(copied) is dict
        assert watched.is_packed
        assert watched.state["exp_avg"].dtype is torch.bfloat16
        assert torch.equal(watched.state["exp_avg"].cpu(), saved["exp_avg"])
        assert torch.equal(dict(watched.state)["exp_avg"], copied["exp_avg"])
    assert torch.equal(watched.run(1), left_alone.run(6))


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg"].mul_(-3),
        lambda state: state.update(exp_avg=torch.zeros_like(state["exp_avg"])),
        lambda state: state["exp_avg_sq"].mul_(16),
        lambda state: state.update(exp_avg_sq=state["exp_avg_sq"] * 16),
    ],
)
def test_an_edit_of_a_moment_acts_as_in_fp32(edit):
    def script(training):
        training.run(3)
        edit(training.state)
        return training.run(6)

    assert errors(script)[1] < 0.03


def test_a_moment_that_other_code_keeps_stays_the_optimizers():
    training = Training("autoprec")
    training.run(1)
    kept = training.state["exp_avg"].view(-1)
    first = kept.clone()
    training.run(33)
    assert not torch.equal(kept, first)
    assert torch.equal(kept, training.state["exp_avg"].view(-1))


def test_a_checkpoint_is_stocks_and_is_packed_again_as_it_loads():
    whole, file = Training("autoprec"), io.BytesIO()
    whole.run(3)
    torch.save([whole.layer.state_dict(), whole.optimizer.state_dict()], file)
    for method in ("stock", "autoprec"):
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        resumed = Training(method)
        resumed.layer.load_state_dict(weights)
        resumed.optimizer.load_state_dict(state)
        assert resumed.is_packed == (method == "autoprec")
        resumed.done = 3
        found = resumed.run(3)
    assert torch.equal(found, whole.run(3))
    whole.engine.remove()
    assert type(whole.state) is dict
    assert whole.state["exp_avg"].dtype is torch.bfloat16


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 2**16), st.integers(-55, 55), st.integers(0, 20), st.booleans())
def test_packing_is_near_and_packing_again_is_exact(seed, power, spread, with_zeros):
    generator = torch.Generator().manual_seed(seed)
    roots = 2.0 ** (power + spread * (torch.rand(256, generator=generator) - 0.5) / 2)
    roots = roots * (torch.arange(256) % 3 > 0) if with_zeros else roots
    first, second = (roots * torch.randn(256, generator=generator)).bfloat16(), roots.square().bfloat16()
    found = []
    for _ in range(2):
        states = {0: {"exp_avg": found[-1] if found else first, "exp_avg_sq": second, PACKS_KEY: True}}
        assert isinstance(packed_moment.settle(states, 0, is_loaded=True)["exp_avg"], Packed)
        found.append(states[0]["exp_avg"])
    assert torch.equal(*found)
    assert ((found[0] - first).abs() <= 0.2 * roots).all()


def test_the_fp32_pass_sums_a_tied_embeddings_gradients_in_one_copy():
    left, right = torch.randn(2, 2049, 2048).bfloat16()
    with PeakBytes() as memory, InFp32():
        found = torch.add(left, right, alpha=2)
    assert torch.equal(found, left.float() + 2 * right.float())
    assert memory.peak < 2.5 * found.nbytes

"""Adam's first moment in 8 bits: as accurate as it has to be, and stock's tensor to whoever looks."""

import collections
import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from one_weight import SIDE, Training, errors, noise
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from autoprec.runtime import packed_state
from autoprec.runtime.fp32 import InFp32
from autoprec.runtime.packed_moment import Packed
from autoprec.runtime.packed_state import PACKS_KEY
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
        assert (type(saved), type(copied)) == (dict, collections.OrderedDict)
        assert watched.is_packed
        assert watched.state["exp_avg"].dtype is torch.bfloat16
        assert torch.equal(watched.state["exp_avg"].cpu(), saved["exp_avg"])
        assert torch.equal(dict(watched.state)["exp_avg"], copied["exp_avg"])
        del saved
    assert torch.equal(watched.run(1), left_alone.run(6))


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg"].mul_(-3),
        lambda state: state["exp_avg"].zero_(),
        lambda state: state["exp_avg_sq"].mul_(16),
        lambda state: state["exp_avg_sq"][:, ::64].zero_(),
    ],
)
@pytest.mark.parametrize("through_state_dict", [False, True])
def test_an_edit_of_a_moment_acts_as_in_fp32(edit, through_state_dict):
    def script(training):
        training.run(3)
        edit(training.optimizer.state_dict()["state"][0] if through_state_dict else training.state)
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


def test_a_checkpoint_that_stays_in_a_variable_changes_nothing():
    left_alone, saving = Training("autoprec"), Training("autoprec")
    saving.run(2)
    saved = saving.optimizer.state_dict()
    assert torch.equal(saving.run(33), left_alone.run(35))
    assert saving.is_packed
    assert saved["state"][0]["exp_avg"].dtype is torch.bfloat16


def test_a_second_moment_that_other_code_has_kept_can_be_edited_later():
    def script(training):
        kept = training.state["exp_avg_sq"]
        training.run(3)
        kept.mul_(16)
        training.state.update(exp_avg=training.state["exp_avg"] * 2)
        return training.run(6)

    assert errors(script)[1] < 0.03


def test_a_state_that_was_taken_before_the_first_step_shows_stocks_tensors():
    training = Training("autoprec")
    early = training.state
    training.run(2)
    assert early["exp_avg"] is training.state["exp_avg"]


def test_the_state_serves_where_a_dict_does():
    training, file = Training("autoprec"), io.BytesIO()
    training.run(1)
    torch.save({"weight": training.state}, file)
    saved = torch.load(io.BytesIO(file.getvalue()))["weight"]
    with torch.inference_mode():
        forms = [dict(training.state), training.state | {}, {} | training.state, training.state.copy()]
    assert isinstance(training.state, dict)
    assert all(torch.equal(one["exp_avg"], saved["exp_avg"]) for one in forms)
    assert not training.state["exp_avg"].zero_().any()


@pytest.mark.parametrize("rate", [1e-5, 1e-3])
def test_a_distributed_checkpoint_is_read_into_a_new_optimizer(rate, tmp_path):
    whole, resumed = Training("autoprec", lr=rate), Training("autoprec", lr=rate)
    whole.run(3)
    dcp.save(states_of(whole), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(read := states_of(resumed), checkpoint_id=tmp_path, no_dist=True)
    set_state_dict(resumed.layer, resumed.optimizer, model_state_dict=read["model"], optim_state_dict=read["optimizer"])
    resumed.done = 3
    assert torch.equal(resumed.run(3), whole.run(3))


def states_of(training):
    return dict(zip(("model", "optimizer"), get_state_dict(training.layer, training.optimizer), strict=True))


@pytest.mark.parametrize(
    ("betas", "size", "is_packed"),
    [((0.9, 0.7), 0.0, False), ((0.98, 0.999), 0.0, False), ((0.95, 0.999), 1e-10, True)],
)
def test_columns_whose_gradient_stops_or_is_under_epsilon_do_not_drown_their_neighbours(betas, size, is_packed):
    def script(training):
        training.run(5)
        found = training.run(80, lambda step: noise(step).index_fill(1, torch.arange(0, SIDE, 16), size))
        assert training.is_packed == (is_packed and bool(training.engine))
        return found

    assert errors(script, betas=betas)[1] < 0.03


def test_moments_are_unpacked_for_good_where_the_update_is_measured_to_be_off(monkeypatch, said):
    stock = Packed.load
    monkeypatch.setattr(Packed, "load", lambda *args: stock(*args) * 0.9)
    training = Training("autoprec")
    training.run(130)
    assert said().count("First moments go back to bf16") == 1
    assert not training.is_packed
    assert training.engine.plan.update_error < 0.02
    assert "set storage to fp32" not in said()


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
        states = {0: {"exp_avg": found[-1] if found else first, "exp_avg_sq": second, PACKS_KEY: 2.0**-64}}
        assert isinstance(packed_state.settle(states, 0, is_loaded=True, rounds=not found)["exp_avg"], Packed)
        found.append(states[0]["exp_avg"])
    assert torch.equal(*found)
    assert ((found[0] - first).abs() <= 0.2 * roots).all()


def test_the_fp32_pass_sums_a_tied_embeddings_gradients_in_one_copy():
    left, right = torch.randn(2, 2049, 2048).bfloat16()
    with PeakBytes() as memory, InFp32():
        found = torch.add(left, right, alpha=2)
    assert torch.equal(found, left.float() + 2 * right.float())
    assert memory.peak < 2.5 * found.nbytes

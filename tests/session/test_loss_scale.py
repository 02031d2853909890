"""The loss scale by itself, and behind the interface of torch's scaler."""

import math

import pytest
import torch
from mechanisms import Regression, batch
from support import engine_for

from autoprec.precision.planning.loss_scale import LossScale
from autoprec.precision.planning.scale import MAX_SCALE, MIN_SCALE, search_scale


def test_it_grows_after_an_interval_of_good_steps_and_stays_within_bounds():
    scale = LossScale(growth_interval=2)
    seen = [scale.count_good_step() or scale.get_scale() for _ in range(4)]
    assert seen == [2**16, 2**17, 2**17, 2**18]
    for _ in range(200):
        scale.back_off()
    assert scale.get_scale() == MIN_SCALE
    scale.set_scale(math.inf)
    assert scale.get_scale() == MAX_SCALE


def test_it_stays_down_while_the_gradients_stay_large_and_follows_them_back():
    scale = LossScale()
    scale.calibrate(4096.0)
    scale.set_scale(2.0**-10)
    assert [scale.rise_for(size) for size in (2.0**20, 2.0**17, 2.0**21)] == [False] * 3
    assert (scale.rise_for(2.0**11), scale.get_scale()) == (True, 1.0)
    assert (scale.rise_for(1e-9), scale.get_scale(), scale.is_pushed_down) == (True, 4096.0, False)


def test_its_state_passes_to_torchs_scaler_and_back():
    ours, stock = LossScale(growth_interval=7), torch.amp.GradScaler("cpu")
    ours.set_scale(512.0)
    ours.count_good_step()
    stock.load_state_dict(ours.state_dict())
    again = LossScale()
    again.load_state_dict(stock.state_dict())
    assert (again.get_scale(), again.growth_interval, again.good_steps) == (512.0, 7, 1)
    again.load_state_dict({**stock.state_dict(), "scale": 0.0})
    assert again.get_scale() == 512.0


@pytest.mark.parametrize(("gradient", "expected"), [(1.0, 1024), (1e4, 4), (1e-6, 1024), (math.nan, None)])
def test_the_search_ends_at_a_scale_that_fits(gradient, expected):
    def peak_at(scale):
        return math.inf if gradient * scale > 65504 else gradient * scale

    assert search_scale(peak_at, 1024.0, tries=9) == expected
    assert search_scale(lambda scale: math.inf, 1024.0, tries=99) is None


@pytest.mark.parametrize("factor", [1.0, math.inf])
def test_the_scaler_unscales_once_and_all_optimizers_follow_one_verdict(factor):
    model = Regression()
    scaler = engine_for(model, warmup_steps=0).scaler
    scaler.set_backoff_factor(0.25)
    scaler.update(new_scale=64.0)
    optimizers = [torch.optim.SGD(layer.parameters(), 1.0) for layer in (model.first, model.last)]
    before, exact = model.last.bias.item(), torch.autograd.grad(model(**batch())["loss"], model.last.bias)[0].item()
    scaler.scale(model(**batch())["loss"]).backward()
    model.first.bias.grad *= factor
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    applied = factor == 1
    assert before - model.last.bias.item() == pytest.approx(exact * applied, rel=1e-3)
    assert scaler.get_scale() == (64.0 if applied else 16.0)

"""The user's code sees each batch once, and its loss is the one that is verified, in every front end."""

import collections
import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_fp32
from torch import nn

from conformance.scenarios import Gated, batch
from conformance.user_code import FRONT_ENDS, ONCE, Script

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
every = pytest.mark.parametrize("front_end", FRONT_ENDS)
once = pytest.mark.parametrize("front_end", ONCE)


def network(offset=0.0, outputs=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, outputs))
    model[2].bias.data += offset
    return model


def features(count=4):
    return list(torch.randn(count, 16, 8, generator=torch.Generator().manual_seed(1)))


def tokens(pattern):
    return [batch(seed, kind) for seed, kind in enumerate(pattern)]


class Annealed:
    """Counts its calls, keeps what it has seen, and reads from a second loader."""

    def __init__(self):
        self.seen, self.weights = [], itertools.count(1)

    def __call__(self, model, inputs):
        loss = model(**inputs)["loss"] * next(self.weights) / (1 + len(self.seen))
        self.seen.append(loss.item())
        return loss


@once
def test_counters_logs_and_loaders_advance_once_and_see_fp32s_values(front_end, tmp_path):
    script, exact = Script(Gated(), tokens("F..FB."), Annealed, config={"verify_every": 2}), Annealed()
    plan = script.run(front_end, tmp_path)
    for inputs in script.batches:
        exact(Gated(), inputs)
    assert script.loss.seen == pytest.approx(exact.seen, rel=2e-3)
    assert plan.gradient_error < 0.01
    assert script.stock_errors()[0] == math.inf
    assert_like_fp32(script.errors(), 0.01)


@once
@pytest.mark.parametrize("pattern", ["FFFF", "...F."])
def test_a_running_mean_of_the_loss_never_takes_in_an_overflow(pattern, front_end, tmp_path):
    def make_loss():
        mean = torch.ones(())

        def loss(model, inputs):
            value = model(**inputs)["loss"]
            mean.lerp_(value.detach(), 0.5)
            return value / mean.clone()

        return loss

    script = Script(Gated(), tokens(pattern), make_loss)
    script.run(front_end, tmp_path)
    assert script.stock_errors()[-1] == math.inf
    assert_like_fp32(script.errors(), 0.01)


def regression():
    exact = network(100.0)
    return lambda model, x: F.mse_loss(model(x).float(), target(exact, x))


def target(exact, x):
    """Near the model's own outputs, which are near 100. It is computed in fp32, with no module."""
    first, last = exact[0], exact[2]
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        return F.linear(F.linear(x, first.weight, first.bias).tanh(), last.weight, last.bias) + x * 0.2


def distillation():
    teacher = network(100.0).requires_grad_(False)

    def loss(model, x):
        wanted = F.softmax(target(teacher, x), -1)
        return F.kl_div(F.log_softmax(model(x).float(), -1), wanted, reduction="batchmean")

    return loss


def policy_ratio():
    old = network(100.0)

    def loss(model, x):
        actions = x.argmax(-1, keepdim=True)
        before = F.log_softmax(target(old, x), -1).gather(-1, actions)
        ratio = (F.log_softmax(model(x).float(), -1).gather(-1, actions) - before).exp()
        return -torch.min(ratio * x[:, :1], ratio.clamp(0.5, 2.0) * x[:, :1]).mean()

    return loss


@every
@pytest.mark.parametrize("make_loss", [regression, distillation, policy_ratio])
def test_a_loss_outside_the_model_is_the_one_that_is_verified(make_loss, front_end, tmp_path):
    script = Script(network(100.0), features(), make_loss, "bf16", {"tolerance": 0.05})
    plan = script.run(front_end, tmp_path)
    assert min(script.stock_errors()) > 0.08
    assert_like_fp32(script.errors())
    assert plan.unverified is None
    assert plan.gradient_error == pytest.approx(max(script.errors()[:3]), abs=0.02)


@every
def test_the_losss_own_rounding_is_measured_and_gets_a_policy(front_end, tmp_path):
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            shifted = (model(x) + 200) @ torch.eye(8)
        return (shifted.float() - 200 - x).square().mean()

    def in_fp32(model, x):
        return loss(model, x) if model is script.model or torch.is_autocast_enabled("cpu") else plain(model, x)

    def plain(model, x):
        return (model(x) - x).square().mean()

    script = Script(network(), features(), lambda: in_fp32, "bf16", {"tolerance": 0.05})
    assert "@loss" in script.run(front_end, tmp_path).policies
    assert min(script.stock_errors()) > 0.1
    assert_like_fp32(script.errors())


@once
@pytest.mark.parametrize(("first", "shown"), [(0, None), (3, 3)], ids=["in warm-up", "in a steady step"])
def test_the_code_sees_an_overflow_of_its_own_arithmetic_only_in_one_steady_step(first, shown, front_end, tmp_path):
    seen = []

    def loss(model, x):
        outputs = model(x.tanh()) * x.abs().max()
        with torch.autocast("cpu", torch.float16, enabled=model is script.model or torch.is_autocast_enabled("cpu")):
            gram = outputs.T @ outputs
        seen.append(bool(gram.isfinite().all()))
        return gram.float().mean() / x.abs().max() ** 2

    data = [x * 1e3 if index >= first else x for index, x in enumerate(features(6))]
    script = Script(network(), data, lambda: loss)
    assert "@loss" in script.run(front_end, tmp_path).policies
    assert seen == [index != shown for index in range(6)]
    assert script.stock_errors()[-1] > 0.9
    assert_like_fp32(script.errors(), 0.01)


@every
def test_a_loss_that_samples_is_never_given_overflowed_logits(front_end, tmp_path, monkeypatch):
    draw, given = torch.multinomial, []
    monkeypatch.setattr(torch, "multinomial", lambda p, n: given.append(bool(p.isfinite().all())) or draw(p, n))

    def loss(model, x):
        logits = model(x).float()
        return F.cross_entropy(logits, torch.multinomial(logits.detach().softmax(-1), 1)[:, 0] * 0)

    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    script = Script(model, [*features(3), features(1)[0] * 1e6], lambda: loss)
    script.run(front_end, tmp_path)
    assert all(given)
    assert_like_fp32(script.errors(), 0.01)
    with pytest.raises(RuntimeError, match="nan"):
        script.stock_errors()


class Counted(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


@every
@pytest.mark.parametrize(
    "make", [lambda **items: collections.defaultdict(list, items), lambda **kw: Counted("a", **kw)]
)
def test_a_model_may_return_any_kind_of_dict(make, front_end, tmp_path):
    class Model(nn.Sequential):
        def forward(self, x):
            return make(scores=super().forward(x))

    script = Script(Model(*copy.deepcopy(network())), features(2), lambda: lambda m, x: m(x)["scores"].square().mean())
    assert script.run(front_end, tmp_path).entries == ()
    assert_like_fp32(script.errors(), 0.01)

"""Measuring passes and replays leave no trace in what a forward pass changes, and copy nothing else."""

import copy
import random

import numpy as np
import pytest
import torch
from conformance.front_ends import FRONT_ENDS, Job
from conformance.runs import EVERY
from conformance.scenarios import Gated, batch
from support import engine_for, events
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

LARGE = 10_000


def batches(pattern):
    return [batch(seed, kind) for seed, kind in enumerate(pattern)]


def train(front_end, model, pattern, folder, **config):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    job = Job(model, optimizer, batches(pattern), 1, [], {"dtype": "fp16", "warmup_steps": 2, **config}, folder)
    return FRONT_ENDS[front_end].run(job)[0]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(LARGE))

    def forward(self):
        self.calls = self.calls + 1


class Counting(Gated):
    """Counts its calls in every kind of place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("integers", torch.zeros(LARGE, dtype=torch.long))
        self.register_buffer("queue", torch.zeros(LARGE), persistent=False)
        self.register_buffer("table", torch.ones(LARGE + 1))
        self.average, self.rebound = (nn.Parameter(torch.zeros(LARGE), requires_grad=False) for _ in range(2))
        self.frozen = nn.Parameter(torch.ones(LARGE + 1), requires_grad=False)
        self.attribute, self.calls, self.history, self.lazy = torch.zeros(LARGE), 0, [], None
        self.statistics = nn.BatchNorm1d(LARGE, affine=False, momentum=0.5)
        # Neither is a part of the model.
        self.outside = {"nested": [torch.zeros(LARGE)], "module": (Counter(),)}

    def forward(self, input_ids, labels, factor):
        self.integers += 1
        self.queue[self.calls] += 1
        torch._foreach_add_([self.average.data], 1)
        self.rebound.data = self.rebound.data + 1
        torch.add(self.attribute, 1, out=self.attribute)
        self.calls += 1
        self.history.append(input_ids)
        self.lazy = torch.ones(1) if self.lazy is None else self.lazy + 1
        self.statistics(torch.ones(2, LARGE))
        self.outside["nested"][0].add_(1)
        self.outside["module"][0]()
        return super().forward(input_ids, labels, factor)

    def counts(self):
        tensors = [self.integers, self.average, self.rebound, self.attribute, self.lazy, self.outside["nested"][0]]
        tensors += [self.outside["module"][0].calls, -torch.log2(1 - self.statistics.running_mean)]
        return [*(round(float(one[-1])) for one in tensors), int(self.queue.sum()), self.calls, len(self.history)]


@pytest.mark.parametrize("front_end", EVERY)
def test_each_step_updates_the_models_state_once(front_end, tmp_path):
    model = Counting()
    train(front_end, model, "..F.B", tmp_path)
    assert [event["step"] for event in events(tmp_path, "plan_change")] == [3]
    assert model.counts() == [5] * 11


@pytest.mark.parametrize("front_end", EVERY)
def test_without_warm_up_the_first_step_shows_which_of_the_models_tensors_change(front_end, tmp_path):
    model = Counting()
    train(front_end, model, "..F.", tmp_path, warmup_steps=0)
    assert [event["step"] for event in events(tmp_path, "plan_change")] == [3]
    tensors = model.integers, model.average, model.rebound, model.attribute
    assert [int(tensor[0]) for tensor in tensors] + [int(model.queue.sum())] == [4] * 5


@pytest.mark.parametrize("front_end", ["plain", "accelerate"])
@pytest.mark.parametrize("pattern", ["F..", "..F"])
def test_without_warm_up_a_replay_counts_once(pattern, front_end, tmp_path):
    model = Counting()
    train(front_end, model, pattern, tmp_path, warmup_steps=0)
    assert events(tmp_path, "plan_change")
    assert (model.calls, len(model.history)) == (3, 3)


def test_a_generator_many_references_away_is_rewound():
    model, nested = nn.Linear(4, 1), np.random.default_rng(0)
    for _ in range(12):
        nested = [nested]
    engine = engine_for(model)

    def draw():
        return np.array(nested).item().random()

    engine.backward(lambda: (model(torch.ones(4)) - draw()).square())
    assert draw() == np.random.default_rng(0).random(2)[1]


def test_a_steady_step_copies_only_what_changes():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.clone.default:
                sizes.add(args[0].numel())
            return func(*args, **(kwargs or {}))

    model, sizes = Counting(), set()
    engine = engine_for(model, warmup_steps=1)
    for one in batches(".."):
        with Copies():
            engine.backward(lambda one=one: model(**one)["loss"])
        engine.step()
    assert LARGE in sizes
    assert LARGE + 1 not in sizes


def test_a_large_buffer_that_is_first_written_late_is_saved_after_one_replay(tmp_path):
    class Late(Gated):
        def forward(self, input_ids, labels, factor):
            self.spikes += int(factor[0] > 1)
            return super().forward(input_ids, labels, factor)

    model = Late()
    model.register_buffer("spikes", torch.zeros(LARGE))
    engine, seen = engine_for(model, warmup_steps=1), []
    for one in batches(".BB"):
        engine.scaler.update(2.0**13)
        engine.backward(lambda one=one: model(**one)["loss"])
        engine.step()
        seen.append(int(model.spikes[0]))
    assert seen[2] - seen[1] == 1


def test_a_pass_that_raises_leaves_all_as_it_was(said):
    class Fails(Counting):
        def forward(self, **inputs):
            outputs = super().forward(**inputs)
            draws.append(float(torch.rand(())))
            if torch._C._len_torch_dispatch_stack():
                raise ValueError("not while measuring")
            return outputs

    model, draws = Fails(), []
    engine = engine_for(model)
    engine.backward(lambda: model(**batch(0, "."))["loss"])
    assert engine.step()
    assert model.counts() == [1] * 11
    assert len(draws) > 1 == len(set(draws))
    assert "not while measuring" in said()
    assert "cannot run in fp32" not in said()


GENERATORS = {}


class Noisy(Gated):
    """Draws from generators in an attribute, a global name and a place that no search finds."""

    def __init__(self):
        super().__init__()
        self.python, self.legacy, self.draws = random.Random(0), np.random.RandomState(0), []
        GENERATORS.update(numpy=np.random.default_rng(0), torch=iter(torch.Generator().manual_seed(0) for _ in "x"))
        hidden = next(GENERATORS["torch"])
        self.hidden = (hidden for _ in iter(int, 1))

    def forward(self, input_ids, labels, factor):
        stream = self.embed(input_ids)
        stream = stream + self.mlp(stream)
        hidden = self.head(self.norm(stream))
        noise = torch.randn(hidden.shape, generator=next(self.hidden), dtype=hidden.dtype)
        others = [self.python.random(), self.legacy.rand(), GENERATORS["numpy"].random()]
        self.draws.append(others)
        return {"loss": (hidden.float() - noise * sum(others)).square().mean()}

    def states(self):
        return self.draws, next(self.hidden).get_state().tolist()


@pytest.mark.parametrize("front_end", EVERY)
def test_the_users_own_generators_are_rewound(front_end, tmp_path):
    alone = Noisy()
    for one in batches("..F."):
        with torch.autocast("cpu", torch.float16):
            alone(**one)
    expected = copy.deepcopy(alone.states())
    model = Noisy()
    plan = train(front_end, model, "..F.", tmp_path).plan
    assert events(tmp_path, "plan_change")
    assert not events(tmp_path, "search")
    assert 0 < plan.gradient_error < 0.01
    assert model.states() == expected


@pytest.mark.parametrize("memory", ["generator", "buffer"])
def test_a_layer_with_a_memory_is_not_recomputed(memory):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.trained = nn.Linear(8, 8).half().requires_grad_(False), nn.Linear(8, 8)
            self.generator = torch.Generator()
            self.register_buffer("gain", torch.ones(8))

        def forward(self, stream):
            gain = torch.randn(8, generator=self.generator) if memory == "generator" else self.gain.mul_(2).clone()
            return self.trained(self.frozen(stream) * gain)

    model, inputs = nn.Sequential(Layer(), Layer()), torch.randn(4, 8)
    engine = engine_for(model, warmup_steps=1)
    engine.backward(lambda: model(inputs).square().mean())
    assert engine.step()
    assert (engine.plan.entries, engine.plan.gradient_error < 0.01) == ((), True)

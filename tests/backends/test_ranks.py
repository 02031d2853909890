"""The device that a rank works on, and a run under each wrapper with one rank: NCCL on a GPU, and gloo on a CPU."""

import contextlib
import copy
import types

import cases
import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook
from support import assert_like_fp32, engine_for, stock_error
from torch import nn

from autoprec.core.ranks import Ranks
from autoprec.core.trees import device_of
from benchmarks import setups
from benchmarks.instruments import gradient_error, syncs_in

BATCHES = [cases.batch(seed, rare=seed == 4) for seed in range(6)]


def test_objects_are_gathered_through_the_models_card(monkeypatch):
    current = [torch.device("cuda", 0)]

    @contextlib.contextmanager
    def on(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(Ranks, "size", 2)
    monkeypatch.setattr(dist, "all_gather_object", lambda values, value: values.__setitem__(0, current[-1]))
    assert Ranks(torch.device("cuda", 1)).gather(None)[0] == torch.device("cuda", 1)


def test_offloaded_weights_do_not_hide_the_device_that_computes(monkeypatch):
    sharded, hooked = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    assert device_of(sharded) == device_of(hooked) == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    sharded.weight.device_mesh = types.SimpleNamespace(device_type="cuda")
    hooked._hf_hook = AlignDevicesHook(execution_device="cuda:1")
    assert device_of(sharded) == device_of(hooked) == torch.device("cuda", 1)


def test_accelerates_offload_names_the_device(device):
    assert device_of(cpu_offload(nn.Linear(2, 2), torch.device(device))).type == device


def errors_under(setup, device):
    """The gradient error of each step, one of which overflows after warm-up and is replayed."""
    model = cases.rare_overflow().to(device)
    assert stock_error(model, BATCHES[4]) > 1
    exact, model = copy.deepcopy(model), setups.wrapped(model, setup, device)
    assert device_of(model).type == device
    engine, errors = engine_for(model), []
    for batch in ({key: value.to(device) for key, value in one.items()} for one in BATCHES):
        exact.zero_grad()
        exact(**batch).loss.backward()
        engine.backward(lambda batch=batch: model(**batch).loss)
        errors.append(gradient_error(setups.whole_gradients(model), setups.whole_gradients(exact)))
        assert engine.step(max_grad_norm=1.0)
    return errors


@pytest.mark.real_gpu("NCCL")
@pytest.mark.parametrize("setup", setups.DISTRIBUTED)
def test_one_rank_trains_like_fp32(setup, device):
    with setups.one_rank(device):
        assert_like_fp32(errors_under(setup, device))


@pytest.mark.gpu
@pytest.mark.real_gpu("Inductor")
def test_inductor_trains_like_fp32():
    assert_like_fp32(errors_under("inductor", "cuda"))


@pytest.mark.gpu
def test_cudas_debug_mode_sees_one_sync_more_than_the_models_own():
    model = cases.mt5().cuda()
    batch = {key: value.cuda() for key, value in BATCHES[0].items()}
    own = syncs_in(lambda: model(**batch).loss.backward(), "cuda")
    model.zero_grad()
    engine = engine_for(model)

    def step():
        engine.backward(lambda: model(**batch).loss)
        engine.step(max_grad_norm=1.0)

    assert 1 <= min(syncs_in(step, "cuda") for _ in range(6)) <= own + 1

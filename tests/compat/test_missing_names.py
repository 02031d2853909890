"""A private name that a later torch or transformers drops or ignores costs only the feature that needs it."""

import contextlib
import copy
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import cases
import pytest
import torch
import transformers as tf
from conformance.front_ends import FRONT_ENDS, Job
from support import loss_of, trained, weights
from torch._subclasses import FakeTensorMode

import autoprec
from autoprec import AutoPrec, AutoPrecError
from autoprec._compat import features, torch_private
from autoprec._compat.features import Feature, find, lacking
from autoprec.session.session import sessions
from benchmarks.instruments import gradient_error

BATCHES = [cases.batch(seed, rare=True) for seed in range(2)]
# The code has a way around these, or they serve one measuring pass, whose failure is reported.
SPARE = {"_builtins", "_DisableTorchDispatch", "_guards", "_higher_order_ops"}


@pytest.fixture
def drop(monkeypatch):
    def drop(name, torch_needs_it=False):
        if torch_needs_it:
            monkeypatch.setattr(features, "find", lambda one, otherwise: otherwise if one == name else find(one))
        else:
            owner, attribute = re.fullmatch(r"(.*)[:.](\w+)", name).groups()
            monkeypatch.delattr(find(owner), attribute)
        lacking.cache_clear()

    yield drop
    autoprec.disable()
    monkeypatch.undo()
    lacking.cache_clear()


def run(front_end, model, folder, batches=BATCHES):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    return FRONT_ENDS[front_end].run(Job(model, optimizer, batches, 1, [], {"dtype": "fp16"}, folder))[0]


def test_nothing_is_lacking_today():
    features = [one for one in Feature if one is not Feature.DEEPSPEED or importlib.util.find_spec("deepspeed")]
    assert [lacking(feature) for feature in features] == [None] * len(features)


def test_each_private_name_belongs_to_a_feature():
    used = re.findall(r"\b(?:torch|autograd)(?:\.\w+)*\.(_[a-zA-Z]\w+)", Path(torch_private.__file__).read_text())
    listed = re.split(r"[\s.:]+", " ".join(feature.value for feature in Feature))
    assert len(used) > 30
    assert set(used) - {*listed, *SPARE} == set()


@pytest.mark.parametrize(
    ("name", "front_end", "words"),
    [
        ("torch.autograd.function:_SingleLevelFunction", "plain", "nothing is fused: this torch has no torch.autograd"),
        ("torch:_amp_foreach_non_finite_check_and_unscale_", "autocast loop", ""),
        ("torch.backends.mha:_is_fastpath_enabled", "plain", ""),
    ],
)
def test_an_overflowing_model_still_trains_as_in_fp32(name, front_end, words, drop, tmp_path, said):
    model = cases.rare_overflow()
    exact, start = copy.deepcopy(model), weights(model)
    optimizer = torch.optim.SGD(exact.parameters(), 1e-3)
    for batch in BATCHES:
        loss_of(exact, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    drop(name)
    run(front_end, model, tmp_path)
    found, true = ({key: value - start[key] for key, value in weights(one).items()} for one in (model, exact))
    assert gradient_error(found, true) < 0.05
    assert words in said()


def test_without_records_a_loop_trains_unverified_and_says_why(drop, tmp_path, said):
    drop("torch:autograd.function.BackwardCFunction", torch_needs_it=True)
    model = cases.rare_overflow()
    before = loss_of(model, BATCHES[0]).item()
    engine = run("accelerate", model, tmp_path, BATCHES * 3)
    assert "this torch has no torch.autograd.function.BackwardCFunction" in engine.plan.unverified
    assert engine.plan.entries
    engine.remove()
    assert loss_of(model, BATCHES[0]) < before


class Ignored:
    """A class of torch's that is still there, and that nothing uses."""


@pytest.mark.usefixtures("drop")
def test_a_hook_for_records_that_has_no_effect_counts_as_missing(monkeypatch, tmp_path):
    # An earlier test's run may still have its hook on the real class.
    for session in sessions():
        session.remove()
    monkeypatch.setattr(torch_private, "FunctionNode", Ignored)
    lacking.cache_clear()
    plan = run("accelerate", cases.rare_overflow(), tmp_path, BATCHES * 3).plan
    assert "this torch ignores torch.autograd.function.BackwardCFunction. Upgrade" in plan.unverified
    assert plan.entries


@pytest.mark.usefixtures("drop")
@pytest.mark.parametrize(
    ("owner", "method", "past_the_hook", "name"),
    [
        (torch.nn.Module, "__call__", lambda module, *args: module.forward(*args), "nn.Module._call_impl"),
        (torch.Tensor, "register_hook", lambda tensor, hook: None, "Tensor._backward_hooks"),
    ],
)
def test_a_hook_of_the_core_that_has_no_effect_counts_as_missing(owner, method, past_the_hook, name, monkeypatch):
    monkeypatch.setattr(owner, method, past_the_hook)
    lacking.cache_clear()
    with pytest.raises(AutoPrecError, match=f"this torch ignores torch.{name}. Upgrade"):
        AutoPrec(torch.nn.Linear(2, 2), None)


def within(block):
    def run(function):
        with block():
            function()

    return run


SURROUNDINGS = {
    "nothing": within(contextlib.nullcontext),
    "no_grad": within(torch.no_grad),
    "inference": within(torch.inference_mode),
    "meta": within(lambda: torch.device("meta")),
    "fake": within(FakeTensorMode),
    "vmap": lambda function: torch.vmap(lambda x: (function(), x)[1])(torch.ones(2)),
    "compiled": lambda function: torch.compile(lambda x: (function(), x + 1)[1], backend="eager")(torch.ones(2)),
    "grad": lambda function: torch.func.grad(lambda x: (function(), x.sum())[1])(torch.ones(2)),
}


@pytest.mark.usefixtures("drop")
@pytest.mark.parametrize("surround", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_the_hooks_can_be_tried_anywhere_and_leave_no_trace(surround):
    def state():
        modes = torch_private.function_modes()
        return modes, torch.is_grad_enabled(), torch_private.in_functorch(), dict(vars(torch_private.FunctionNode))

    def check():
        before = state()
        assert not any(map(lacking, features))
        assert state() == before

    features = [one for one in Feature if one is not Feature.DEEPSPEED or importlib.util.find_spec("deepspeed")]
    lacking.cache_clear()
    randomness = torch.get_rng_state()
    surround(check)
    assert torch.equal(torch.get_rng_state(), randomness)


@pytest.mark.parametrize("front_end", ["trainer", "accelerate", "autocast loop"])
def test_without_a_name_of_the_core_a_script_runs_as_it_is_written(front_end, drop, tmp_path, said):
    drop("torch._C:_dispatch_get_all_op_names", torch_needs_it=True)
    model = cases.causal()
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), 1e-3)
    if front_end == "trainer":
        trained(model, cases.rows(BATCHES), tmp_path, fp16=False)
    elif front_end == "accelerate":
        accelerator = autoprec.AutoPrecAccelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.backward(loss_of(model, BATCHES[0]))
        optimizer.step()
    else:
        autoprec.enable()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, BATCHES[0])
        loss.backward()
        optimizer.step()
    assert not torch.equal(start["lm_head.weight"], model.lm_head.weight)
    assert said().count("without autoprec: this torch has no torch._C._dispatch_get_all_op_names. Upgrade") == 1
    with pytest.raises(AutoPrecError, match="install an earlier torch"):
        AutoPrec(model, None)


def test_trainer_trains_and_saves_without_the_names_for_its_checkpoints(drop, tmp_path, said):
    drop("transformers:Trainer._get_output_dir", torch_needs_it=True)
    trainer = trained(cases.causal(), cases.rows(BATCHES), tmp_path, save_strategy="steps", save_steps=1)
    assert trainer.autoprec.plan.gradient_error < 0.05
    assert (tmp_path / "checkpoint-1" / tf.trainer.TRAINER_STATE_NAME).exists()
    assert "takes no plan from its checkpoint" in said()


@pytest.mark.slow
def test_no_private_name_is_needed_to_import_it():
    code = """
import torch, torch._dynamo.eval_frame, torch.utils.flop_counter
del torch._C._DisableAutocast, torch._C._disabled_torch_function_impl, torch._dynamo.eval_frame.skip_code
del torch.utils._python_dispatch.TorchDispatchMode
import autoprec
autoprec.enable()
autoprec.AutoPrec, autoprec.protect
layer = torch.nn.Linear(2, 2)
with torch.autocast("cpu"):
    layer(torch.ones(2)).sum().backward()
print("ran")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "ran\n", done.stderr
    assert "this torch has no torch.utils._python_dispatch.TorchDispatchMode" in done.stderr

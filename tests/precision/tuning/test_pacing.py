"""How long warm-up lasts, how far apart later checks are, and what a run on a GPU says of its own speed."""

import json

import cases
import pytest
import torch
from conformance.runs import EVERY, run
from mechanisms import Healthy, Hot, Offset, Regression, batch, batches
from support import assert_like_fp32, engine_for, events, loss_of

from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecConfig, AutoPrecError, Plan
from autoprec.precision.tuning.trials import Trials
from autoprec.session import master_weights


def warm_up_steps(found):
    (shown,) = found.told("plan")
    return shown["step"]


@pytest.mark.parametrize("front_end", EVERY)
def test_a_healthy_model_leaves_warm_up_once_it_is_verified(front_end, tmp_path):
    found = run(front_end, Regression(Healthy), batches(4), tmp_path)
    assert warm_up_steps(found) == 1
    assert [event["step"] for event in found.told("verify")] == [1]
    assert_like_fp32(list(found.errors.values()), 0.01)


@pytest.mark.parametrize(
    ("part", "config"), [(Hot, {}), (Offset, {}), (Healthy, {"tolerance": None}), (Healthy, {"warmup_steps": 3})]
)
def test_warm_up_runs_in_full_unless_it_may_end_early_and_the_model_is_verified_as_it_is(part, config, tmp_path):
    assert warm_up_steps(run("plain", Regression(part), batches(4), tmp_path, **config)) == 3


def test_warm_up_steps_is_auto_or_a_count():
    assert AutoPrecConfig(warmup_steps="Auto") == AutoPrecConfig()
    with pytest.raises(AutoPrecError, match=r"warmup_steps.*auto"):
        AutoPrecConfig(warmup_steps="some")


def step(engine, model, one):
    engine.backward(lambda: loss_of(model, one))
    assert engine.step()
    return engine.state_dict()["progress"]["next_check"]


def test_checks_are_rare_where_the_host_is_the_bottleneck_and_stay_so_after_a_resume():
    model, again = (cases.lora(cases.causal().half()) for _ in "ab")
    engine, resumed = engine_for(model), engine_for(again)
    # Such a check can take as long as 50 steps, and checks may take 1.5% of a run.
    assert step(engine, model, cases.batch()) > 50 / 0.015
    state = json.loads(json.dumps(engine.state_dict()))
    state["progress"]["next_check"] = 1
    engine.load_state_dict(state)
    resumed.load_state_dict(state)
    assert step(engine, model, cases.batch(1)) == step(resumed, again, cases.batch(1)) > 50 / 0.015


def test_only_a_run_on_a_gpu_gives_its_measured_time_and_memory(device, tmp_path, said):
    model = Regression(Healthy).to(device)
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), 0.0), {"dtype": "fp16"}, output_dir=tmp_path)
    for _ in range(6):
        step(engine, model, batch())
    measured = engine.plan.measured
    assert (measured is not None) == (device == "cuda") == ("measured on" in said())
    assert Plan.load(tmp_path).measured == measured
    assert [event["step"] for event in events(tmp_path, "measured")] == [6] * (device == "cuda")
    if measured:
        assert measured.card == torch.cuda.get_device_name()
        assert measured.step_seconds > 0
        assert 0 < measured.peak_bytes <= torch.cuda.max_memory_allocated()
        assert str(measured) in engine.plan.details


def test_the_time_of_a_closure_is_not_counted_as_the_updates(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(master_weights, "now", lambda device: clock[0])
    monkeypatch.setattr(Trials, "can_be_timed", True)
    accelerator, model = AutoPrecAccelerator(mixed_precision="bf16", cpu=True), Regression(Healthy)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    optimizer.optimizer.register_step_post_hook(lambda *_: clock.__setitem__(0, clock[0] + 1))

    def closure():
        clock[0] += 100
        optimizer.zero_grad()
        accelerator.backward(loss := model(**batch())["loss"])
        return loss

    for _ in range(3):
        optimizer.step(closure)
    assert accelerator.autoprec.plan.timing.update == 1

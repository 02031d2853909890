"""Each step is applied with true gradients or not at all, and a run leaves nothing behind."""

import json
import logging
import math
import threading
from pathlib import Path

import cases
import pytest
import torch
import torch._functorch.config
import transformers as tf
from conformance.front_ends import OwnStep
from loops import errors, exact_steps, loop
from mechanisms import ChangesItsState, Healthy, Hot, Regression, batch, batches
from support import assert_like_fp32, engine_for, events, logged, loss_of, trained
from torch.utils.checkpoint import checkpoint

from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecError, AutoPrecPlugin, AutoPrecTrainer, with_autoprec


def own_loss(model, batch):
    return model(**batch)["loss"]


def prepared(model, **settings):
    accelerator = AutoPrecAccelerator(mixed_precision="fp16", cpu=True, **settings)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))


def test_the_engine_shows_only_its_documented_members():
    public = {name for name in dir(engine_for(Regression())) if not name.startswith("_")}
    assert public == {"backward", "step", "plan", "config", "scaler", "state_dict", "load_state_dict", "remove"}


class OverwritesWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        ctx.save_for_backward(torch.ones(()))
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient).clone()


class DeletesItsState(ChangesItsState):
    @staticmethod
    def backward(ctx, gradient):
        del ctx.factor
        return gradient


@pytest.mark.parametrize("fused", [ChangesItsState, OverwritesWhatItSaved, DeletesItsState])
@pytest.mark.parametrize("factor", [1e-4, 10, 1000])
def test_a_backward_pass_that_cannot_be_repeated_never_gives_a_wrong_gradient(fused, factor):
    def loss(model, batch):
        return fused.apply(own_loss(model, batch)) * factor

    steps = loop(*prepared(Regression(Healthy)), batches(7), loss)
    found = errors(steps, exact_steps(Regression(Healthy), batches(7), 1, loss))
    assert_like_fp32([error for error, step in zip(found, steps, strict=True) if step is not None])
    assert None not in steps[-3:]


@pytest.mark.parametrize("bad_call", [0, 1])
def test_a_bad_call_in_one_loss_costs_its_batch_in_warm_up_and_later_its_step(bad_call):
    data = batches(12, step1={"label": math.nan}, step9={"label": math.nan})

    def loss(model, one):
        return sum(own_loss(model, one if call == bad_call else batch()) for call in range(2))

    steps = loop(*prepared(Regression(Healthy), gradient_accumulation_steps=2), data, loss)
    exact = exact_steps(Regression(Healthy), data[1:2], 1, lambda model, one: loss(model, one) / 2)
    assert [step is None for step in steps] == [number == 4 for number in range(6)]
    assert_like_fp32(errors(steps[:1], exact))


def test_a_batch_without_labels_leaves_the_loss_of_the_batches_beside_it(tmp_path):
    calm, unlabelled = cases.batch(), {**cases.batch(), "labels": torch.full((4, 12), -100)}
    parts = prepared(cases.causal(), gradient_accumulation_steps=2, project_dir=tmp_path)
    assert None not in loop(*parts, [calm] * 8 + [unlabelled, calm])
    losses = [event["loss"] for event in events(tmp_path, "step")]
    assert losses[4] == pytest.approx(losses[3], rel=1e-3)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_trainer_with_its_own_step_logs_and_stops_as_the_stock_one_does(accumulation, tmp_path):
    data, settings = cases.rows(batches(10, step9={"label": math.nan})), {"gradient_accumulation_steps": accumulation}
    own, stock = (
        trained(Regression(Healthy), data, tmp_path, kind, **settings)
        for kind in (with_autoprec(OwnStep), AutoPrecTrainer)
    )
    assert logged(own) == pytest.approx(logged(stock), rel=1e-4, nan_ok=True)
    assert logged(own, "train_loss") == pytest.approx(logged(stock, "train_loss"), rel=1e-4)
    with pytest.raises(AutoPrecError, match="no step changed the weights"):
        trained(Regression(), cases.rows([batch(label=math.nan)] * 2), tmp_path, with_autoprec(OwnStep), **settings)


def test_a_helper_that_is_called_first_does_not_take_the_plan(tmp_path):
    def train(config):
        plugin = AutoPrecPlugin(config)
        accelerator = AutoPrecAccelerator(
            mixed_precision="fp16", cpu=True, project_dir=tmp_path, autoprec_plugin=plugin
        )
        helper = accelerator.prepare(Regression(Healthy, Hot).requires_grad_(False))
        assert helper(**batch())["loss"].isfinite()
        model = Regression(Hot)
        steps = loop(accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0)), data, own_loss)
        assert_like_fp32(errors(steps, exact_steps(Regression(Hot), data, 1, own_loss)))
        return accelerator.autoprec.plan.policies

    data = batches(4)
    first = train(None)
    assert {"parts.0.0", "@1.parts.1.0"} <= first.keys()
    alone = Regression(Hot)
    AutoPrec(alone, config={"plan": tmp_path})
    assert alone(**batch())["loss"].isfinite()
    assert train({"plan": tmp_path}) == first


def traces(model):
    """What a run could leave in a model or in the process."""
    hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
    switches = torch._functorch.config.backward_pass_autocast, torch._functorch.config.donated_buffer
    return hooks, [set(vars(module)) for module in model.modules()], switches, [*logging.getLogger("autoprec").handlers]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("front_end", ["plain", "accelerate"])
@torch._functorch.config.patch(backward_pass_autocast="same_as_forward", donated_buffer=True)
def test_remove_leaves_nothing_behind(front_end, monkeypatch, said):
    # Other tests have left their runs in force.
    monkeypatch.setattr("autoprec._compat.patching._patches", {})
    model = cases.lora(cases.gemma3()).train()
    model._set_gradient_checkpointing(True, lambda function, *args: checkpoint(function, *args, use_reentrant=True))
    model(**cases.batch())
    before = traces(model)
    if front_end == "plain":
        engine = engine_for(model)
        engine.backward(lambda: loss_of(model, cases.batch()))
    else:
        accelerator, model, optimizer = prepared(model)
        before[1][0].add("_is_accelerate_prepared")
        loop(accelerator, model, optimizer, [cases.batch()])
        engine = accelerator.autoprec
    assert "Repaired" in said()
    assert traces(model) != before
    engine.remove()
    assert traces(model) == before


def test_a_call_is_guarded_while_another_thread_generates(tmp_path):
    accelerator, model, optimizer = prepared(cases.rare_overflow(), project_dir=tmp_path)
    loop(accelerator, model, optimizer, [cases.batch(seed) for seed in range(3)])
    inside, called = threading.Event(), threading.Event()

    def wait(ids, scores):
        inside.set()
        called.wait(60)
        return scores

    settings = {"max_new_tokens": 1, "logits_processor": tf.LogitsProcessorList([wait])}
    generating = threading.Thread(target=lambda: model.generate(cases.batch()["input_ids"], **settings))
    generating.start()
    assert inside.wait(60)
    with torch.no_grad():
        loss = model(**cases.batch(9, rare=True)).loss
    called.set()
    generating.join()
    assert loss.item() == pytest.approx(cases.rare_overflow()(**cases.batch(9, rare=True)).loss.item(), rel=1e-3)
    assert len(events(tmp_path, "plan_change")) == 1


def test_a_state_loads_with_fields_of_progress_missing_or_added():
    model = Regression(Hot)
    engine = engine_for(model)
    engine.backward(lambda: own_loss(model, batch()))
    engine.step()
    state = engine.state_dict()
    other = engine_for(Regression(Hot))
    other.load_state_dict({**state, "progress": {"steps": 1, "warmup_left": 2, "from_a_later_release": 3}})
    assert (other.plan, other.state_dict()["progress"]["warmup_left"]) == (engine.plan, 2)
    with pytest.raises(AutoPrecError, match="`progress` is damaged"):
        other.load_state_dict({**state, "progress": {"steps": "one"}})


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_state_of_each_version_loads_whole(version):
    saved = json.loads((Path(__file__).parents[1] / "samples" / version / "autoprec_state.json").read_text())
    engine = engine_for(Regression())
    engine.load_state_dict({**saved, "plan": engine.plan.to_dict()})
    saved["progress"]["steps_in_doubt"] = int(saved["progress"].pop("scale_in_doubt", False))
    for part in ("scaler", "progress"):
        assert saved[part].items() <= engine.state_dict()[part].items()

"""A run that did not ask for fp16 never shows the user's code a loss scale."""

import copy

import cases
import peft
import pytest
import torch
import torch.nn.functional as F
from backward_code import BATCHES, FAINT, Routed, loss, on_activation
from conformance.user_code import FRONT_ENDS, Script
from datasets import Dataset
from support import arguments, engine_for
from torch import nn
from torch.nn.utils import parameters_to_vector

import autoprec
from autoprec.core.hardware import Hardware
from autoprec.core.plan.policy import Policy
from benchmarks.instruments import gradient_error, gradients


@pytest.fixture
def _t4(monkeypatch):
    """A card that has fp16, and only emulates bf16."""
    monkeypatch.setattr(Hardware, "detect", lambda device: Hardware("cuda", "a T4", True, False))


@pytest.mark.usefixtures("_t4")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_an_injected_gradient_is_right_where_bf16_is_only_emulated(front_end, tmp_path):
    script = Script(Routed(), BATCHES, lambda: loss, "bf16")
    plan = script.run(front_end, tmp_path)
    assert (plan.dtype, plan.loss_scale) == (Policy.FP16, None)
    assert max(script.errors()) < 0.01


def test_a_loss_scale_divides_an_injected_gradient_away_and_fp16_needs_one():
    model, exact = Routed(), Script(Routed(), BATCHES[:1], lambda: loss)
    (loss(model, BATCHES[0]) * 2**16).backward()
    assert gradient_error(gradients(model, 2**16), exact._plain(None)[0]) > 0.5
    assert exact.stock_errors()[0] > 0.2


@pytest.mark.parametrize("front_end", ["closure", "accelerate"])
@pytest.mark.parametrize("injects", [False, True])
def test_a_bf16_run_that_needs_more_bits_gets_a_scale_only_if_no_code_sees_it(injects, front_end, tmp_path):
    script = Script(Routed(injects), BATCHES, lambda: loss, "bf16", {"tolerance": 0.0012})
    assert min(script.stock_errors()) > 0.0012
    plan = script.run(front_end, tmp_path)
    assert (plan.loss_scale is None) == injects
    assert injects or plan.policies == {"*": Policy.FP16}
    assert max(script.errors()) < 0.0012


HOOKS = {
    "activation": on_activation,
    "weight": lambda model, seen: model.first.weight.register_hook(seen),
    "accumulated": lambda model, seen: model.first.weight.register_post_accumulate_grad_hook(lambda w: seen(w.grad)),
    "module": lambda model, seen: model.last.register_full_backward_hook(lambda _, inputs, outputs: seen(outputs[0])),
}


@pytest.mark.usefixtures("_t4")
@pytest.mark.parametrize("start", [0, 3], ids=["from the start", "added later"])
@pytest.mark.parametrize("add", HOOKS.values(), ids=HOOKS)
def test_hooks_see_true_gradients_where_no_format_was_asked_for(add, start):
    model, exact, seen, expected = Routed(False), Routed(False), [], []
    add(exact, lambda gradient: expected.append(float(gradient.norm())))
    in_fp32 = Script(exact, BATCHES, lambda: loss)._plain(None)
    expected.clear()
    for batch in BATCHES:
        exact.zero_grad()
        loss(exact, batch).backward()
    engine, note = engine_for(model, dtype="auto"), seen.append
    for step, batch in enumerate(BATCHES):
        if step == start:
            assert engine.scaler.get_scale() > 1
            assert engine.plan.entries == ()
            add(model, lambda gradient: note(float(gradient.float().norm())))
        engine.backward(lambda batch=batch: loss(model, batch))
        assert gradient_error(gradients(model), in_fp32[step]) < 0.01
        engine.step()
        if step >= start:
            assert seen[-1] == pytest.approx(expected[step], rel=0.01)
    assert max(seen) < 2 * max(expected)


@pytest.mark.usefixtures("_t4")
def test_a_hook_that_the_loss_code_adds_later_sees_no_scale(tmp_path):
    seen = []

    def make_loss():
        steps = iter(range(len(BATCHES)))

        def hooked(model, batch):
            outputs = model(batch[0]).float()
            if next(steps) >= 3:
                outputs.register_hook(lambda gradient: seen.append(float(gradient.norm())))
            return F.mse_loss(outputs, batch[1]) * FAINT

        return hooked

    script = Script(Routed(False), BATCHES, make_loss, "bf16")
    script.run("accelerate", tmp_path)
    # The steady step that meets the hook has gone without the scale that its plan needs.
    assert max(script.errors(lost=[3])) < 0.01
    assert seen[:2] == pytest.approx(seen[2:], rel=0.01)


@pytest.mark.parametrize("front_end", ["closure", "accelerate"])
def test_a_saved_plan_in_fp16_loses_its_scale_to_a_custom_function(front_end, tmp_path):
    plain = Routed()
    plain.forward = lambda values: plain.last(plain.first(values).tanh())
    plan = Script(plain, BATCHES, lambda: loss, "bf16", {"tolerance": 0.0012}).run("closure", tmp_path / "first")
    assert plan.policies == {"*": Policy.FP16}
    script = Script(Routed(), BATCHES, lambda: loss, "bf16", {"plan": plan})
    script.run(front_end, tmp_path)
    assert max(script.errors()) < 0.01


@pytest.mark.usefixtures("_t4")
def test_a_resumed_run_stays_without_a_scale_and_nothing_is_left_afterwards():
    def patched():
        return torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.function.BackwardCFunction.__init__

    before, engine = patched(), engine_for(model := Routed(), dtype="bf16")
    engine.backward(lambda: loss(model, BATCHES[0]))
    engine.step()
    resumed = engine_for(Routed(), dtype="bf16")
    resumed.load_state_dict(engine.state_dict())
    assert resumed.scaler.get_scale() == 1
    engine.remove()
    resumed.remove()
    assert patched() == before


@pytest.mark.usefixtures("_t4")
def test_without_a_scale_a_model_that_cannot_be_measured_has_all_its_layers_rescaled(monkeypatch, tmp_path):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("autoprec.precision.profiling.probe.Prober.reference", full)
    script = Script(Routed(), BATCHES, lambda: loss, "bf16")
    script.run("closure", tmp_path)
    assert max(script.errors()) < 0.01


@pytest.mark.usefixtures("_t4")
def test_without_a_scale_a_gradient_that_starts_from_zero_does_not_underflow():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    nn.init.zeros_(model[1].weight)
    exact, engine = copy.deepcopy(model), engine_for(model, dtype="bf16", warmup_steps=1)
    model[1].bias.register_hook(lambda gradient: None)
    for size in (0.0, 1e-5):
        for one in (model, exact):
            one[1].weight.data = size * torch.eye(16)
        engine.backward(lambda: loss(model, BATCHES[0]) / FAINT)
        found = model[0].weight.grad
        engine.step()
    (loss(exact, BATCHES[0]) / FAINT).backward()
    assert (found - exact[0].weight.grad).norm() < 0.01 * exact[0].weight.grad.norm()


@pytest.mark.usefixtures("_t4")
def test_a_compiled_model_with_a_hook_is_compiled_once_and_sees_no_scale():
    model, graphs = Routed(), []
    model.tap = lambda values: values.register_hook(lambda gradient: gradient.clamp(-FAINT, FAINT))
    exact = Script(model, BATCHES, lambda: loss)._plain(None)
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    engine, counts = engine_for(compiled, dtype="bf16"), set()
    for batch, expected in zip(BATCHES, exact, strict=True):
        engine.backward(lambda batch=batch: loss(compiled, batch))
        assert gradient_error(gradients(model), expected) < 0.01
        engine.step()
        counts.add(len(graphs))
    assert len(counts - {0}) == 1


def test_a_script_with_a_scaler_of_its_own_keeps_its_scale():
    accelerator, model = autoprec.AutoPrecAccelerator(mixed_precision="fp16", cpu=True), Routed(False)
    accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    model.first.weight.register_hook(lambda gradient: None)
    accelerator.backward(loss(model, BATCHES[0]))
    assert (accelerator.autoprec.plan.entries, accelerator.scaler.get_scale() > 1) == ((), True)


@pytest.mark.usefixtures("_t4")
@pytest.mark.parametrize("adapter", [None, peft.LoHaConfig(target_modules=["q_proj", "v_proj"])], ids=["head", "LoHa"])
def test_the_custom_functions_of_trl_and_peft_leave_a_run_its_scale(adapter, tmp_path):
    trl = pytest.importorskip("trl")
    data = Dataset.from_list([{"input_ids": row.tolist()} for row in cases.batch()["input_ids"]])

    def train(kind, bf16):
        torch.manual_seed(0)
        args = arguments(tmp_path, trl.SFTConfig, fp16=False, bf16=bf16, optim="sgd", learning_rate=0.1)
        trainer = kind(
            cases.causal(), args, train_dataset=data, peft_config=adapter, processing_class=cases.tokenizer()
        )
        weights = [one for one in trainer.model.parameters() if one.requires_grad]
        before = parameters_to_vector(weights).detach()
        trainer.train()
        return trainer, parameters_to_vector(weights).detach() - before

    (_, exact), (_, stock) = train(trl.SFTTrainer, False), train(trl.SFTTrainer, True)
    trainer, update = train(autoprec.with_autoprec(trl.SFTTrainer), True)
    plan = trainer.autoprec.plan
    assert (plan.dtype, plan.entries) == (Policy.FP16, ())
    assert plan.loss_scale
    assert (update - exact).norm() < 0.002 * exact.norm() < (stock - exact).norm()

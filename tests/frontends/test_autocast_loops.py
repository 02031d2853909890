"""Loops that use torch.autocast and GradScaler, as people write them, under `autoprec.enable()`."""

import copy
import gc
import io
import math
import os
import pickle
import weakref

import cases
import pytest
import steps
import torch
import transformers as tf
from conformance.scenarios import Gated, batch
from support import assert_like_fp32, fp32_gradients, logged, loss_of, stock_error, trained, weights
from torch import nn

import autoprec
from benchmarks.instruments import gradient_error, gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA is not available|is deprecated)")
HOT = [batch(seed, "F") for seed in range(4)]
UNMANAGED = "without autoprec"


@pytest.fixture(autouse=True)
def _enabled():
    autoprec.enable({"warmup_steps": 2})
    yield
    autoprec.disable()


def sgd(model, lr=0.0):
    return torch.optim.SGD(model.parameters(), lr)


def errors_of(model, scaler=None, optimizers=None, call=None, dtype=torch.float16, batches=HOT):
    """The gradient error of each step of an ordinary loop that leaves the weights as they are."""
    exact, errors = [fp32_gradients(model, [one]) for one in batches], []
    autocast = torch.autocast(next(model.parameters()).device.type, dtype)
    optimizers = optimizers or [sgd(model)]
    hook = optimizers[-1].register_step_pre_hook(lambda *args: errors.append(gradient_error(gradients(model), wanted)))
    for one, wanted in zip(batches, exact, strict=True):  # noqa: B007
        with autocast:
            loss = call(one) if call else loss_of(model, one)
        (scaler.scale(loss) if scaler else loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
        model.zero_grad()
    hook.remove()
    assert len(errors) == len(batches)
    return errors


SCALERS = {
    "of the device": torch.amp.GradScaler,
    "torch.cuda.amp": lambda device: torch.cuda.amp.GradScaler(),
    "disabled": lambda device: torch.amp.GradScaler("cuda", enabled=False),
    "none": lambda device: None,
}


@pytest.mark.parametrize("kind", SCALERS)
def test_an_overflowing_model_has_fp32s_gradients_with_any_scaler(kind, device, said):
    scaler = SCALERS[kind](device)
    assert_like_fp32(errors_of(Gated().to(device), scaler), 0.01)
    assert UNMANAGED not in said()
    autoprec.disable()
    assert stock_error(Gated().to(device), HOT[0]) == math.inf


@pytest.mark.parametrize("of_the_logits", [True, False])
def test_a_loss_is_verified_whichever_outputs_it_comes_from(of_the_logits, said):
    class Model(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, (logits if of_the_logits else self.weight).float().square().mean()

    model = Model(4, 4)
    optimizer = sgd(model)
    for _ in range(2):
        with torch.autocast("cpu", torch.float16):
            logits, loss = model(torch.randn(2, 4))
        (loss if of_the_logits else loss + logits.sum()).backward()
        optimizer.step()
    assert "gradient error against fp32" in said()
    assert "not verified" not in said()


def test_an_encoder_is_protected_before_there_is_an_optimizer():
    encoder, x = steps.Encoder(gain=1e6).half(), steps.inputs(1)[0]
    encoded = encoder.encode(x)
    assert_like_fp32(errors_of(Gated()), 0.01)
    autoprec.disable()
    assert encoder.encode(x).isnan().any()
    torch.testing.assert_close(encoded.float(), encoder.float().encode(x), rtol=0, atol=5e-3)


def test_a_bf16_loop_without_a_scaler_skips_a_bad_batch(said):
    model = Gated()
    optimizer = sgd(model, 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for seed, kind in enumerate("...N."):
        before = weights(model)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batch(seed, kind))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert torch.equal(model.head.weight, before["head.weight"]) == (kind == "N")
    assert model.head.weight.isfinite().all()
    assert "bf16 for" in said()


@pytest.mark.parametrize("scaled", [True, False])
def test_gradients_look_as_in_stock_between_backward_and_step(scaled):
    model, scaler = Gated(), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer, exact = sgd(model), [fp32_gradients(model, [one]) for one in HOT]
    for one, wanted in zip(HOT, exact, strict=True):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, one)
        for _ in range(2):
            (scaler.scale(loss) / 2).backward(retain_graph=True)
        assert (scaler.get_scale() > 1) == scaled
        assert gradient_error(gradients(model, scaler.get_scale()), wanted) < 0.01
        scaler.unscale_(optimizer)
        assert gradient_error(gradients(model), wanted) < 0.01
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("scaled", [True, False])
def test_several_optimizers_and_a_weight_outside_the_model(scaled):
    model, factor, seen = Gated(), torch.ones((), requires_grad=True), []
    vectors, matrices = ([w for w in model.parameters() if w.ndim == ndim] for ndim in (1, 2))
    optimizers = [torch.optim.SGD(part, 0.0) for part in ([factor], vectors, matrices)]

    def note(*args):
        seen.append(float(factor.grad))
        factor.grad = None

    optimizers[0].register_step_post_hook(note)
    losses = [float(loss_of(model, one).detach()) for one in HOT]
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    assert_like_fp32(errors_of(model, scaler, optimizers, lambda one: loss_of(model, one) * factor), 0.01)
    assert seen == pytest.approx(losses, rel=0.01)


def test_inputs_and_an_unrelated_model_keep_true_gradients():
    model, other = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizer = sgd(model)
    for _ in range(4):
        inputs = torch.ones(2, 8, requires_grad=True)
        with torch.autocast("cpu", torch.float16):
            outputs = model(inputs)
        outputs.backward(torch.ones(2, 8))
        other.zero_grad()
        other(torch.ones(8)).backward()
        optimizer.step()
        assert torch.allclose(inputs.grad[0], model.weight.sum(0), atol=0.01)
        assert other.bias.grad == 1


def test_a_generator_and_a_critic_take_turns():
    def train(precise):
        torch.manual_seed(0)
        generator, critic = Gated(), nn.Linear(1, 1)
        optimizers, scaler = (sgd(critic, 0.01), sgd(generator, 1e-4)), torch.amp.GradScaler("cpu", enabled=not precise)
        for one in HOT:
            for optimizer in optimizers:
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=not precise):
                    loss = critic(loss_of(generator, one)[None]).float().square().sum()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
            scaler.update()
        start = weights(Gated())
        return {name: weight - start[name] for name, weight in weights(generator).items()}, critic.weight.item()

    (exact, exact_critic), (found, found_critic) = train(True), train(False)
    assert 0 < gradient_error(found, exact) < 0.02
    assert found_critic == pytest.approx(exact_critic, rel=0.01)


@pytest.mark.parametrize("under_autocast", [False, True])
def test_a_frozen_16_bit_encoder_that_is_called_first_is_protected_from_the_first_step(under_autocast, said):
    exact = Gated().requires_grad_(False)
    encoder = nn.Sequential(exact.embed, exact.mlp, exact.norm)
    wanted, model = encoder(HOT[0]["input_ids"]), nn.Linear(16, 1)
    encoder.half()
    optimizer = sgd(model)
    for _ in range(4):
        with torch.autocast("cpu", torch.float16, enabled=under_autocast):
            features = encoder(HOT[0]["input_ids"])
        with torch.autocast("cpu", torch.float16):
            loss = model(features).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert torch.allclose(model.weight.grad[0], wanted.mean((0, 1)), atol=0.005)
    assert UNMANAGED not in said()
    autoprec.disable()
    assert not encoder(HOT[0]["input_ids"]).isfinite().all()


def test_a_model_that_was_protected_for_inference_goes_on_to_train(said):
    model = autoprec.protect(Gated())
    assert_like_fp32(errors_of(model), 0.01)
    assert UNMANAGED not in said()


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = Gated()

    def forward(self, **inputs):
        return self.network(**inputs)

    def loss(self, inputs):
        return self.network(**inputs)["loss"]


def test_a_model_that_is_called_through_a_method_of_its_own(said):
    model = Task()
    assert_like_fp32(errors_of(model, torch.amp.GradScaler("cpu"), call=model.loss), 0.01)
    assert "network.mlp" in said()


@pytest.mark.parametrize("in_place", [False, True], ids=["torch.compile", "module.compile"])
def test_a_compiled_model_is_managed_and_still_compiled(in_place):
    model, graphs = Gated(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    call = (model.compile(backend=backend) or model) if in_place else torch.compile(model, backend=backend)
    assert_like_fp32(errors_of(model, torch.amp.GradScaler("cpu"), call=lambda one: call(**one)["loss"]), 0.01)
    assert len(graphs) == 1


def test_a_model_that_enters_autocast_in_its_own_forward():
    class Decorated(Gated):
        forward = torch.autocast("cpu", torch.float16)(Gated.forward)

    model, exact = Decorated(), fp32_gradients(Gated(), HOT[:1])
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, HOT[0]).backward()
        assert 0 < gradient_error(gradients(model), exact) < 0.01
        optimizer.step()


def test_a_step_that_is_compiled_as_a_whole_runs_as_in_stock_and_is_told_so(said):
    model = nn.Linear(4, 1)
    optimizer = sgd(model, 0.1)

    @torch.compile(backend="eager")
    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.ones(4)).sum()

    first = loss()
    first.backward()
    optimizer.step()
    assert loss() < first
    assert "inside a compiled function" in said()


def step_on_the_cpu(autocast):
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    with autocast:
        loss = model(torch.ones(4)).sum()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("autocast", [lambda **kw: torch.autocast("cuda", **kw), torch.cuda.amp.autocast])
@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_for_cuda_is_told_that_the_gpu_is_missing(autocast, enabled, said, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    step_on_the_cpu(autocast(enabled=enabled))
    assert ("torch sees no GPU" in said()) == enabled
    assert ("call the model under torch.autocast" in said()) != enabled


@pytest.mark.gpu
def test_autocast_for_cuda_is_told_that_the_model_is_on_the_cpu(said):
    step_on_the_cpu(torch.autocast("cuda"))
    assert "Move the model to the GPU" in said()


def test_evaluation_is_protected_under_autocast_and_exact_outside_it():
    model = Gated()
    exact = loss_of(model, HOT[0]).item()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert loss_of(model, HOT[0]).item() == pytest.approx(exact, rel=1e-3)
    assert_like_fp32(errors_of(model), 0.01)
    with torch.no_grad():
        assert loss_of(model, HOT[0]).item() == loss_of(copy.deepcopy(model), HOT[0]).item() == exact
    assert b"autoprec" not in pickle.dumps(model)


@pytest.mark.parametrize("earlier", ["a Trainer that has finished", "a protected model", "a run that was dropped"])
def test_evaluation_is_protected_whatever_an_earlier_cell_left(earlier, tmp_path):
    if earlier == "a Trainer that has finished":
        kept = trained(Gated(), cases.rows([batch(0, ".")]), tmp_path, tf.Trainer)
    elif earlier == "a protected model":
        kept = autoprec.protect(Gated().half())
    else:
        kept = Gated()
        run = autoprec.AutoPrec(kept, sgd(kept), {"dtype": "fp16", "warmup_steps": 1})
        run.backward(lambda: loss_of(kept, HOT[0]))
        run.step()
        kept = run = None
    model = Gated()
    exact = loss_of(model, HOT[0]).item()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert loss_of(model, HOT[0]).item() == pytest.approx(exact, rel=1e-3)


def test_each_new_model_and_optimizer_get_a_run_of_their_own_and_the_last_is_freed(said):
    first = Gated()
    errors_of(first, batches=[batch(seed, ".") for seed in range(3)])
    assert_like_fp32(errors_of(first, dtype=torch.bfloat16), 0.05)
    assert "bf16 for" in said()
    first = weakref.ref(first)
    gc.collect()
    assert first() is None
    assert_like_fp32(errors_of(Gated()), 0.01)
    assert "widened" not in said()


def test_stock_loads_the_checkpoint_and_a_damaged_plan_is_made_anew(said):
    model, scaler, file = Gated(), torch.amp.GradScaler("cpu"), io.BytesIO()
    optimizer = sgd(model)
    errors_of(model, scaler, [optimizer])
    torch.save((optimizer.state_dict(), scaler.state_dict()), file)
    states = torch.load(io.BytesIO(file.getvalue()))
    assert states[1]["scale"] == scaler.get_scale() == states[0]["autoprec"]["scaler"]["scale"]

    model = Gated()
    optimizer = sgd(model)
    optimizer.load_state_dict({**states[0], "autoprec": {"version": 99}})
    assert_like_fp32(errors_of(model, optimizers=[optimizer]), 0.01)
    assert "no plan or loss scale is taken from the checkpoint" in said()

    autoprec.disable()
    for part, state in zip((sgd(Gated()), torch.amp.GradScaler("cpu")), states, strict=True):
        part.load_state_dict(state)


def test_an_fp32_loop_is_left_as_it_is_and_told_so_at_its_first_step(said):
    model = Gated()
    optimizer, exact = sgd(model), fp32_gradients(model, HOT[:1])
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, HOT[0]).backward()
        optimizer.step()
        assert said().count("trains its float32 weights as the script is written") == 1
    assert gradient_error(gradients(model), exact) == 0


def test_an_optimizer_with_a_closure_runs_as_in_stock_and_is_told_why(said):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.ones(4)).float().square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) > optimizer.step(closure)
    assert "it steps through a closure" in said()


def test_a_model_goes_on_from_the_scripts_own_evaluation_to_a_trainer(tmp_path, said):
    model = cases.mt5()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert loss_of(model, cases.batch()).isfinite()
    trainer = trained(model, cases.rows([cases.batch(seed) for seed in range(2)]), tmp_path, tf.Trainer)
    assert trainer.autoprec.config.warmup_steps == 2
    assert all(0 < loss < math.inf for loss in logged(trainer))
    assert "_call_impl" not in vars(model)
    assert UNMANAGED not in said()


def test_enable_and_disable_are_safe_to_run_twice_and_leave_nothing_behind():
    def patched():
        owners = (torch.autocast, torch.amp.GradScaler, torch.optim.Optimizer, nn.Module)
        return [dict(vars(owner)) for owner in owners], torch.autograd.backward, dict(os.environ)

    autoprec.disable()
    model = Gated()
    optimizer = sgd(model)
    before, names = patched(), [set(vars(one)) for one in (optimizer, *model.modules())]
    autoprec.enable()
    autoprec.enable({"headroom": 8})
    with pytest.raises(autoprec.AutoPrecError, match="Did you mean 'headroom'"):
        autoprec.enable({"headrom": 8})
    assert_like_fp32(errors_of(model, optimizers=[optimizer]), 0.01)
    autoprec.disable()
    autoprec.disable()
    assert patched() == before
    assert [set(vars(one)) for one in (optimizer, *model.modules())] == names
    assert stock_error(model, HOT[0]) == math.inf


def test_a_steady_step_watches_no_module_calls(monkeypatch):
    autoprec.disable()
    # Other tests may have left optimizers behind, whose models would be waited for.
    monkeypatch.setattr(gc, "get_objects", list)
    autoprec.enable({"warmup_steps": 2})
    model, plain_call, calls = Gated(), nn.Module.__call__, []
    errors_of(model, call=lambda one: calls.append(nn.Module.__call__) or loss_of(model, one))
    assert [call is plain_call for call in calls] == [False, False, True, True]

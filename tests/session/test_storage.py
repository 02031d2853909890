"""Runs whose large weights were loaded in 16 bits, and stay so."""

import copy
import functools
from pathlib import Path

import cases
import pytest
import torch
import transformers as tf
from conformance.front_ends import FRONT_ENDS, Job
from support import events, fp32_gradients, logged, loss_of, same_weights, trained, weights

from autoprec import AutoPrec, AutoPrecError, Plan
from autoprec.planning import weight_storage
from autoprec.reporting.history import read_run
from autoprec.reporting.page import run_page
from autoprec.runtime.stored_weight import BITS_KEY
from autoprec.tuning import updates
from benchmarks.instruments import PeakBytes, gradient_error, gradients
from benchmarks.storage import Run, llama

BATCHES = [cases.batch(seed) for seed in range(8)]
BF16 = {"fp16": False, "bf16": True}


def model_in(dtype=torch.bfloat16, layers=1):
    """Its embedding, its head and its norms are small, and the rest is large."""
    model = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=layers)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    return model


def large(model):
    return {name: weight.detach().float() for name, weight in model.named_parameters() if "_proj" in name}


def share_kept(model, exact):
    """Of fp32's update, in the weights as the user's code sees them."""
    start, found, true = large(model_in()), large(model), large(exact)
    along = sum(((found[name].cpu() - start[name]) * (true[name] - start[name])).sum() for name in start)
    return float(along / sum((true[name] - start[name]).square().sum() for name in start))


def adamw(model, rate=2e-7):
    return torch.optim.AdamW(model.parameters(), rate, fused=True)


@functools.cache
def stock_run(dtype):
    model = model_in(dtype)
    optimizer = adamw(model)
    for batch in BATCHES:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def run(front_end, folder, dtype=torch.bfloat16, storage="auto", **checkpoints):
    folder.mkdir()
    model, name = model_in(dtype), "fp16" if dtype is torch.float16 else "bf16"
    optimizer = adamw(model)
    job = Job(
        model, optimizer, BATCHES, 1, [], {"dtype": name, "storage": storage}, folder, asks_for=name, **checkpoints
    )
    FRONT_ENDS[front_end].run(job)[0].remove()
    return model, optimizer


def steps(engine, model, batches):
    for batch in batches:
        engine.backward(lambda batch=batch: loss_of(model, batch))
        assert engine.step()


@pytest.mark.parametrize(
    ("front_end", "dtype"),
    [*((name, torch.bfloat16) for name in FRONT_ENDS), ("trainer", torch.float16), ("autocast loop", torch.float16)],
    ids=str,
)
def test_small_updates_show_in_16_bit_weights_and_resume_exactly(front_end, dtype, tmp_path):
    model, optimizer = run(front_end, tmp_path / "whole", dtype, checkpoint_step=5)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert share_kept(stock_run(torch.bfloat16), stock_run(torch.float32)) < 0.05
    assert share_kept(model, stock_run(torch.float32)) == pytest.approx(1, abs=0.1)
    resumed, again = run(front_end, tmp_path / "rest", dtype, checkpoint_step=5, resume_from=tmp_path / "whole")
    assert same_weights(weights(resumed), weights(model))
    first, second = ([one[BITS_KEY] for one in o.state.values() if BITS_KEY in one] for o in (optimizer, again))
    assert len(first) == 7
    assert sorted(one.tolist() for one in first) == sorted(one.tolist() for one in second)


@pytest.mark.parametrize("front_end", ["plain", "trainer", "accelerate", "autocast loop", "lightning"])
def test_a_checkpoint_with_fp32_weights_resumes_whole(front_end, tmp_path):
    """As each release before has written them."""
    model, _ = run(front_end, tmp_path / "whole", storage="fp32", checkpoint_step=5)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    resumed, _ = run(front_end, tmp_path / "rest", checkpoint_step=5, resume_from=tmp_path / "whole")
    assert same_weights(weights(resumed), weights(model))


def test_trainer_tells_of_it_and_saves_what_stock_saves(tmp_path, said):
    settings = {"learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 4, "warmup_steps": 2, **BF16}
    trainer = trained(model_in(), cases.rows(BATCHES), tmp_path, **settings)
    assert "its bf16 weights would keep 1" in said()
    assert "163,840 weights stay in bf16, and the optimizer keeps 8 more bits of each" in said()
    assert 0 < logged(trainer, "update_error")[0] < 0.05
    plan = Plan.load(tmp_path)
    assert plan.update_error == events(tmp_path, "update")[-1]["error"]
    assert "Update error against fp32" in run_page(read_run(tmp_path))
    formats = {one.name: (str(one.weight), one.extra_bits, str(one.gradient), one.state) for one in plan.storage}
    assert formats["model.layers.0.mlp.up_proj.weight"] == ("bf16", 8, "bf16", "bf16")
    assert formats["model.norm.weight"] == ("fp32", 0, "fp32", "fp32")
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8", dtype=torch.bfloat16)
    assert same_weights(large(saved), large(trainer.model))
    resume = str(tmp_path / "checkpoint-4")
    stock = trained(model_in(), cases.rows(BATCHES), tmp_path / "stock", tf.Trainer, resume=resume, **settings)
    assert logged(stock)[4:] == pytest.approx(logged(trainer)[4:], rel=0.002)


def test_weights_in_fp32_and_adapters_stay_so():
    for model in (model_in(torch.float32), cases.lora(model_in(), r=128).bfloat16()):
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trainable)
        steps(AutoPrec(model, optimizer, {"dtype": "bf16"}), model, BATCHES[:1])
        assert {weight.dtype for weight in trainable} == {torch.float32}
        assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize(
    ("momentum", "has_room", "formats"),
    [(0.9, False, (16, "int8, bf16")), (0.99, True, (16, "bf16")), (0.99, False, (8, "bf16"))],
)
def test_a_rate_that_stays_low_gets_more_bits_from_the_first_moment_or_from_free_memory(
    momentum, has_room, formats, monkeypatch, said
):
    monkeypatch.setattr(weight_storage, "_SECOND_LOOK", 2)
    monkeypatch.setattr(updates, "has_room", lambda device, size: has_room)
    model = model_in()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (momentum, 0.999))
    engine = AutoPrec(model, optimizer, {"dtype": "bf16"})
    steps(engine, model, BATCHES[:1])
    optimizer.param_groups[0]["lr"] = 1e-7
    steps(engine, model, BATCHES[1:4])
    assert {(one.extra_bits, one.state) for one in engine.plan.storage} == {(0, "fp32"), (8, "bf16")}
    steps(engine, model, BATCHES[4:5])
    assert {(one.extra_bits, one.state) for one in engine.plan.storage} == {(0, "fp32"), formats}
    assert ("step 5: 163,840 weights get 16 extra bits" in said()) == (formats[0] == 16)
    assert ("are too small for their 8 extra bits" in said()) == (formats[0] == 8)


def test_an_update_that_goes_wrong_is_reported(monkeypatch, said):
    model = model_in()
    engine = AutoPrec(model, adamw(model, 1e-5), {"dtype": "bf16"})
    monkeypatch.setattr("autoprec.runtime.extra_bits.split", lambda values, high, low: high.copy_(values))
    steps(engine, model, BATCHES[:1])
    assert engine.plan.update_error > 0.5
    assert "set storage to fp32" in said()


@pytest.mark.parametrize("count", [32, 600])
def test_many_summed_batches_stay_within_tolerance(count):
    model, inputs = torch.nn.Linear(128, 128, bias=False).bfloat16(), torch.rand(4, 128).bfloat16()
    exact, stock = copy.deepcopy(model).float(), copy.deepcopy(model)
    engine = AutoPrec(model, adamw(model), {"dtype": "bf16"})
    for _ in range(count):
        engine.backward(lambda: model(inputs).sum())
        for one in (exact, stock):
            one(inputs.to(one.weight.dtype)).sum().backward()
    assert (gradient_error(gradients(stock), gradients(exact)) > 0.2) == (count > weight_storage.MOST_SUMMED)
    assert gradient_error(gradients(model), gradients(exact)) < 0.05
    assert engine.step()
    assert model.weight.dtype is torch.bfloat16


@pytest.mark.parametrize(("weights_in", "dtype"), [("bf16", "fp16"), ("fp16", "fp16"), ("fp16", "bf16")])
def test_an_overflowing_model_trains_whatever_it_was_loaded_in(weights_in, dtype, device):
    model = model_in({"bf16": torch.bfloat16, "fp16": torch.float16}[weights_in]).to(device)
    for name in ("up_proj", "down_proj"):
        getattr(model.model.layers[0].mlp, name).weight.data *= 2**11
    exact = fp32_gradients(model, BATCHES[:1])
    engine = AutoPrec(model, adamw(model), {"dtype": dtype})
    engine.backward(lambda: loss_of(model, BATCHES[0]))
    assert gradient_error(gradients(model), exact) < 0.02
    assert engine.step()
    # A card without bf16 runs fp16 in its place.
    falls_back = (weights_in, str(engine.plan.dtype)) == ("fp16", "bf16")
    assert {str(one.weight) for one in engine.plan.storage if "_proj" in one.name} == {
        "fp32" if falls_back else weights_in
    }
    assert bool(engine.plan.entries) == (str(engine.plan.dtype) == "fp16")


def test_a_module_in_fp32_computes_with_the_extra_bits():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(128, 128, bias=False)).bfloat16(), torch.eye(128)
    exact, start = copy.deepcopy(model).float(), model[0].weight.detach().float()
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), 1e-7), {"dtype": "bf16", "overrides": {"0": "fp32"}})
    seen = []
    for _ in range(3):
        engine.backward(lambda: model(inputs).sum())
        engine.step()
        seen.append(model(inputs).detach())
    assert (seen[2] - seen[0]).mean() == pytest.approx(-2e-7, rel=0.02)
    assert (model[0].weight != start).float().mean() < 0.05
    assert torch.allclose(seen[0], exact(inputs), atol=1e-3)


def test_the_peak_is_near_stocks_in_warm_up_and_in_later_checks():
    model, ids = llama(256, 4, 512, "cpu"), BATCHES[0]["input_ids"][:1]
    peaks = {}
    for name, method, rate, storage in (
        ("stock", "stock bf16", 1e-5, ""),
        ("auto", "autoprec", 1e-5, "auto"),
        ("16 extra bits", "autoprec", 1e-7, "auto"),
        ("fp32", "autoprec", 1e-5, "fp32"),
    ):
        training = Run(method, model, rate, storage=storage, verify_every=1)
        with PeakBytes(training.model.parameters()) as memory:
            for _ in range(2):
                training.backward(lambda model: model(input_ids=ids, labels=ids).loss)
                training.update()
        peaks[name] = memory.peak
    assert peaks["auto"] < 1.15 * peaks["stock"] < 0.6 * peaks["fp32"]
    assert peaks["16 extra bits"] < 1.01 * peaks["auto"]


def test_after_remove_the_model_and_the_optimizer_run_as_in_stock():
    model = model_in()
    optimizer = adamw(model)
    engine = AutoPrec(model, optimizer, {"dtype": "bf16"})
    steps(engine, model, BATCHES[:2])
    assert model.model.norm(torch.ones(1, 128, dtype=torch.bfloat16)).dtype is torch.bfloat16
    engine.remove()
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_load_state_dict_pre_hooks
    loss_of(model, BATCHES[2]).backward()
    optimizer.step()
    loss_of(model.float(), BATCHES[3]).backward()
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}


def test_another_word_for_storage_is_refused():
    with pytest.raises(AutoPrecError, match="storage is 'bf16'; use auto or fp32"):
        AutoPrec(model_in(), None, {"storage": "bf16"})


def sample_run(dtype, start=None, count=4):
    """That of the stored sample. Its gradient is the same in every step."""
    layer = torch.nn.Linear(128, 128, bias=False)
    layer.weight.data = torch.linspace(0.5, 1, 128 * 128).view(128, 128).bfloat16().to(dtype)
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-4, weight_decay=0)
    engine = AutoPrec(layer, optimizer, {"dtype": "bf16"})
    parts = {"model": layer, "optimizer": optimizer, "autoprec": engine}
    for key, state in (start or {}).items():
        parts[key].load_state_dict(state)
    for _ in range(count):
        engine.backward(lambda: layer(torch.ones(1, 128)).float().sum())
        assert engine.step()
    return {key: part.state_dict() for key, part in parts.items()}


def test_a_stored_checkpoint_with_extra_bits_resumes_whole():
    saved = torch.load(Path(__file__).parents[1] / "samples/v3/extra_bits.pt")
    resumed, whole = sample_run(torch.bfloat16, saved), sample_run(torch.bfloat16, count=8)
    assert torch.equal(resumed["model"]["weight"], whole["model"]["weight"])
    assert torch.equal(*(run["optimizer"]["state"][0][BITS_KEY] for run in (resumed, whole)))


def test_a_rising_learning_rate_raises_no_false_alarm(said):
    model = model_in()
    engine = AutoPrec(model, optimizer := adamw(model, 1e-5), {"dtype": "bf16"})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 30, 1))
    for step in range(66):
        engine.backward(lambda step=step: loss_of(model, cases.batch(step)))
        engine.step()
        scheduler.step()
    assert 0 < engine.plan.update_error < 0.05
    assert "set storage to fp32" not in said()

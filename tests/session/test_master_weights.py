"""Runs whose large weights were loaded in 16 bits, and stay so."""

import copy
import functools
import gc

import cases
import pytest
import torch
import transformers as tf
from conformance.front_ends import FRONT_ENDS, Job
from support import events, fp32_gradients, logged, loss_of, same_weights, trained, weights

from autoprec import AutoPrec, AutoPrecError, AutoPrecTrainer, Plan
from autoprec.core.plan import weight_storage
from autoprec.tools.reporting.history import read_run
from autoprec.tools.reporting.page import run_page
from autoprec.weights import bits, formats, proof
from autoprec.weights.saving import BITS_KEY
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
    engine = FRONT_ENDS[front_end].run(job)[0]
    saved = optimizer.state_dict()["state"].values()
    engine.remove()
    return model, [state[BITS_KEY].tolist() for state in saved if BITS_KEY in state]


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
    model, first = run(front_end, tmp_path / "whole", dtype, checkpoint_step=5)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert share_kept(stock_run(torch.bfloat16), stock_run(torch.float32)) < 0.05
    assert share_kept(model, stock_run(torch.float32)) == pytest.approx(1, abs=0.1)
    resumed, second = run(front_end, tmp_path / "rest", dtype, checkpoint_step=5, resume_from=tmp_path / "whole")
    assert same_weights(weights(resumed), weights(model))
    # The autocast loop has ended with `disable`.
    assert len(first) == len(list(model.parameters())) or front_end == "autocast loop"
    assert sorted(map(str, first)) == sorted(map(str, second))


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
    assert "step 2: Stock bf16 would have had sound gradients, but its bf16 weights would keep" in said()
    assert "180,608 weights stay in bf16, and the optimizer keeps more bits of each" in said()
    assert 0 < logged(trainer, "update_error")[0] < 0.1
    plan = Plan.load(tmp_path)
    assert 0 < plan.updates.kept < 0.2
    assert plan.update_error == events(tmp_path, "update")[-1]["error"]
    assert "Update error against fp32" in run_page(read_run(tmp_path))
    formats = {one.name: (str(one.weight), one.extra_bits, str(one.gradient), one.state) for one in plan.storage}
    assert formats["model.layers.0.mlp.up_proj.weight"] == ("bf16", 8, "bf16", "bf16")
    assert formats["model.norm.weight"] == ("bf16", 16, "bf16", "bf16")
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8", dtype=torch.bfloat16)
    assert same_weights(weights(saved), weights(trainer.model))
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


def test_without_room_the_run_says_that_it_rounds_stochastically(monkeypatch, said):
    monkeypatch.setattr(bits, "has_room", lambda device, size: False)
    model = model_in()
    engine = AutoPrec(model, adamw(model), {"dtype": "bf16"})
    steps(engine, model, BATCHES)
    assert share_kept(stock_run(torch.bfloat16), stock_run(torch.float32)) < 0.05
    assert share_kept(model, stock_run(torch.float32)) == pytest.approx(1, abs=0.1)
    assert {one.extra_bits for one in engine.plan.storage} == {0, 16}
    assert said().count("there is no room for a further byte for each of 163,840 weights") == 1
    assert "163,840 weights stay in bf16, and are rounded stochastically" in said()
    assert "set storage to fp32" not in said()


def test_an_update_that_fails_its_proof_touches_no_weight_and_the_run_upcasts(monkeypatch, said, device):
    monkeypatch.setattr(formats, "split", lambda values, high, low: high.fill_(torch.nan))
    monkeypatch.setattr(proof, "fault_of_eager_update", proof.fault_of_eager_update.__wrapped__)
    model = model_in().to(device)
    steps(AutoPrec(model, adamw(model), {"dtype": "bf16"}), model, BATCHES)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert share_kept(model, stock_run(torch.float32)) == pytest.approx(1, abs=0.05)
    assert f"the update of 16-bit weights has failed its test on {device}" in said()


def test_an_update_that_goes_wrong_is_reported(monkeypatch, said):
    model = model_in()
    engine = AutoPrec(model, adamw(model, 1e-5), {"dtype": "bf16"})
    monkeypatch.setattr(formats, "split", lambda values, high, low: high.copy_(values))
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


@pytest.mark.parametrize("overrides", [{}, {"*.mlp": "fp32", "*norm": "fp32", "lm_head": "fp32"}])
def test_the_saved_model_is_the_one_that_was_evaluated_and_has_fp32s_gain(overrides, tmp_path):
    def loss(model):
        with torch.no_grad():
            return float(loss_of(model, BATCHES[0]))

    gains, config = {}, {"dtype": "bf16", "overrides": overrides, "fuse": False}
    for method in ("fp32", "stock", "autoprec"):
        model = model_in(torch.float32 if method == "fp32" else torch.bfloat16)
        kind, extra = (AutoPrecTrainer, {"autoprec": config}) if method == "autoprec" else (tf.Trainer, {})
        settings = {**BF16, "bf16": method != "fp32", "learning_rate": 2e-6}
        trained(model, cases.rows(BATCHES[:1] * 12), tmp_path, kind, extra, **settings).save_model(tmp_path / method)
        saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / method, dtype="auto")
        assert saved.dtype is model.dtype
        gains[method] = loss(model_in(torch.float32)) - loss(copy.deepcopy(saved).float())
    assert gains["stock"] < 0.1 * gains["fp32"]
    assert gains["autoprec"] == pytest.approx(gains["fp32"], rel=0.08)
    # Under the same plan, since the arithmetic's own rounding would hide the weights'.
    AutoPrec(saved, None, config)
    assert torch.equal(*(one.eval()(BATCHES[0]["input_ids"]).logits.bfloat16() for one in (saved, model)))


def test_the_peak_is_near_stocks_in_warm_up_and_in_later_checks():
    model, ids = llama(256, 4, 512, "cpu"), BATCHES[0]["input_ids"][:1]
    peaks = {}
    for name, method, rate, storage in (
        ("stock", "stock bf16", 1e-5, ""),
        ("auto", "autoprec", 1e-5, "auto"),
        ("small updates", "autoprec", 1e-7, "auto"),
        ("fp32", "autoprec", 1e-5, "fp32"),
    ):
        training = Run(method, model, rate, storage=storage, verify_every=1)
        with PeakBytes(training.model.parameters()) as memory:
            for _ in range(2):
                training.backward(lambda model: model(input_ids=ids, labels=ids).loss)
                training.update()
        peaks[name] = memory.peak
    assert peaks["auto"] < 1.15 * peaks["stock"] < 0.6 * peaks["fp32"]
    assert peaks["small updates"] < 1.01 * peaks["auto"]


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


def test_a_dropped_run_may_be_collected_while_another_model_loads():
    def start():
        model = model_in()
        AutoPrec(model, torch.optim.AdamW(model.parameters()), {"dtype": "bf16"})

    def collect(*_):
        gc.collect()

    other, saved = model_in(), model_in(torch.float32).state_dict()
    other.register_load_state_dict_post_hook(collect)
    gc.disable()
    try:
        start()
        assert not other.load_state_dict(saved).missing_keys
    finally:
        gc.enable()

"""The drop-in Trainer: what stock does, and what stock gets wrong."""

import copy
import json
import math
import pickle

import cases
import pytest
import torch
import transformers as tf
from older_libraries import LOG_ROUNDING
from support import (
    arguments,
    events,
    in_fp32,
    logged,
    same_weights,
    trained,
    trainer_for,
    weights,
)

from autoprec import AutoPrecError, AutoPrecSeq2SeqTrainer, AutoPrecTrainer, Plan, with_autoprec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.instruments import HostSyncs
from benchmarks.stock import StockTrainer

CALM = [cases.batch(seed) for seed in range(8)]
UNFUSED = {"autoprec": {"fuse": False}}
DATA = cases.rows(CALM)
WITH_RARE = cases.rows([*CALM, cases.batch(9, rare=True), *CALM[:3]])
UNLABELLED = {**CALM[0], "labels": torch.full((4, 12), -100)}


def close(first, second, tolerance=0.01):
    return first == pytest.approx(second, rel=tolerance)


def test_trains_like_fp32_where_stock_logs_a_loss_of_zero(tmp_path, device):
    stock = trained(cases.mt5(), DATA, tmp_path / "stock", StockTrainer, device=device)
    assert set(logged(stock)) == {0.0}
    assert math.isnan(stock.evaluate()["eval_loss"])
    exact = in_fp32(cases.mt5(), DATA, tmp_path / "fp32", device=device)
    trainer = trained(cases.mt5(), DATA, tmp_path, device=device)
    assert close(logged(trainer), logged(exact))
    assert close(trainer.evaluate()["eval_loss"], exact.evaluate()["eval_loss"])
    assert set(logged(trainer, "skipped_steps")) == {0}
    assert Plan.load(tmp_path) == trainer.autoprec.plan
    assert [event["loss"] for event in events(tmp_path, "step")] == pytest.approx(
        logged(trainer), rel=1e-6, abs=LOG_ROUNDING
    )


@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 3}, {"max_grad_norm": 0.0}], ids=str)
@pytest.mark.parametrize("adapter", [False, True])
def test_without_fusions_a_healthy_model_matches_stock_bit_for_bit(settings, adapter, tmp_path):
    def model():
        base = cases.causal("gpt2")
        return cases.lora(base.half(), lora_dropout=0.1) if adapter else base

    trainer = trained(model(), DATA, tmp_path, extra=UNFUSED, train_sampling_strategy="random", **settings)
    stock_class = type("Stock", (StockTrainer,), {"initial_scale": trainer.autoprec.scaler.get_scale()})
    stock = trained(model(), DATA, tmp_path, stock_class, train_sampling_strategy="random", **settings)
    assert same_weights(weights(trainer.model), weights(stock.model))
    assert not same_weights(weights(trainer.model), weights(model()))
    assert logged(trainer) == logged(stock)


def test_without_fusions_a_healthy_bf16_run_matches_stock_bit_for_bit(tmp_path):
    with rehearsal("cpu", torch.bfloat16):
        kinds = ((AutoPrecTrainer, UNFUSED), (tf.Trainer, None))
        runs = [trained(cases.causal(), DATA, tmp_path, *kind, fp16=False, bf16=True) for kind in kinds]
    assert same_weights(*(weights(run.model) for run in runs))


def test_no_early_step_is_skipped(tmp_path, device):
    def model():
        steep = cases.causal()
        steep.lm_head.weight.data *= 50
        return steep

    stock = trained(model(), DATA, tmp_path, StockTrainer, device=device)
    assert not math.isfinite(logged(stock, "grad_norm")[0])
    assert logged(stock, "learning_rate")[1] < 1e-3, "the scheduler advanced over a skipped step"
    trainer = trained(model(), DATA, tmp_path, device=device)
    assert all(map(math.isfinite, logged(trainer, "grad_norm")))
    assert not events(tmp_path, "scale")


@pytest.mark.parametrize("accumulation", [1, 2, 5])
def test_is_replayed_within_an_accumulation_window(accumulation, tmp_path, device):
    settings = {"gradient_accumulation_steps": accumulation, "device": device, "learning_rate": 1e-4}
    stock = trained(cases.rare_overflow(), WITH_RARE, tmp_path, StockTrainer, **settings)
    assert not all(map(math.isfinite, logged(stock, "grad_norm")))
    exact = in_fp32(cases.rare_overflow(), WITH_RARE, tmp_path, **settings)
    trainer = trained(cases.rare_overflow(), WITH_RARE, tmp_path, extra={"autoprec": {"warmup_steps": 1}}, **settings)
    assert close(logged(trainer), logged(exact), 0.001)
    assert close(logged(trainer, "grad_norm"), logged(exact, "grad_norm"), 0.02)
    assert logged(trainer, "plan_changes")[-1] == len(events(tmp_path, "plan_change")) == 1


def test_an_evaluation_batch_that_overflows_is_replayed(tmp_path, device):
    settings = {"device": device, "learning_rate": 1e-5, "logging_nan_inf_filter": False}
    exact = in_fp32(cases.rare_overflow(), DATA, tmp_path, **settings).evaluate(WITH_RARE)
    stock = trained(cases.rare_overflow(), DATA, tmp_path, StockTrainer, **settings).evaluate(WITH_RARE)
    found = trained(cases.rare_overflow(), DATA, tmp_path, **settings).evaluate(WITH_RARE)
    assert math.isnan(stock["eval_loss"])
    assert close(found["eval_loss"], exact["eval_loss"], 0.001)


@pytest.mark.parametrize("with_labels", [True, False])
@pytest.mark.parametrize("adapter", [False, True])
def test_generation_before_any_training_matches_fp32(adapter, with_labels, tmp_path):
    data = [{key: value for key, value in row.items() if with_labels or key != "labels"} for row in DATA[:4]]

    def predictions(kind, fp16):
        model = cases.lora(cases.mt5().half(), task_type="SEQ_2_SEQ_LM") if adapter else cases.mt5()
        args = arguments(tmp_path, tf.Seq2SeqTrainingArguments, fp16=fp16, predict_with_generate=True)
        trainer = kind(model=model if fp16 else model.float(), args=args)
        return trainer.predict(data, max_new_tokens=4).predictions.tolist()

    assert predictions(AutoPrecSeq2SeqTrainer, True) == predictions(tf.Seq2SeqTrainer, False)


def test_the_plan_holds_after_training_and_in_copies(tmp_path):
    trainer = trained(cases.lora(cases.gemma3().half(), task_type="CAUSAL_LM"), DATA, tmp_path)
    model, prompt = trainer.model.eval(), CALM[0]["input_ids"]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    found = model.generate(input_ids=prompt, max_new_tokens=3)
    logits = model(prompt).logits
    keys = list(model.state_dict())
    trainer.autoprec.remove()
    assert not any("forward" in vars(module) for module in model.modules())
    assert list(model.state_dict()) == keys
    assert not model(prompt).logits.isfinite().all()
    assert torch.equal(found, model.float().generate(input_ids=prompt, max_new_tokens=3))
    model.base_model.model.lm_head.weight.data.zero_()
    assert all(torch.equal(one(prompt).logits, logits) for one in copies)


def test_model_init_callbacks_and_an_iterable_dataset(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA)

    class Recorder(tf.TrainerCallback):
        def __init__(self):
            self.calls = []

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            self.calls.append(float(model.lm_head.weight.grad.norm()))

    def run(kind, fp16):
        recorder, args = (
            Recorder(),
            arguments(tmp_path, fp16=fp16, max_steps=4, train_sampling_strategy="random"),
        )
        trainer = kind(model_init=lambda: cases.mt5(), args=args, train_dataset=Stream(), callbacks=[recorder])
        trainer.train()
        trainer.train()
        return recorder.calls

    assert close(run(AutoPrecTrainer, True), run(tf.Trainer, False), 0.02)


def test_a_subclass_may_compute_its_own_loss(tmp_path):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten())

    below = with_autoprec(type("Mine", (tf.Trainer,), {"compute_loss": compute_loss}))
    above = type("Mine", (AutoPrecTrainer,), {"compute_loss": compute_loss})
    exact = trained(cases.rare_overflow(), WITH_RARE, tmp_path, below.__bases__[-1], fp16=False)
    for kind in (below, above):
        assert close(logged(trained(cases.rare_overflow(), WITH_RARE, tmp_path, kind)), logged(exact))


def test_a_training_step_that_calls_the_model_itself_is_guarded(tmp_path):
    class Mine(tf.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            self.accelerator.backward(loss)
            return loss.detach()

    exact = trained(cases.gemma3(), DATA, tmp_path, Mine, fp16=False)
    for kind in (
        with_autoprec(Mine),
        type("Above", (AutoPrecTrainer,), {"training_step": Mine.training_step}),
    ):
        assert close(logged(trained(cases.gemma3(), DATA, tmp_path, kind)), logged(exact))


def test_clipping_twice_and_a_short_last_window(tmp_path):
    def run(kind, **settings):
        class Clip(tf.TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
                norms.append(float(trainer.accelerator.clip_grad_norm_(model.parameters(), 10.0)))

        norms, extra = [], {"callbacks": [Clip()]}
        trainer = trainer_for(cases.causal(), DATA, tmp_path, kind, extra, gradient_accumulation_steps=3, **settings)
        trainer.train()
        return norms

    with pytest.raises(RuntimeError, match="already been called"):
        run(StockTrainer)
    assert close(run(AutoPrecTrainer), run(tf.Trainer, fp16=False))


def test_a_batch_without_labels_is_named_and_logged_as_nan(tmp_path, said):
    data = cases.rows([*CALM[:4], UNLABELLED, *CALM[4:]])
    assert logged(trained(cases.causal(), data, tmp_path, StockTrainer))[4] == 0.0
    trainer = trained(cases.causal(), data, tmp_path)
    losses, rates = logged(trainer), logged(trainer, "learning_rate")
    assert [math.isnan(loss) for loss in losses] == [index == 4 for index in range(9)]
    assert logged(trainer, "grad_norm")[4] == 0
    assert rates[3] > rates[4] > rates[5]
    mean = sum(losses[:4] + losses[5:]) / 8
    assert logged(trainer, "train_loss")[0] == pytest.approx(mean, rel=1e-5, abs=LOG_ROUNDING)
    assert len(set(logged(trainer, "loss_scale"))) == 1
    assert [event["step"] for event in events(tmp_path, "bad_batch")] == [5]
    assert all(word in said() for word in ("step 5", "labels", "max_length"))


def test_a_run_that_changed_nothing_does_not_end_normally(tmp_path):
    with pytest.raises(AutoPrecError, match=r"no step changed the weights.*-100"):
        trained(cases.causal(), cases.rows([UNLABELLED] * 2), tmp_path)
    assert events(tmp_path, "stop")


@pytest.mark.parametrize(("dtype", "further"), [("bf16", 1), ("fp16", 3)])
def test_a_steady_step_syncs_once_and_in_fp16_for_each_batch_and_leaves_no_hooks(dtype, further, tmp_path):
    counter, counts = HostSyncs(), []

    class Count(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            counts.append(counter.count)
            assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
            assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()

    def syncs(kind, **settings):
        with counter:
            trained(cases.causal(), DATA * 2, tmp_path, kind, {"callbacks": [Count()]}, **settings)
        return counts[-1] - counts[-2]

    settings = {"gradient_accumulation_steps": 2, "logging_steps": 100, "logging_nan_inf_filter": False}
    settings |= {"fp16": dtype == "fp16", "bf16": dtype == "bf16"}
    assert syncs(AutoPrecTrainer, **settings) == syncs(StockTrainer, **settings) + further


def test_a_saved_plan_takes_the_place_of_warm_up(tmp_path):
    first = trained(cases.mt5(), DATA, tmp_path / "first")
    model, calls = cases.mt5(), []
    model.register_forward_pre_hook(lambda *args: calls.append(1))
    second = trained(model, DATA, tmp_path, extra={"autoprec": {"plan": tmp_path / "first/autoprec_plan.json"}})
    assert len(calls) == len(CALM)
    assert close(logged(second), logged(first))
    assert json.loads((tmp_path / "autoprec_plan.json").read_text())["version"] == 2


def test_what_cannot_be_managed_is_left_to_a_stock_trainer(tmp_path, said):
    args = arguments(tmp_path)
    args.optim = "galore_adamw_layerwise"
    trainer = AutoPrecTrainer(model=cases.causal(), args=args)
    assert type(trainer.accelerator).__name__ == "Accelerator"
    assert said().count("as it is written, without autoprec") == 1


def test_with_autoprec_wants_a_trainer_class():
    assert with_autoprec(tf.Trainer) is with_autoprec(AutoPrecTrainer) is AutoPrecTrainer
    with pytest.raises(AutoPrecError, match="subclass of"):
        with_autoprec(torch.nn.Linear)


def test_a_run_that_has_raised_takes_no_later_model(tmp_path):
    class Interrupts(tf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            raise RuntimeError("interrupted")

    trainer = trainer_for(cases.causal(), cases.rows([cases.batch()]), tmp_path)
    trainer.add_callback(Interrupts())
    with pytest.raises(RuntimeError, match="interrupted"):
        trainer.train()
    with torch.no_grad():
        assert not cases.gemma3().half()(**cases.batch()).loss.isfinite()

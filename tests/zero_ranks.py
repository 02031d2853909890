"""DeepSpeed's ZeRO on two ranks, for test_distributed.py. Each scenario asserts on both."""

import contextlib
import copy
import math
import types
from unittest import mock

import cases
import pytest
import torch
import torch.distributed as dist
import transformers as tf
import trl
import zero
from accelerate import DeepSpeedPlugin
from accelerate.state import AcceleratorState
from datasets import Dataset
from loops import own_loss
from peft import LoraConfig, PeftModel, get_peft_model
from support import arguments, assert_like_fp32, events, fp32_gradients, logged, same_weights, trained, weights
from torch.nn.utils import parameters_to_vector
from two_ranks import CALM, WITH_RARE, assert_agree, main, mine

import autoprec
from autoprec import AutoPrecAccelerator, AutoPrecPlugin, AutoPrecSeq2SeqTrainer, AutoPrecTrainer
from autoprec.core import registry
from autoprec.core.journal import logger
from autoprec.core.wrapper import has_wrappers
from autoprec.frontends.pytorch import engine_over
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.session.session import sessions
from benchmarks.instruments import gradient_error


def arguments_for(folder, config, kind=tf.TrainingArguments, **changes):
    """Under ZeRO-3, `from_pretrained` partitions a model as it loads it from now on."""
    zero.reset()
    settings = {
        "deepspeed": config,
        "max_grad_norm": config["gradient_clipping"],
        "gradient_accumulation_steps": config["gradient_accumulation_steps"],
        "learning_rate": 1e-5,
        **{name: name in config for name in ("fp16", "bf16")},
    }
    return arguments(folder, kind, **{**settings, **changes})


def with_trainer(model, config, folder, batches, kind=AutoPrecTrainer, **changes):
    trainer = kind(model=model, args=arguments_for(folder, config, **changes), train_dataset=cases.rows(batches))
    trainer.train()
    zero.reset()
    return trainer


def with_accelerate(model, config, folder, batches, loss=own_loss, **settings):
    zero.reset()
    AcceleratorState._reset_state(True)
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    accelerator = AutoPrecAccelerator(
        deepspeed_plugin=plugin, project_dir=folder, autoprec_plugin=AutoPrecPlugin(settings)
    )
    engine, optimizer = accelerator.prepare(model, adamw(model))
    for batch in mine(batches):
        with accelerator.accumulate(engine):
            accelerator.backward(loss(engine, batch))
            accelerator.clip_grad_norm_(engine.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    zero.reset()
    return accelerator


def with_own_engine(model, config, folder, batches, load=False):
    """An unchanged script."""
    zero.reset()
    autoprec.enable()
    engine = zero.initialize(model, adamw(model), config)
    if load:
        engine.load_checkpoint(folder)
    for batch in mine(batches):
        engine.backward(own_loss(engine, batch))
        engine.step()
    engine.save_checkpoint(folder)
    found = engine_over(sessions()[0]) if sessions() else None
    autoprec.disable()
    assert not {"backward", "step", "save_checkpoint"} & vars(engine).keys()
    return types.SimpleNamespace(autoprec=found)


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5)


@contextlib.contextmanager
def errors_of(model, batches, per_step=2):
    """Gives the gradient error of each step, or infinity for one that is skipped."""
    exact, errors = copy.deepcopy(model).float(), []

    def note(weights, found):
        exact.load_state_dict(weights, strict=False)
        expected = fp32_gradients(exact, batches[len(errors) * per_step :][:per_step])
        errors.append(gradient_error(found, {name: one / per_step for name, one in expected.items()}))

    with zero.watching(model, note, lambda: errors.append(math.inf)):
        yield errors


def a_gemma_with_outliers_trains_in_fp16(folder, stage):
    with rehearsal("cpu", torch.float16):
        stock = with_trainer(cases.gemma3(), zero.settings(stage), folder, CALM[:8], tf.Trainer)
    assert stock.model_wrapped.skipped_steps == 4
    offload = {name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param")[: 1 + (stage == 3)]}
    for train, config in (
        (with_trainer, zero.settings(stage)),
        (with_accelerate, zero.settings(stage)),
        (with_own_engine, zero.settings(stage)),
        (with_trainer, zero.settings(stage, **offload)),
        (with_trainer, zero.settings(stage, autocast=True)),
    ):
        with errors_of(model := cases.gemma3(), CALM) as errors:
            run = train(model, config, folder, CALM[:12]).autoprec
        assert len(errors) == 6
        assert_like_fp32(errors, 0.01)
        assert run.plan.gradient_error < 0.01
        assert run.plan.estimate.share_16bit >= 0.9
        assert "norm" in run.plan.fused
        assert_agree(run.state_dict())


def healthy_models_need_no_entry(folder, stage):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4}
    for dtype, model in (
        ("fp16", cases.causal()),
        ("bf16", cases.causal()),
        ("fp16", cases.causal("mixtral", **experts)),
    ):
        with errors_of(model, CALM, 4) as errors:
            plan = with_trainer(model, zero.settings(stage, dtype, accumulation=2), folder, CALM[:16]).autoprec.plan
        assert_like_fp32(errors, 0.02)
        assert (len(errors), plan.entries, plan.dtype.value) == (4, (), dtype)
        assert plan.gradient_error < 0.02


def torch_autocast_clips_true_gradients(folder, stage):
    config = zero.settings(stage, autocast=True, clipping=1.0)
    exact = trained(cases.causal(), cases.rows(CALM[:4]), folder, tf.Trainer, fp16=False, learning_rate=1e-5)
    with rehearsal("cpu", torch.float16):
        stock = with_trainer(cases.causal(), config, folder, CALM[:4], tf.Trainer)
    assert logged(stock, "grad_norm")[0] > 1000 * logged(exact, "grad_norm")[0]
    found = with_trainer(cases.causal(), config, folder, CALM[:4])
    assert logged(found, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.01)


def a_model_that_bf16_cannot_hold_is_cured(folder, stage):
    batches = [cases.batch(seed, length=32) for seed in range(10)]
    for train, kind in ((with_trainer, tf.Trainer), (with_trainer, AutoPrecTrainer), (with_accelerate, None)):
        with errors_of(model := cases.hot_attention("qwen2"), batches) as errors:
            train(model, zero.settings(stage, "bf16"), folder, batches, **({"kind": kind} if kind else {}))
        assert min(errors) > 0.2 if kind is tf.Trainer else max(errors) < 0.1, errors


def an_adapter_trains_evaluates_generates_and_resumes(folder, stage):
    """With checkpointing and accumulation, and under ZeRO-3 with `zero.Init`."""
    if dist.get_rank() == 0:
        cases.mt5().half().save_pretrained(folder / "base")
    dist.barrier()

    def train(name, resume=None):
        settings = {"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True, "learning_rate": 1e-3}
        config = zero.settings(stage, accumulation=2, clipping=1.0)
        args = arguments_for(folder / name, config, tf.Seq2SeqTrainingArguments, predict_with_generate=True, **settings)
        model = tf.MT5ForConditionalGeneration.from_pretrained(folder / "base", dtype=torch.float16)
        assert hasattr(model.shared.weight, "ds_id") == (stage == 3)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q", "wi_1", "wo"]))
        trainer = AutoPrecSeq2SeqTrainer(model, args, train_dataset=cases.rows(CALM[:16]))
        trainer.train(resume)
        return trainer, zero.masters(model)

    _, ends = train("run")
    trainer, again = train("again", str(folder / "run/checkpoint-2"))
    assert same_weights(ends, again)
    dist.barrier()
    assert events(folder / "run", "verify")[0]["step"] == 1
    assert all(one["step"] > 2 for one in events(folder / "again", "verify"))
    assert logged(trainer, "skipped_steps")[-1] == 0
    results = trainer.predict(cases.rows(CALM[16:18]), max_new_tokens=4)
    trainer.save_model(folder / "saved")
    dist.barrier()
    zero.reset()
    assert (folder / "saved/autoprec_plan.json").exists()
    exact = PeftModel.from_pretrained(cases.mt5().half().float(), folder / "saved").eval()
    assert results.metrics["test_loss"] == pytest.approx(sum(exact(**one).loss.item() for one in CALM[16:18]) / 2, 1e-3)
    expected = exact.generate(input_ids=CALM[16]["input_ids"], max_new_tokens=4)
    assert results.predictions[:4, : expected.shape[1]].tolist() == expected.tolist()


def loops_resume_with_their_plan(folder, stage):
    config, whole, parted = zero.settings(stage), cases.rare_overflow(), cases.rare_overflow()
    with_own_engine(whole, config, folder / "whole", WITH_RARE)
    with_own_engine(cases.rare_overflow(), config, folder / "parted", WITH_RARE[:16])
    run = with_own_engine(parted, config, folder / "parted", WITH_RARE[16:], load=True).autoprec
    assert run.plan.entries
    assert same_weights(zero.masters(whole), zero.masters(parted))


def trl_trains_beside_a_reference_model(folder, stage):
    def train(name, config, data, extra=lambda: {}, **changes):
        zero.reset()
        model, extra, kind = cases.gemma3().half().float(), extra(), getattr(trl, f"{name}Trainer")
        settings = getattr(trl, f"{name}Config")
        if config:
            args, kind = arguments_for(folder, config, settings, **changes), autoprec.with_autoprec(kind)
        else:
            args = arguments(folder, settings, fp16=False, bf16=False, learning_rate=1e-5, max_grad_norm=0.0, **changes)
        trainer = kind(model=model, args=args, train_dataset=data, processing_class=cases.tokenizer(), **extra)
        trainer.train()
        zero.reset()
        return trainer

    texts = [" ".join(f"w{token}" for token in one["input_ids"][0].tolist()) for one in CALM for _ in range(2)][:24]
    pairs = Dataset.from_list([{"prompt": one[:11], "chosen": " w5 w6 w7", "rejected": one[23:]} for one in texts])
    for name, data, extra, changes in (
        ("SFT", Dataset.from_dict({"text": texts}), dict, {}),
        ("DPO", pairs, lambda: {"ref_model": cases.gemma3().half().float()}, {}),
        ("DPO", pairs, lambda: {"peft_config": LoraConfig(target_modules=["up_proj"])}, {}),
    ):
        found, exact = (train(name, config, data, extra, **changes) for config in (zero.settings(stage), None))
        assert logged(found) == pytest.approx(logged(exact), rel=0.01), (name, logged(found), logged(exact))
        assert logged(found, "skipped_steps")[-1] == 0
        assert (found.autoprec.plan.gradient_error or 1) < 0.05, name

    def reward(completions, **kwargs):
        return [float(len(one)) for one in completions]

    zero.reset()
    if dist.get_rank() == 0:
        cases.gemma3().half().save_pretrained(folder / "policy")
    dist.barrier()
    changes = {"num_generations": 4, "max_completion_length": 8, "beta": 0.04, "max_steps": 3}
    args = arguments_for(folder, zero.settings(stage), trl.GRPOConfig, **changes)
    prompts = Dataset.from_dict({"prompt": [one[:11] for one in texts]})
    trainer = autoprec.with_autoprec(trl.GRPOTrainer)(
        str(folder / "policy"), reward, args, prompts, processing_class=cases.tokenizer()
    )
    trainer.train()
    zero.reset()
    assert max(logged(trainer, "kl")) < 1e-3
    assert logged(trainer, "skipped_steps")[-1] == 0
    assert trainer.autoprec.plan.gradient_error < 0.05


def the_saved_bf16_weights_keep_small_updates(folder, stage):
    def moved(trainer, name):
        trainer.save_model(folder / name)
        dist.barrier()
        saved = tf.AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32)
        return parameters_to_vector(saved.parameters()).detach() - start

    def model():
        return cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16()

    start, config = parameters_to_vector(model().parameters()).detach().float(), zero.settings(stage, "bf16")
    settings = {"learning_rate": 1e-6, "lr_scheduler_type": "constant"}
    exact = trained(model().float(), cases.rows(CALM[:12]), folder, tf.Trainer, fp16=False, **settings)
    true = moved(exact, "fp32")
    stock, found = (
        float(moved(with_trainer(model(), config, folder, CALM[:12], kind, **settings), kind.__name__) @ true)
        / float(true.square().sum())
        for kind in (tf.Trainer, AutoPrecTrainer)
    )
    assert stock < 0.3
    assert found == pytest.approx(1, abs=0.08)


def measuring_holds_neither_the_model_nor_its_gradients(folder, stage):
    model, held = cases.causal(num_hidden_layers=8), []
    size = sum(weight.numel() for weight in model.parameters())

    def look(*args):
        if registry.is_measuring():
            gradients = sum(weight.grad.numel() for weight in model.parameters() if weight.grad is not None)
            held.append((sum(weight.numel() for weight in model.parameters()) / size, gradients / size))

    def in_both_directions(module, inputs, output):
        look()
        if output.requires_grad:
            output.register_hook(look)

    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(in_both_directions)
    assert with_trainer(model, zero.settings(stage), folder, CALM[:6]).autoprec.plan.gradient_error
    weights, gradients = map(max, zip(*held, strict=True))
    assert weights < 0.25 or stage < 3, max(held)
    assert gradients < 0.1


def one_rank_runs_out_of_memory_while_measuring(folder, stage):
    def full(*args):
        is_there = dist.get_rank() and registry.is_measuring() and torch.is_grad_enabled() != in_backward
        if is_there and next(failures, False):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def full_in_backward(module, inputs, output):
        if output.requires_grad:
            output.register_hook(full)

    for in_backward, times in ((False, 1), (True, 1), (False, 100)):
        model, failures = cases.causal(), iter([True] * times)
        with errors_of(model, CALM) as errors:
            model.model.layers[1].mlp.up_proj.register_forward_hook(full_in_backward if in_backward else full)
            run = with_trainer(model, zero.settings(stage), folder, CALM[:8]).autoprec
        assert_like_fp32(errors, 0.01)
        assert not dist.get_rank() or times > 1 or next(failures, None) is None
        assert (run.plan.gradient_error is not None) == (times == 1)
        assert_agree(run.state_dict())


def a_hook_that_a_replay_lacks_costs_one_step(folder, stage):
    def halving(model, batch):
        logits = model(**batch).logits
        logits.grad_fn.register_prehook(lambda gradients: (gradients[0] / 2,))
        return (
            torch.nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), batch["labels"][:, 1:].flatten())
            * 2
        )

    with errors_of(model := cases.causal(), CALM) as errors:
        run = with_accelerate(model, zero.settings(stage), folder, CALM[:10], halving).autoprec
    assert errors[0] == math.inf
    assert_like_fp32(errors[1:], 0.01)
    assert run.plan.unverified


def one_rank_meets_much_longer_inputs(folder, stage):
    batches = [*CALM[:9], cases.batch(length=200), CALM[9], cases.batch(1, length=200), *CALM[10:12]]
    for train in (with_trainer, with_accelerate):
        train(cases.causal(), zero.settings(stage), folder / train.__name__, batches)
        dist.barrier()
        assert [event["step"] for event in events(folder / train.__name__, "verify")][-1] == 6


def what_is_not_covered_is_left_alone(folder, stage):
    config = zero.settings(0) if stage > 1 else {**zero.settings(1, "bf16"), "data_types": {"grad_accum_dtype": "fp32"}}
    stock, found = cases.causal(), cases.causal()
    with rehearsal("cpu", torch.float16):
        with_trainer(stock, config, folder, CALM[:6], tf.Trainer)
        autoprec.enable()
        with mock.patch.object(logger, "warning") as warning:
            with_trainer(found, config, folder, CALM[:6], tf.Trainer)
        autoprec.disable()
    assert same_weights(weights(stock), weights(found))
    assert not any(map(has_wrappers, found.modules()))
    assert ["without autoprec" in call.args[0] for call in warning.call_args_list] == [True] * (not dist.get_rank()), (
        warning.call_args_list
    )


SCENARIOS = [
    a_gemma_with_outliers_trains_in_fp16,
    healthy_models_need_no_entry,
    torch_autocast_clips_true_gradients,
    a_model_that_bf16_cannot_hold_is_cured,
    an_adapter_trains_evaluates_generates_and_resumes,
    loops_resume_with_their_plan,
    trl_trains_beside_a_reference_model,
    the_saved_bf16_weights_keep_small_updates,
    measuring_holds_neither_the_model_nor_its_gradients,
    one_rank_runs_out_of_memory_while_measuring,
    a_hook_that_a_replay_lacks_costs_one_step,
    one_rank_meets_much_longer_inputs,
    what_is_not_covered_is_left_alone,
]

if __name__ == "__main__":
    main(SCENARIOS, lambda name: int(name[-1]), zero.reset)

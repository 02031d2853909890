"""Runs under torchrun for test_distributed.py. Each scenario asserts on both ranks."""

import gc
import logging
import math
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import backward_code
import cases
import pytest
import steps
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from conformance.front_ends import FRONT_ENDS, Job
from conformance.user_code import Script
from loops import errors, exact_steps, loop, outside_loss, own_loss, whole
from mechanisms import Positional, rows, squared_error
from support import arguments, assert_like_fp32, engine_for, events, fp32_gradients, logged, same_weights
from torch.distributed.fsdp import FSDPModule, fully_shard

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecError, AutoPrecPlugin, AutoPrecTrainer
from autoprec.core.hardware import Hardware
from autoprec.speedups import compiling
from benchmarks.instruments import gradient_error, gradients

CALM = [cases.batch(seed) for seed in range(20)]
# Ranks take turns, so rank 1 alone meets the rare token, after warm-up.
WITH_RARE = [*CALM[:13], cases.batch(99, rare=True), *CALM[14:]]
UNLABELLED = {**CALM[0], "labels": torch.full((4, 12), -100)}


def mine(batches):
    return batches[dist.get_rank() :: 2]


def assert_agree(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert values[0] == values[1]


def prepared(model, sharded, lr=0.0, **settings):
    AcceleratorState._reset_state(True)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
    )
    accelerator = AutoPrecAccelerator(
        mixed_precision="fp16", cpu=True, fsdp_plugin=plugin if sharded else None, **settings
    )
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr)
    model, optimizer = accelerator.prepare(model, optimizer)
    assert hasattr(model, "reshard") == sharded
    return accelerator, model, optimizer


def loop_with_an_overflow_on_one_rank(folder, sharded):
    for case, loss in (
        (cases.rare_overflow, outside_loss),
        (lambda: cases.lora(cases.gemma3().half()), own_loss),
    ):
        accelerator, model, optimizer = prepared(case(), sharded, gradient_accumulation_steps=2)
        steps = loop(accelerator, model, optimizer, mine(WITH_RARE), loss)
        assert_like_fp32(errors(steps, exact_steps(case(), WITH_RARE, 4, loss)))
        assert accelerator.autoprec.plan.entries
        assert_agree(accelerator.autoprec.state_dict())


def loop_with_a_bad_batch_on_one_rank(folder, sharded):
    def loss(model, batch):
        """Its gradients are NaN where there is no label."""
        return model(**batch).logits.mean() * math.nan if (batch["labels"] < 0).all() else own_loss(model, batch)

    batches = [*CALM[:3], UNLABELLED, *CALM[4:9], UNLABELLED, *CALM[10:12]]
    accelerator, model, optimizer = prepared(cases.causal(), sharded)
    found = errors(loop(accelerator, model, optimizer, mine(batches), loss), exact_steps(cases.causal(), CALM[:12], 2))
    assert [error == math.inf for error in found] == [False, True, False, False, True, False]
    assert_like_fp32([error for error in found if error < math.inf])
    assert_agree(accelerator.autoprec.state_dict())


def ranks_skip_and_compile_alike(folder, sharded):
    """Only rank 1 has padding, and then only its compiler fails."""
    batches = [cases.padded(seed) if seed % 2 else cases.batch(seed) for seed in range(8)]
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {}
    for breaks in (True, False):

        def compiler(graph, inputs, breaks=breaks):
            if breaks and dist.get_rank() == 1:
                raise OSError("no C++ compiler was found")
            return graph.forward

        AcceleratorState._reset_state(True)
        compiling._graphs_for.cache_clear()
        with mock.patch("torch._inductor.compile_fx.compile_fx", compiler):
            norms = []
            for config in ({"fuse": False}, {"compile": True}):
                args = arguments(folder, learning_rate=1e-3, **fsdp)
                trainer = AutoPrecTrainer(cases.causal(), args, train_dataset=cases.rows(batches), autoprec=config)
                trainer.train()
                norms.append(logged(trainer, "grad_norm"))
        assert norms[1] == pytest.approx(norms[0], rel=0.01)
        assert_agree(trainer.autoprec.plan.fusions)
        if not sharded or hasattr(FSDPModule, "reset_iter_state"):
            assert {"padding", "compiled"} & set(trainer.autoprec.plan.fused) == {
                "padding",
                *["compiled"] * (not breaks),
            }


def loop_resumes(folder, sharded):
    ends = []
    for resume in (False, True):
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, iteration=int(resume))
        accelerator, model, optimizer = prepared(cases.mt5(), sharded, lr=1e-3, project_config=project)
        if resume:
            accelerator.load_state()
        else:
            loop(accelerator, model, optimizer, mine(CALM[:8]))
            accelerator.save_state()
        loop(accelerator, model, optimizer, mine(CALM[8:12]))
        accelerator.save_state()
        if dist.get_rank() == 1:
            (folder / "checkpoints/checkpoint_1/random_states_1.pkl").write_bytes(b"")
        accelerator.wait_for_everyone()
        ends.append({name: whole(weight) for name, weight in model.named_parameters()})
    assert same_weights(*ends)


def trainer_recovers_and_resumes(folder, sharded):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}} if sharded else {}
    settings = {
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-5,
        "save_strategy": "steps",
        "save_steps": 2,
    }

    def train(kind, data, name, resume=None, **changes):
        args = arguments(folder / name, **{**settings, **changes})
        trainer = kind(model=cases.rare_overflow(), args=args, train_dataset=cases.rows(data))
        trainer.train(resume_from_checkpoint=resume)
        return trainer, {name: whole(weight) for name, weight in trainer.model.named_parameters()}

    exact, _ = train(tf.Trainer, WITH_RARE, "fp32", fp16=False)
    trainer, ends = train(AutoPrecTrainer, WITH_RARE, "run", **fsdp)
    assert hasattr(trainer.model, "reshard") == sharded
    assert logged(trainer) == pytest.approx(logged(exact), rel=1e-3)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.02)
    assert_agree(trainer.autoprec.state_dict())
    dist.barrier()
    assert [event["step"] for event in events(folder / "run", "plan_change")] == [4]
    assert math.isfinite(trainer.evaluate(cases.rows(WITH_RARE[10:16]))["eval_loss"])
    assert same_weights(ends, train(AutoPrecTrainer, WITH_RARE, "again", str(folder / "run/checkpoint-2"), **fsdp)[1])

    dist.barrier()
    if dist.get_rank() == 0:
        for listed in (folder / "run").glob("*/autoprec_files.json"):
            listed.unlink()
        cut = folder / "run/checkpoint-5" / ("optimizer_0/__1_0.distcp" if sharded else "rng_state_1.pth")
        cut.write_bytes(cut.read_bytes()[:-100])
        (folder / "run/checkpoint-4" / ("pytorch_model_fsdp_0/__0_0.distcp" if sharded else "rng_state_1.pth")).unlink()
    dist.barrier()
    assert same_weights(ends, train(AutoPrecTrainer, WITH_RARE, "run", True, **fsdp)[1])
    dist.barrier()
    assert sum("Resuming from checkpoint-2" in event["message"] for event in events(folder / "run", "resume")) == 2

    poisoned = [{"inputs_embeds": torch.randn(4, 12, 32) * 0.02, "labels": one["labels"]} for one in CALM[:8]]
    poisoned[5]["inputs_embeds"][0, 0, 0] = math.nan
    trainer, ends = train(AutoPrecTrainer, poisoned, "bad", **fsdp)
    assert all(weight.isfinite().all() for weight in ends.values())
    dist.barrier()
    assert ["'inputs_embeds'" in event["message"] for event in events(folder / "bad", "bad_batch")] == [True]


def plain_loop_accumulates_without_sync(folder, sharded):
    model = cases.rare_overflow()
    if sharded:
        for part in (*model.model.layers, model):
            fully_shard(part)
    wrapped = model if sharded else torch.nn.parallel.DistributedDataParallel(model)
    engine, batches = engine_for(wrapped), mine(WITH_RARE)
    for step, exact in enumerate(exact_steps(cases.rare_overflow(), WITH_RARE, 4)):
        with torch.enable_grad() if sharded else wrapped.no_sync():
            engine.backward(lambda step=step: own_loss(wrapped, batches[2 * step]) / 2)
        engine.backward(lambda step=step: own_loss(wrapped, batches[2 * step + 1]) / 2)
        assert gradient_error({name: whole(g) for name, g in gradients(model).items()}, exact) < 0.05
        assert engine.step(max_grad_norm=1.0)


def one_rank_evaluates_alone(folder, sharded):
    accelerator, model, optimizer = prepared(cases.rare_overflow(), sharded)
    loop(accelerator, model, optimizer, mine(CALM[:6]))
    with torch.no_grad():
        batch = WITH_RARE[13] if dist.get_rank() else CALM[0]
        assert own_loss(model, batch).isfinite()
    loop(accelerator, model, optimizer, mine(CALM[:2]))
    assert accelerator.autoprec.plan.entries
    assert_agree(accelerator.autoprec.plan)


def ranks_accumulate_unequal_numbers_of_batches(folder, sharded):
    """Rank 1 has two more in each step, and meets the rare token and a bad batch in them."""
    if sharded:
        return
    steps = [[CALM[:1], [CALM[1], special, CALM[2]]] for special in (*CALM[3:6], WITH_RARE[13], UNLABELLED, CALM[6])]
    accelerator, prepared_model, optimizer = prepared(cases.rare_overflow(), sharded)
    plain_model = torch.nn.parallel.DistributedDataParallel(cases.rare_overflow())
    engine = AutoPrec(plain_model, torch.optim.SGD(plain_model.parameters(), 0.0), {"dtype": "fp16"}, output_dir=folder)
    for step in steps:
        good = [batch for rank in step for batch in rank if batch is not UNLABELLED]
        exact = {name: g / 2 for name, g in fp32_gradients(cases.rare_overflow(), good).items()}
        for model in (plain_model, prepared_model):
            for batch in (own := step[dist.get_rank()]):
                with torch.enable_grad() if batch is own[-1] else model.no_sync():
                    if model is plain_model:
                        engine.backward(lambda batch=batch: own_loss(plain_model, batch))
                    else:
                        accelerator.backward(own_loss(model, batch))
            accelerator.unscale_gradients()
            assert gradient_error(gradients(model.module), exact) < 0.05
        assert engine.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_agree((engine.state_dict(), accelerator.autoprec.state_dict()))
    assert [event["step"] for event in events(folder, "bad_batch")] == [5]
    with pytest.raises(AutoPrecError, match=r"join\(\) is not supported"), plain_model.join():
        engine.backward(lambda: own_loss(plain_model, CALM[0]))


def later_checks_agree(folder, sharded):
    accelerator, model, optimizer = prepared(
        cases.causal(), sharded, autoprec_plugin=AutoPrecPlugin({"verify_every": 2})
    )
    assert_like_fp32(
        errors(loop(accelerator, model, optimizer, mine(CALM[:12])), exact_steps(cases.causal(), CALM[:12], 2))
    )
    assert accelerator.autoprec.state_dict()["progress"]["last_check"] == 4
    assert_agree(accelerator.autoprec.state_dict())


def one_rank_meets_a_much_longer_input(folder, sharded):
    for length in (12, 1024):
        assert (Script(Positional(), rows(length), squared_error, "bf16").stock_errors()[0] > 0.05) == (length > 12)
    batches, exact = rows(8, 8, 8, 1024, 8, 8), Positional()
    model = fully_shard(Positional()) if sharded else torch.nn.parallel.DistributedDataParallel(Positional())
    engine = engine_for(model, dtype="bf16", tolerance=0.05)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        engine.backward(lambda pair=pair: squared_error()(model, pair[dist.get_rank()]))
        assert_like_the_mean(model, exact, pair, squared_error())
        assert engine.step()
    assert engine.state_dict()["progress"]["last_check"] == 1
    assert_agree(engine.state_dict())


def one_rank_adds_a_hook_that_clamps_a_weights_gradient(folder, sharded):
    if sharded:
        return
    batches, exact, inner = rows(*[8] * 10), Positional(), Positional()
    engine = engine_for(model := torch.nn.parallel.DistributedDataParallel(inner))
    for step, pair in enumerate(zip(batches[::2], batches[1::2], strict=True)):
        if step == 3 and dist.get_rank():
            assert engine.scaler.get_scale() > 100
            inner.last.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        engine.backward(lambda pair=pair: squared_error()(model, pair[dist.get_rank()]))
        assert_like_the_mean(model, exact, pair, squared_error())
        assert engine.step()
    assert_agree(engine.state_dict())


def one_rank_adds_a_hook_where_no_scale_is_expected(folder, sharded):
    AcceleratorState._reset_state(True)
    with mock.patch.object(Hardware, "detect", return_value=Hardware("cuda", "a T4", True, False)):
        accelerator = AutoPrecAccelerator(mixed_precision="bf16", cpu=True)
    inner, exact, seen = backward_code.Routed(False), backward_code.Routed(False), []
    model, optimizer = accelerator.prepare(inner, torch.optim.SGD(inner.parameters(), 0.0))
    for step in range(4):
        if step == 2:
            assert accelerator.scaler.get_scale() > 1
            if dist.get_rank():
                backward_code.on_activation(inner, lambda gradient: seen.append(float(gradient.float().norm())))
        pair = backward_code.BATCHES[step : step + 2]
        accelerator.backward(backward_code.loss(model, pair[dist.get_rank()]))
        accelerator.unscale_gradients()
        if step != 2:
            assert_like_the_mean(inner, exact, pair, backward_code.loss)
        optimizer.step()
        # That steady step has gone without the scale that its plan needs.
        assert accelerator.optimizer_step_was_skipped == (step == 2)
        optimizer.zero_grad()
    assert max(seen, default=0.0) < backward_code.FAINT
    assert_agree(accelerator.autoprec.state_dict())


def assert_like_the_mean(model, exact, batches, loss):
    exact.zero_grad()
    (sum(loss(exact, batch) for batch in batches) / len(batches)).backward()
    found = [
        weight.grad.full_tensor() if isinstance(model, FSDPModule) else weight.grad for weight in model.parameters()
    ]
    assert gradient_error(dict(zip(gradients(exact), found, strict=True)), gradients(exact)) < 0.05


def one_rank_runs_out_of_memory_while_measuring(folder, sharded):
    def gathering_loss(model, batch):
        """As TRL's losses gather their metrics."""
        loss = own_loss(model, batch)
        dist.all_reduce(loss.detach().clone())
        return loss

    def full(*args):
        if dist.get_rank() and engine.plan.gradient_error is None and next(failures, False):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def full_in_backward(module, inputs, output):
        if output.requires_grad:
            output.register_hook(full)

    # Older versions of FSDP cannot go on after a pass that was cut short.
    if sharded and not hasattr(FSDPModule, "reset_iter_state"):
        return
    # The first forward pass only looks for helpers. The third is the leaner one, after which the run is unverified.
    for in_backward, times in ((False, 2), (True, 1), (False, 3)):
        model, failures = cases.causal(), iter([True] * times)
        norm = model.model.layers[1].input_layernorm
        norm.register_forward_hook(full_in_backward if in_backward else full)
        for part in (*model.model.layers, model) if sharded else ():
            fully_shard(part)
        wrapped = model if sharded else torch.nn.parallel.DistributedDataParallel(model)
        engine = engine_for(wrapped, warmup_steps=1)
        for batch, exact in zip(mine(CALM[:4]), exact_steps(cases.causal(), CALM[:4], 2), strict=True):
            engine.backward(lambda batch=batch, wrapped=wrapped: gathering_loss(wrapped, batch))
            assert gradient_error({name: whole(g) for name, g in gradients(model).items()}, exact) < 0.01
            assert engine.step()
        assert not dist.get_rank() or next(failures, None) is None
        assert (engine.plan.gradient_error is not None) == (times < 3)
        assert_agree(engine.state_dict())
        engine.remove()


def a_helper_and_loss_code_overflow_on_one_rank(folder, sharded):
    def loss(model, x, target):
        large = x.to(target.dtype)
        return steps.regression(model, x, target + (large * large).mean() / 1e6)

    # Rank 1 has the odd batches. Only the open loop's loss code has to show itself in warm-up.
    for inside, large in ((True, 7), (False, 7), (False, 1)):
        batches, chosen = steps.inputs(10, large=[large]), loss if inside or large == 1 else steps.regression
        step = steps.Step(steps.Encoder(gain=1e3).half(), batches, loss=chosen)
        assert step.stock_errors()[large] > 0.2
        if inside:
            model = fully_shard(step.model) if sharded else torch.nn.parallel.DistributedDataParallel(step.model)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
            engine = AutoPrec(model, optimizer, {"dtype": "fp16"})
        else:
            accelerator, model, optimizer = prepared(step.model, sharded)
            engine = accelerator.autoprec
        for x, *exact in zip(mine(batches), step.exact[::2], step.exact[1::2], strict=True):
            if inside:
                engine.backward(lambda x=x, step=step, model=model: step.whole(x, model))
            else:
                accelerator.backward(step.whole(x, model))
                accelerator.unscale_gradients()
            found = {name: whole(weight.grad) for name, weight in step.model.named_parameters()}
            assert gradient_error(found, {name: (exact[0][name] + exact[1][name]) / 2 for name in found}) < 0.01
            engine.step() if inside else (optimizer.step(), optimizer.zero_grad())
        assert any(name.startswith("@Encoder") for name in engine.plan.policies)
        assert_agree(engine.plan.policies)
        engine.remove()


def weights_in_bf16_train_on_both_ranks_and_resume(folder, sharded):
    from torch.distributed.checkpoint import load, save
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def begin(kind=torch.optim.AdamW):
        model = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16()
        if sharded:
            fully_shard(model.model.layers[0])
        model = fully_shard(model) if sharded else torch.nn.parallel.DistributedDataParallel(model)
        optimizer = kind(model.parameters(), 1e-6)
        return model, optimizer, AutoPrec(model, optimizer, {"dtype": "bf16"})

    def values(model):
        found = (weight.full_tensor() if sharded else weight for weight in model.parameters())
        return torch.cat([weight.detach().float().flatten() for weight in found])

    def train(model, engine, batches):
        for batch in mine(batches):
            engine.backward(lambda batch=batch: model(**batch).loss)
            assert engine.step()
        return values(model)

    exact = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16().float()
    start = torch.nn.utils.parameters_to_vector(exact.parameters()).detach()
    adamw = torch.optim.AdamW(exact.parameters(), 1e-6)
    for pair in zip(CALM[:12:2], CALM[1:12:2], strict=True):
        sum(exact(**batch).loss / 2 for batch in pair).backward()
        adamw.step()
        adamw.zero_grad()
    true = torch.nn.utils.parameters_to_vector(exact.parameters()).detach() - start
    model, optimizer, engine = begin()
    train(model, engine, CALM[:6])
    save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    state, end = engine.state_dict(), train(model, engine, CALM[6:12])
    assert max(model.parameters(), key=torch.numel).dtype is torch.bfloat16
    assert float((end - start) @ true / true.square().sum()) == pytest.approx(1, abs=0.08)
    assert_agree(end.tolist())
    model, optimizer, engine = begin()
    saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    engine.load_state_dict(state)
    assert torch.equal(train(model, engine, CALM[6:12]), end)
    if not sharded:
        # Rank 0 alone keeps a moment and a checkpoint in variables, and alone has no room for extra bits.
        for has_room in (True, dist.get_rank() > 0):
            model, optimizer, engine = begin()
            with mock.patch("autoprec.weights.bits.has_room", return_value=has_room):
                train(model, engine, CALM[:2])
            moment = next(iter(optimizer.state.values()))["exp_avg"]
            saved = (moment, optimizer.state_dict()) if dist.get_rank() == 0 else None
            assert_agree(train(model, engine, CALM[2:8]).tolist())
        for name in ("trainer", "accelerate", "autocast loop"):
            model = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16()
            optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
            job = Job(model, optimizer, CALM[:12], 1, [], {}, folder / name, asks_for="bf16")
            FRONT_ENDS[name].run(job)[0].remove()
            assert float((values(model) - start) @ true / true.square().sum()) == pytest.approx(1, abs=0.08), name
            assert_agree(values(model).tolist())
        # An optimizer that autoprec does not know, and one whose weights are upcast inside DDP.
        for kind in (torch.optim.ASGD, type("WithEval", (torch.optim.SGD,), {"eval": None})):
            model, _, engine = begin(kind)
            assert_agree(train(model, engine, CALM[:6]).tolist())
    # With no autocast, and so with no run.
    autoprec.enable()
    for has_room in (True, dist.get_rank() > 0):
        model = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1).bfloat16()
        model = fully_shard(model) if sharded else torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
        with mock.patch("autoprec.weights.bits.has_room", return_value=has_room):
            for batch in mine(CALM[:12]):
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert float((values(model) - start) @ true / true.square().sum()) == pytest.approx(1, abs=0.08)
        assert_agree(values(model).tolist())
    autoprec.disable()


SCENARIOS = [
    one_rank_runs_out_of_memory_while_measuring,
    loop_with_an_overflow_on_one_rank,
    loop_with_a_bad_batch_on_one_rank,
    ranks_skip_and_compile_alike,
    loop_resumes,
    trainer_recovers_and_resumes,
    plain_loop_accumulates_without_sync,
    one_rank_evaluates_alone,
    ranks_accumulate_unequal_numbers_of_batches,
    later_checks_agree,
    one_rank_meets_a_much_longer_input,
    one_rank_adds_a_hook_that_clamps_a_weights_gradient,
    one_rank_adds_a_hook_where_no_scale_is_expected,
    a_helper_and_loss_code_overflow_on_one_rank,
    weights_in_bf16_train_on_both_ranks_and_resume,
]


def main(scenarios, setting_for, reset=lambda: None):
    """The arguments are a folder, the backend, and the scenarios if not all."""
    gc.freeze()
    dist.init_process_group("gloo")
    root = Path(sys.argv[1])
    logging.getLogger("autoprec").addHandler(logging.FileHandler(root / f"rank{dist.get_rank()}.log"))
    logging.getLogger("autoprec").setLevel(logging.INFO)
    for scenario in [one for one in scenarios if one.__name__ in sys.argv[3:] or not sys.argv[3:]]:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        reset()
        try:
            scenario(root / scenario.__name__, setting_for(sys.argv[2]))
        except BaseException:
            # The other rank fails too, once this one has gone.
            with (root / f"{scenario.__name__}.failed").open("a") as file:
                traceback.print_exc(file=file)
            raise
        dist.barrier()
        (root / f"{scenario.__name__}.passed").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(SCENARIOS, "fsdp2".__eq__)

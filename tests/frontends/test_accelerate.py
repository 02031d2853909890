"""`AutoPrecAccelerator` in an ordinary loop."""

import copy
import math
import pickle
import types

import cases
import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from loops import errors, exact_steps, loop, outside_loss, own_loss
from support import assert_like_fp32, events, same_weights, stock_error, weights
from torch import nn

from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecError, AutoPrecPlugin, Plan

CALM = [cases.batch(seed) for seed in range(8)]
WITH_RARE = [*CALM, cases.batch(9, rare=True), CALM[0]]


def accelerator_for(device="cpu", config=None, **settings):
    plugin = AutoPrecPlugin(config)
    return AutoPrecAccelerator(mixed_precision="fp16", cpu=device == "cpu", autoprec_plugin=plugin, **settings)


def prepared(model, lr=0.0, **settings):
    accelerator = accelerator_for(**settings)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr, fused=True))


@pytest.mark.parametrize("loss", [own_loss, outside_loss])
@pytest.mark.parametrize("case", [cases.mt5, cases.tiny_stream, cases.rare_overflow, cases.deberta])
def test_neither_warm_up_nor_a_forward_overflow_loses_a_step(case, loss, device):
    assert stock_error(case(), WITH_RARE[8]) > 0.2
    steps = loop(*prepared(case(), device=device, gradient_accumulation_steps=2), WITH_RARE, loss)
    assert_like_fp32(errors(steps, exact_steps(case(), WITH_RARE, 2, loss)))


@pytest.mark.parametrize("factor", [1e6, 1e-10])
def test_the_first_scale_fits_a_loss_that_the_model_never_sees(factor):
    def loss(model, batch):
        return own_loss(model, batch) * factor

    steps = loop(*prepared(cases.causal()), CALM[:5], loss)
    assert_like_fp32(errors(steps, exact_steps(cases.causal(), CALM[:5], 1, loss)))


def test_a_backward_overflow_costs_one_step_and_the_scheduler_waits_for_a_bad_batch():
    accelerator, model, optimizer = prepared(cases.causal(), lr=1e-4)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    loop(accelerator, model, optimizer, CALM[:4], scheduler=scheduler)
    steps = loop(accelerator, model, optimizer, CALM[:4], lambda m, b: own_loss(m, b) * 1e6, scheduler)
    steps += loop(accelerator, model, optimizer, CALM[:1], lambda m, b: own_loss(m, b) * math.inf, scheduler)
    assert [step is None for step in steps] == [True, False, False, False, True]
    assert scheduler.get_last_lr() == [1e-4 / 2**7]
    assert accelerator.autoprec.plan.entries == ()


@pytest.mark.parametrize("loss", [own_loss, outside_loss])
@pytest.mark.parametrize("position", [0, 4])
def test_a_batch_without_labels_adds_nothing_and_leaves_the_scale_alone(loss, position, said):
    batches = [*CALM[:position], {**CALM[0], "labels": torch.full((4, 12), -100)}, *CALM[position:5]]
    accelerator, model, optimizer = prepared(cases.causal(), lr=1e-3)
    steps = loop(accelerator, model, optimizer, batches, loss)
    assert [not step["lm_head.weight"].any() for step in steps] == [index == position for index in range(6)]
    assert accelerator.scaler.get_scale() == accelerator.autoprec.plan.loss_scale
    assert "-100" in said()


def test_prepared_one_by_one_with_a_frozen_teacher(tmp_path):
    def distil(teacher):
        return lambda model, batch: (
            (model(batch["input_ids"]).logits - teacher(batch["input_ids"]).logits).square().mean()
        )

    accelerator, student = accelerator_for(project_dir=tmp_path), cases.causal()
    teacher = accelerator.prepare(cases.gemma3().half().requires_grad_(False))
    optimizer = accelerator.prepare(torch.optim.SGD(student.parameters(), 0.0))
    steps = loop(accelerator, accelerator.prepare(student), optimizer, CALM[:4], distil(teacher))
    assert_like_fp32(errors(steps, exact_steps(cases.causal(), CALM[:4], 1, distil(cases.gemma3().half().float()))))
    assert {weight.dtype for weight in teacher.parameters()} == {torch.float16}
    assert AutoPrec(cases.causal(), config={"plan": tmp_path}).plan == Plan.load(tmp_path)
    assert len(events(tmp_path, "step")) == 4


def test_two_models_and_optimizers_are_each_unscaled_once():
    def train(accelerator):
        torch.manual_seed(0)
        first, second = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
        second[0].weight.data *= 1e6
        parts = first, second, *(torch.optim.SGD(model.parameters(), 0.01) for model in (first, second))
        first, second, *optimizers = accelerator.prepare(*parts) if accelerator else parts
        for _ in range(5):
            loss = second(first(torch.randn(8, 4))).square().mean()
            accelerator.backward(loss) if accelerator else loss.backward()
            for model, optimizer in zip((first, second), optimizers, strict=True):
                (accelerator or nn.utils).clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return torch.cat([first.weight.flatten(), second[2].weight.flatten()])

    torch.testing.assert_close(train(accelerator_for()), train(None), rtol=0, atol=2e-4)


def test_clipping_after_every_batch_of_a_window_unscales_once():
    accelerator, model, optimizer = prepared(cases.causal(), gradient_accumulation_steps=2)

    def loss(model, batch):
        accelerator.clip_grad_norm_(model.parameters(), 1e30)
        with accelerator.autocast():
            return own_loss(model, batch)

    assert_like_fp32(errors(loop(accelerator, model, optimizer, CALM, loss), exact_steps(cases.causal(), CALM, 2)))


def test_save_state_and_load_state_resume_exactly(tmp_path):
    accelerator, model, optimizer = prepared(cases.mt5(dropout=0.1).half().train(), lr=1e-3)
    loop(accelerator, model, optimizer, CALM[:4])
    accelerator.save_state(tmp_path)
    loop(accelerator, model, optimizer, CALM[4:])
    again, other, other_optimizer = prepared(cases.mt5(dropout=0.1).half().train(), lr=1e-3)
    again.load_state(tmp_path)
    loop(again, other, other_optimizer, CALM[4:])
    assert same_weights(weights(model), weights(other))
    assert again.autoprec.state_dict() == accelerator.autoprec.state_dict()


def test_evaluation_and_generation_before_training_are_finite_and_copies_are_their_own():
    _, model, _ = prepared(cases.gemma3().eval())
    prompt, exact = CALM[0]["input_ids"], cases.gemma3().eval()
    assert torch.equal(model.generate(prompt, max_new_tokens=3), exact.generate(prompt, max_new_tokens=3))
    with torch.no_grad():
        loss = float(own_loss(model, CALM[0]))
        assert loss == pytest.approx(float(own_loss(exact, CALM[0])), rel=1e-3)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        model.lm_head.weight.fill_(math.nan)
        assert [float(own_loss(one, CALM[0])) for one in copies] == [loss, loss]


def test_the_audit_runs_here_too():
    accelerator, model, optimizer = prepared(cases.lora(cases.causal()).requires_grad_(False))
    with pytest.raises(AutoPrecError, match="nothing would be trained"):
        loop(accelerator, model, optimizer, CALM[:1])


def test_the_plugin_reads_the_file_that_the_environment_names(tmp_path, monkeypatch):
    (tmp_path / "autoprec.yaml").write_text("headroom: 8\n")
    monkeypatch.setenv("AUTOPREC_CONFIG", str(tmp_path / "autoprec.yaml"))
    assert AutoPrecPlugin().config.headroom == 8


@pytest.mark.parametrize("setup", ["DeepSpeed", "FSDP1"])
def test_a_setup_that_cannot_be_managed_gets_a_stock_accelerator(setup, monkeypatch, said):
    if setup == "DeepSpeed":
        monkeypatch.setattr(AutoPrecAccelerator, "distributed_type", DistributedType.DEEPSPEED)
        settings = {"zero_optimization": {"stage": 2}, "tensor_parallel": {"autotp_size": 2}}
        monkeypatch.setattr(AutoPrecAccelerator, "deepspeed_plugin", types.SimpleNamespace(deepspeed_config=settings))
    else:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False)
        monkeypatch.setattr(AcceleratorState, "fsdp_plugin", plugin, raising=False)
    accelerator = AutoPrecAccelerator(mixed_precision="no", cpu=True)
    assert (accelerator.scaler, accelerator.native_amp) == (None, False)
    assert said().count(f"as it is written, without autoprec: {setup}") == 1
    with pytest.raises(AutoPrecError, match="FSDP2 and ZeRO work"):
        _ = accelerator.autoprec

"""Verified plans: gradients that are finite and wrong."""

import cases
import pytest
import torch
from loops import errors, exact_steps, loop, outside_loss
from support import (
    assert_like_fp32,
    autoprec_errors,
    engine_for,
    fp32_gradients,
    logged,
    loss_of,
    same_weights,
    stock_error,
    stock_gradients,
    trained,
    weights,
)
from torch import nn

from autoprec import AutoPrecAccelerator, AutoPrecPlugin, Policy
from autoprec.precision.profiling.sketch import sketch
from benchmarks.estimate import T4, at_full_size
from benchmarks.instruments import gradient_error, gradients
from benchmarks.kernels import tracing

BATCHES = [cases.batch(seed) for seed in range(6)]


def sensitive(offset=100):
    """Keys share a large offset in one layer. The softmax cancels it, but only if their low bits survive."""
    model = cases.causal("gpt2", num_hidden_layers=6).eval()
    attention = model.transformer.h[2].attn
    attention.c_attn.weight.data[:, :32] *= 30
    attention.c_attn.weight.data[:, 32:] *= 5
    attention.c_proj.weight.data *= 30
    attention.c_attn.bias.data[32:64] = offset
    return model


@pytest.mark.parametrize(("dtype", "offset"), [("fp16", 500), pytest.param("bf16", 100, marks=pytest.mark.bf16)])
def test_the_search_widens_little_and_holds_on_later_batches(dtype, offset, device, said):
    model = sensitive(offset).to(device)
    assert 0.1 < stock_error(model, BATCHES[0], dtype=torch.float16 if dtype == "fp16" else torch.bfloat16) < 10
    found, engine = autoprec_errors(model, BATCHES, dtype=dtype)
    assert_like_fp32(found)
    assert engine.plan.policies["transformer.h.2.attn"] is Policy.CENTRED
    assert engine.plan.share_16bit > 0.85
    assert engine.plan.gradient_error == pytest.approx(sorted(found[:3])[1], rel=0.5)
    assert "Looking for the modules to widen" in said()


def test_where_attention_overflows_one_good_batch_is_not_trusted(device):
    def model_with(offset):
        model = sensitive(offset)
        model.transformer.h[5].attn.c_attn.bias.data[15] = 100_000
        return model.to(device)

    model, later = model_with(0), model_with(500)
    engine, found = engine_for(model), []
    # The second step stands for a batch that reaches the sensitive layer.
    for batch, source in zip(BATCHES, (model_with(0), later), strict=False):
        model.load_state_dict(source.state_dict())
        engine.backward(lambda batch=batch: loss_of(model, batch))
        found.append(gradient_error(gradients(model), fp32_gradients(source, [batch])))
        assert engine.step()
    assert stock_error(later, BATCHES[1]) > 0.1
    assert found[0] < 0.05 / 4
    assert_like_fp32(found)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_all_before_a_hard_maximum_runs_in_fp32(attention, device):
    model = cases.causal("gpt2", num_hidden_layers=3).eval().to(device)
    model.set_attn_implementation(attention)
    model.transformer.h[1].attn.c_attn.weight.data[:, :64] *= 1000
    assert max(stock_error(model, batch) for batch in BATCHES) > 0.1
    found, engine = autoprec_errors(model, BATCHES, warmup_steps=1)
    assert_like_fp32(found)
    assert engine.plan.policies["transformer.h.0.mlp.c_fc"] is Policy.FP32
    assert "transformer.h.2.mlp.c_fc" not in engine.plan.policies
    assert engine.plan.details.count("near ties") == 1


def test_no_tolerance_means_no_search():
    found, engine = autoprec_errors(sensitive(500), BATCHES[:1], tolerance=None)
    assert found[0] > 0.1
    assert (engine.plan.entries, engine.plan.gradient_error) == ((), None)


def test_the_search_works_where_the_loss_is_computed_outside_the_model():
    accelerator, model = AutoPrecAccelerator(mixed_precision="fp16", cpu=True), sensitive(500)
    steps = loop(
        accelerator,
        *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0)),
        BATCHES,
        outside_loss,
    )
    assert_like_fp32(errors(steps, exact_steps(sensitive(500), BATCHES, 1, outside_loss)))


# No remedy in bf16 reaches this on a healthy model, and plain fp16 does.
STRICT = {"dtype": "bf16", "tolerance": 0.002}


@pytest.mark.bf16
@pytest.mark.parametrize("frozen", [False, True], ids=["full", "bf16-lora"])
def test_a_bf16_run_that_needs_more_bits_everywhere_goes_over_to_fp16_and_says_so(frozen, device, said):
    model = (cases.lora(cases.causal().bfloat16()) if frozen else cases.causal()).to(device).train()
    exact = [fp32_gradients(model, [batch]) for batch in BATCHES[:3]]
    assert stock_error(model, BATCHES[0], dtype=torch.bfloat16) > STRICT["tolerance"]
    model.gradient_checkpointing_enable()
    found, engine = autoprec_errors(model, BATCHES[:3], exact, **STRICT)
    assert_like_fp32(found, STRICT["tolerance"])
    assert engine.plan.policies == {"*": Policy.FP16}
    assert engine.scaler.get_scale() == engine.plan.loss_scale > 1
    assert "The run goes on in fp16 with a loss scale" in said()


def test_in_fp16_such_a_run_keeps_no_second_copy_of_its_bf16_weights(monkeypatch):
    # The tracer has an autograd function, for which the run would give up its loss scale.
    monkeypatch.setattr("autoprec.precision.backward_code._note", lambda is_users: None)
    model = cases.lora(cases.causal(hidden_size=256).bfloat16(), target_modules=["q_proj"])
    engine = autoprec_errors(model, BATCHES[:1], warmup_steps=1, **STRICT)[1]
    with tracing(model.parameters()) as trace:
        engine.backward(lambda: loss_of(model, cases.batch(rows=1, length=2)))
    assert engine.plan.fast is Policy.FP16
    assert trace.saved_bytes < 0.2 * sum(weight.nbytes for weight in model.parameters())


def test_such_a_run_resumes_and_its_plan_is_reused_while_the_user_still_asks_for_bf16(tmp_path):
    def train(folder, config=STRICT, **changes):
        settings = {"fp16": False, "bf16": True, "save_strategy": "steps", "save_steps": 4, **changes}
        return trained(cases.causal(), cases.rows(BATCHES), tmp_path / folder, extra={"autoprec": config}, **settings)

    whole = train("whole")
    resumed = train("resumed", resume=str(tmp_path / "whole/checkpoint-4"))
    reused = train("reused", {"plan": tmp_path / "whole"})
    for trainer in (resumed, reused):
        assert trainer.autoprec.plan.fast is Policy.FP16
        assert trainer.autoprec.scaler.get_scale() == whole.autoprec.scaler.get_scale() > 1
    assert same_weights(weights(resumed.model), weights(whole.model))
    assert logged(reused) == pytest.approx(logged(whole), rel=1e-4)


def test_an_accelerate_loop_in_bf16_still_sees_true_gradients_in_fp16():
    model = cases.causal()
    accelerator = AutoPrecAccelerator(mixed_precision="bf16", cpu=True, autoprec_plugin=AutoPrecPlugin(STRICT))
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    accelerator.backward(loss_of(model, BATCHES[0]))
    assert accelerator.autoprec.plan.fast is Policy.FP16
    assert gradient_error(gradients(model), fp32_gradients(cases.causal(), BATCHES[:1])) < STRICT["tolerance"]


@pytest.mark.parametrize(
    ("lora", "overrides"), [(True, {}), (False, {"*.self_attn": "fp32"}), (False, {"*": "fp32"})], ids=str
)
def test_the_plans_cost_agrees_with_the_benchmarks_estimate(lora, overrides, said):
    model = cases.causal(hidden_size=512, intermediate_size=1024, num_hidden_layers=1)
    model = cases.lora(model.half()) if lora else model

    def seconds(step):
        def trace_of(rows, length):
            with tracing() as trace:
                step(cases.batch(rows=rows, length=length))
            return trace

        return T4.seconds(at_full_size(trace_of, 12))

    def step(batch):
        engine.backward(lambda: loss_of(model, batch))
        model.zero_grad()

    stock = seconds(lambda batch: stock_gradients(model, batch))
    engine = autoprec_errors(model, BATCHES[:1], warmup_steps=1, overrides=overrides)[1]
    assert engine.plan.estimate.cost == pytest.approx(seconds(step) / stock, rel=0.15)
    assert ("fp32 would be about as fast" in said()) == ("*" in overrides)


def test_a_tolerance_out_of_reach_is_said_and_the_search_is_bounded(said):
    model, calls = sensitive(500), []
    model.register_forward_pre_hook(lambda *args: calls.append(1))
    engine = engine_for(model, overrides={"*.attn": "fp16"}, tolerance=0.05)
    for batch in BATCHES[:3]:
        engine.backward(lambda batch=batch: loss_of(model, batch))
        assert engine.step()
    assert "could not reach the tolerance" in said()
    assert engine.plan.share_16bit == 1
    assert len(calls) <= 21


def test_the_sketch_measures_a_low_rank_error():
    weight = nn.Parameter(torch.zeros(768, 512))
    exact, error = torch.randn(768, 512), torch.outer(torch.randn(768), torch.randn(512)) * 0.03
    sketches = []
    for weight.grad in (exact, exact + error):
        sketches.append(sketch([weight], weight.device))
    measured = (sketches[1] - sketches[0]).norm() / sketches[0].norm()
    assert measured == pytest.approx(float(error.norm() / exact.norm()), rel=0.08)

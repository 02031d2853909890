"""Verified plans: gradients that are finite and wrong."""

import cases
import pytest
import torch
from loops import errors, exact_steps, loop, outside_loss
from support import assert_like_fp32, autoprec_errors, engine_for, fp32_gradients, loss_of, stock_error
from torch import nn

from autoprec import AutoPrecAccelerator, Policy
from autoprec.profiling.sketch import sketch
from benchmarks.instruments import gradient_error, gradients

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


@pytest.mark.parametrize(("dtype", "offset"), [("fp16", 500), ("bf16", 100)])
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
    for batch, weights in zip(BATCHES, (model_with(0), later), strict=False):
        model.load_state_dict(weights.state_dict())
        engine.backward(lambda batch=batch: loss_of(model, batch))
        found.append(gradient_error(gradients(model), fp32_gradients(weights, [batch])))
        assert engine.step()
    assert stock_error(later, BATCHES[1]) > 0.1
    assert found[0] < 0.05 / 4
    assert_like_fp32(found)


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


def test_in_a_bf16_run_fp16_is_the_cheaper_remedy():
    model = cases.causal()
    found, engine = autoprec_errors(model, BATCHES[:3], dtype="bf16", tolerance=0.003)
    assert stock_error(cases.causal(), BATCHES[0], dtype=torch.bfloat16) > 0.003
    assert_like_fp32(found, 0.003)
    assert engine.plan.share_16bit > 0.9


def test_a_tolerance_out_of_reach_is_said_and_the_search_is_bounded(said):
    model, calls = sensitive(500), []
    model.register_forward_pre_hook(lambda *args: calls.append(1))
    engine = engine_for(model, overrides={"*.attn": "fp16"})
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

"""The doctor's verdicts, on tiny models with planted faults."""

import copy

import cases
import pytest
import torch
from support import assert_like_fp32, autoprec_errors, stock_error
from torch import nn

from autoprec import AutoPrecError
from autoprec.tools.doctor.checkup import check_up
from autoprec.tools.reporting.findings import Verdict


def token_batches():
    ids = torch.randint(3, cases.RARE, (2, 2, 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": rows, "labels": rows} for rows in ids]


def examine(model, batches):
    return check_up(model, [lambda batch=batch: model(**batch)["loss"] for batch in batches], say=print)


class Chain(nn.Module):
    """Two layers with a norm between them, where the first one's largest output is `peak`."""

    def __init__(self, peak, between=None, loss_factor=1.0):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16, bias=False), nn.Linear(16, 4)
        self.between, self.loss_factor = between or nn.Identity(), loss_factor
        self.batches = [{"x": torch.randn(8, 16)} for _ in range(3)]
        self.first.weight.data *= peak / max(self.first(batch["x"]).abs().max() for batch in self.batches)

    def forward(self, x):
        hidden = nn.functional.layer_norm(self.between(self.first(x)).float(), (16,))
        return {"loss": self.last(hidden).float().square().mean() * self.loss_factor}


def test_a_healthy_model_is_ok_and_needs_no_plan():
    model = Chain(peak=3)
    for finding in examine(model, model.batches):
        assert (finding.verdict, finding.guilty, finding.advice) == (Verdict.OK, (), None)
        assert 0 < finding.error == finding.plan.gradient_error


def test_an_overflow_names_its_layer_and_the_plan_fixes_a_real_run(tmp_path):
    model, batches = cases.mt5(), token_batches()
    fp16, _ = examine(model, batches)
    assert (fp16.verdict, fp16.error, fp16.fixed) == (Verdict.OVERFLOWS, None, True)
    assert fp16.guilty == ("encoder.block.0.layer.1.DenseReluDense.wo",)
    fp16.plan.save(tmp_path / "plan.json")
    errors, engine = autoprec_errors(model, batches, plan=tmp_path / "plan.json")
    assert_like_fp32(errors)
    assert engine.plan.policies == fp16.plan.policies


def test_a_module_that_only_receives_an_infinity_is_not_guilty():
    model = cases.lora(cases.gemma3()).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= 1e-3
    fp16 = examine(model, token_batches()[:1])[0]
    assert any(entry.cause == "underflow" and "layers.1" in entry.module for entry in fp16.plan.entries)
    assert fp16.guilty == ("base_model.model.model.layers.0.post_feedforward_layernorm",)


def test_a_value_near_the_limit_is_ok_with_a_remark():
    model = Chain(peak=30_000)
    fp16, _ = examine(model, model.batches)
    assert (fp16.verdict, fp16.guilty) == (Verdict.OK, ())
    assert "30,000 of fp16's 65,504" in fp16.advice


def test_an_overflow_that_the_model_clamps_still_counts():
    model = Chain(peak=100_000, between=nn.Hardtanh(-60_000, 60_000))
    fp16, bf16 = examine(model, model.batches)
    assert (fp16.verdict, fp16.guilty) == (Verdict.OVERFLOWS, ("first",))
    assert "hides it" in fp16.explanation
    assert bf16.verdict is Verdict.OK


@pytest.mark.parametrize("loss_factor", [1e-9, 1e6])
def test_gradients_that_a_loss_scale_can_fit_are_no_fault(loss_factor):
    model = Chain(peak=3, loss_factor=loss_factor)
    assert examine(model, model.batches)[0].verdict is Verdict.OK


def test_finite_but_wrong_gradients_are_inexact():
    model, batches = cases.causal("qwen2", "eager"), token_batches()
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data[15] = attention.k_proj.bias.data[15] = 100
    for layer in (attention.v_proj, attention.o_proj):
        layer.weight.data *= 10
    independent = sum(stock_error(model, batch) for batch in batches) / len(batches)
    for finding in examine(model, batches):
        assert (finding.verdict, finding.fixed) == (Verdict.INEXACT, True)
        assert any(name.startswith("model.layers.0.self_attn") for name in finding.guilty)
        if finding.dtype == "fp16":
            assert finding.error == pytest.approx(independent, rel=0.2)


def test_the_model_is_left_as_it_was():
    model = Chain(peak=100_000)
    untouched = copy.deepcopy(model)
    examine(model, model.batches)
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(model(**model.batches[0])["loss"], untouched(**model.batches[0])["loss"])


@pytest.mark.parametrize(("factor", "message"), [(float("nan"), "in fp32 too.*from `mul`"), (0.0, "gradient is zero")])
def test_a_model_with_no_usable_fp32_gradient_gets_no_verdict(factor, message):
    model = Chain(peak=3, loss_factor=factor)
    with pytest.raises(AutoPrecError, match=message):
        examine(model, model.batches)

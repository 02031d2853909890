"""The verdict on plain fp16 inference, and the pass that measures its ranges."""

import cases
import pytest
import torch
from torch import nn
from transformers.activations import NewGELUActivation

from autoprec.tools.inspection.inference import check_inference, measure_ranges
from autoprec.tools.inspection.unrounded import UnroundedPass
from autoprec.tools.reporting.findings import Verdict


class Around(nn.Module):
    """A layer whose output is `peak` at most, and a function of that."""

    def __init__(self, peak, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4, bias=False), function
        self.layer.weight.data = torch.eye(4) * peak / 8

    def forward(self, x):
        return {"logits": self.function(self.layer(x))}


def checked(peak, function, device="cpu"):
    batch = {"x": torch.tensor([[8.0, -4.0, 2.0, 1.0]], device=device)}
    return check_inference(Around(peak, function).to(device), [batch])


def normed(values):
    wide = values.float()
    return (wide * wide.square().mean().rsqrt()).to(values.dtype)


def test_a_peak_is_the_true_one_even_beyond_fp16(device):
    finding = checked(200_000, normed, device)
    assert (finding.verdict, finding.error, finding.guilty) == (Verdict.OVERFLOWS, None, ("layer",))
    assert finding.peak == 200_000


def test_only_values_that_are_held_in_fp16_count():
    assert checked(1000, normed).peak == 1000
    assert checked(1000, lambda x: x * x.square().mean().rsqrt()).peak == 1000**2


@pytest.mark.parametrize(
    "function",
    [
        NewGELUActivation(),
        lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(-1),
        lambda x: (x + (x < 0).to(x.dtype) * torch.finfo(x.dtype).min).softmax(-1),
        lambda x: x.clone().unsqueeze_(0).squeeze_(1),
    ],
)
def test_masks_and_overflows_that_saturate_do_no_harm(function):
    finding = checked(100, function)
    assert (finding.verdict, finding.advice) == (Verdict.OK, None)
    assert finding.peak <= 200


def test_cudas_softmax_into_fp32_is_followed():
    model = Around(100, lambda x: torch._softmax(x, -1, half_to_float=True) * 1e6)
    assert measure_ranges(model, [{"x": torch.tensor([[8.0, -4.0, 2.0, 1.0]])}]).peak == 100


def test_a_model_that_draws_at_random_gets_the_same_draws_in_both_formats():
    assert checked(100, lambda x: x * torch.rand(4).to(x.dtype)).verdict is Verdict.OK


def test_a_clamp_that_hides_an_overflow_does_not_hide_it_here():
    finding = checked(100_000, lambda x: normed(x.clamp(-64_504, 64_504) if x.dtype is torch.float16 else x))
    assert (finding.verdict, finding.peak) == (Verdict.OVERFLOWS, 100_000)
    assert 0.02 < finding.error < 1


def test_rounding_alone_can_be_unsafe_and_so_can_a_constant():
    assert checked(1, lambda x: x + 3000 - 3000).verdict is Verdict.INEXACT
    assert checked(1, lambda x: x.masked_fill(x < 0, -1e9).softmax(-1)).verdict is Verdict.OVERFLOWS


def test_the_pass_computes_fp32s_outputs_and_leaves_the_model_alone():
    model, ids = cases.mt5().eval(), cases.batch()["input_ids"]
    batch = {"input_ids": ids, "decoder_input_ids": ids}
    measuring, returned = UnroundedPass(model), []
    measuring.returned = returned.extend
    measuring.run(batch)
    torch.testing.assert_close(returned[0], model(**batch).logits)
    assert measure_ranges(model, [batch]).overflowing[0] == "encoder.block.0.layer.1.DenseReluDense.wo"
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())

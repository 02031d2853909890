"""The time that a plan shows: the meter's rules for each card, and their agreement with the benchmark's estimate."""

import cases
import pytest
import torch
import torch.nn.functional as F
from support import engine_for, loss_of, stock_gradients
from torch.utils.checkpoint import checkpoint

from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.planning.cost import A100, LAUNCH_SECONDS, SYNC_SECONDS, T4, Costs, card_of
from autoprec.precision.profiling.meter import Meter
from benchmarks import estimate
from benchmarks.kernels import tracing


@pytest.fixture(autouse=True)
def _older_efficient_kernel(monkeypatch):
    """The benchmark's estimate knows the kernels of torch 2.13."""
    monkeypatch.setattr("autoprec.precision.profiling.meter.EFFICIENT_TAKES_GROUPS", False)


def usage_of(run, card=T4, growth=1.0, weights=()):
    meter = Meter(Costs(card, {}, growth), weights)
    with rehearsal("cpu", torch.float16), meter.running():
        run()
    return meter.usage


def attention(key_heads=4, width=32, mask=None, dtype=torch.float16, rows=2, wrap=lambda call, *args: call(*args)):
    query, key, value = (
        torch.randn(rows, heads, 128, width, dtype=dtype, requires_grad=True) for heads in (4, key_heads, key_heads)
    )

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, mask, is_causal=mask is None, enable_gqa=True).sin()

    return lambda: torch.autograd.grad(wrap(attend, query, key, value).sum(), (query, key, value))


def benchmark_seconds(run_of, autoprec):
    """For 256 rows."""
    traces = {}
    for rows in (2, 3):
        run = run_of(rows)
        with rehearsal("cpu", torch.float16), tracing(autoprec=autoprec) as traces[rows]:
            run()
    return estimate.T4.seconds(estimate.extrapolated(traces, 256))


@pytest.mark.parametrize(
    "call",
    [{"key_heads": 2}, {"mask": torch.zeros(128, 128, dtype=torch.float16).T}, {"width": 36}],
    ids=["grouped", "strided-mask", "odd-width"],
)
def test_attention_takes_as_long_as_the_kernels_that_torch_would_launch_on_a_t4(call):
    usage = usage_of(attention(**call), growth=128)
    own, stock = (benchmark_seconds(lambda rows: attention(**call, rows=rows), flag) for flag in (True, False))
    assert (usage.seconds, usage.seconds + usage.spared_seconds) == pytest.approx((own, stock), rel=0.1)
    assert usage.flops_16bit == (0 if "width" in call else usage.flops)


@pytest.mark.parametrize(("card", "dtype"), [(A100, torch.float16), (T4, torch.bfloat16)], ids=["A100", "bf16"])
def test_grouped_queries_cost_stock_nothing_more_where_there_is_flash_attention(card, dtype):
    assert usage_of(attention(key_heads=2, dtype=dtype), card).spared_seconds == 0


def test_grouped_queries_cost_stock_nothing_more_where_the_efficient_kernel_takes_them(monkeypatch):
    older = usage_of(attention(key_heads=2), growth=128)
    monkeypatch.setattr("autoprec.precision.profiling.meter.EFFICIENT_TAKES_GROUPS", True)
    newer = usage_of(attention(key_heads=2), growth=128)
    assert older.spared_seconds > newer.spared_seconds == 0
    assert newer.seconds < older.seconds


def test_a_repeat_counts_once_whether_or_not_the_device_made_it(monkeypatch):
    run, fused = attention(key_heads=2), F.scaled_dot_product_attention
    assumed = usage_of(run, growth=128)

    def repeating(query, key, value, *args, **kwargs):
        return fused(query, key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", repeating)
    made = usage_of(run, growth=128)
    assert made.spared_seconds == assumed.spared_seconds > 0
    assert made.seconds == pytest.approx(assumed.seconds, rel=0.1)


def test_checkpointed_attention_counts_two_forward_passes_and_one_backward_pass():
    plain = usage_of(attention(width=36))
    again = usage_of(attention(width=36, wrap=lambda *args: checkpoint(*args, use_reentrant=False)))
    assert again.flops == pytest.approx(plain.flops * 4 / 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)], ids=str)
def test_a_grouped_product_is_one_kernel_only_for_bf16_on_two_generations(capability, dtype):
    left, right = torch.ones(32, 16, dtype=dtype), torch.ones(4, 16, 16, dtype=dtype)
    offsets = torch.tensor([8, 16, 24, 32], dtype=torch.int32)
    usage = usage_of(lambda: torch._grouped_mm(left, right, offs=offsets), card_of(capability))
    at_once = dtype is torch.bfloat16 and capability in ((9, 0), (10, 0))
    assert usage.seconds == pytest.approx(LAUNCH_SECONDS if at_once else SYNC_SECONDS + 4 * LAUNCH_SECONDS)


def test_the_host_waits_for_a_value_and_for_a_boolean_index():
    values, flags, positions = torch.ones(4), torch.ones(4, dtype=torch.bool), torch.arange(2)
    seconds = [usage_of(run).seconds for run in (values[0].item, lambda: values[flags], lambda: values[positions])]
    assert seconds == pytest.approx([SYNC_SECONDS + LAUNCH_SECONDS] * 2 + [LAUNCH_SECONDS])


@pytest.mark.parametrize(
    ("convolution", "shape", "groups", "positions"),
    [(F.conv1d, (8, 4, 3), 1, 6), (F.conv1d, (4, 1, 3), 4, 6), (F.conv_transpose1d, (4, 8, 3), 1, 8)],
    ids=["dense", "depthwise", "transposed"],
)
def test_each_weight_of_a_convolution_is_used_once_per_position_and_product(convolution, shape, groups, positions):
    inputs, weight = torch.ones(1, 4, 8, requires_grad=True), torch.ones(shape, requires_grad=True)
    usage = usage_of(lambda: convolution(inputs, weight, groups=groups).sum().backward())
    assert usage.flops == 3 * 2 * weight.numel() * positions


def test_a_batch_with_as_many_tokens_as_a_weight_has_rows_grows_like_any_other():
    weight = torch.randn(64, 64, requires_grad=True)

    def seconds(rows):
        inputs = torch.randn(rows, 16, 64)

        def run():
            torch.autograd.grad(F.linear(inputs.sin(), weight * 2).flatten(0, 1).sin().sum(), weight)

        return usage_of(run, growth=4096 / rows, weights=[weight]).seconds

    assert seconds(4) == pytest.approx(seconds(2), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"num_attention_heads": 4}), ("mixtral", {"num_local_experts": 4})],
    ids=["grouped-queries", "experts"],
)
def test_a_plan_that_is_faster_than_stock_agrees_with_the_benchmark(kind, changes):
    model = cases.causal(kind, hidden_size=128, intermediate_size=256, num_hidden_layers=1, **changes)

    def seconds(step, autoprec):
        def trace_of(rows, length):
            with tracing(autoprec=autoprec) as trace:
                step(cases.batch(rows=rows, length=length))
            return trace

        return estimate.T4.seconds(estimate.at_full_size(trace_of, 64))

    def step(batch):
        engine.backward(lambda: loss_of(model, batch))
        model.zero_grad()

    stock = seconds(lambda batch: stock_gradients(model, batch), False)
    engine = engine_for(model, warmup_steps=1)
    engine.backward(lambda: loss_of(model, cases.batch(rows=2, length=64)))
    engine.step()
    assert engine.plan.estimate.cost == pytest.approx(seconds(step, True) / stock, abs=0.05)
    assert engine.plan.estimate.cost < 0.95

"""The benchmark's estimate of a step's time on a GPU."""

import cases
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from autoprec.runtime.kernels import mm_fp32
from benchmarks.estimate import A100, T4, at_full_size, card_named, extrapolated
from benchmarks.kernels import Kernel, Trace, tracing


def test_a_kernel_costs_the_most_of_its_launch_its_bytes_and_its_flops():
    assert T4.seconds(Trace([Kernel("add", 8)])) == 5e-6
    assert T4.seconds(Trace([Kernel("add", 320e9), Kernel("mm", 8, 65e12, torch.float16)])) == pytest.approx(2)
    assert A100.seconds(Trace([Kernel("mm", 8, 19.5e12, torch.float32)])) == pytest.approx(1)


def test_a_card_is_known_by_a_whole_word_of_its_name():
    assert [card_named(name) for name in ("NVIDIA A100-SXM4-40GB", "Tesla T4", "NVIDIA T400")] == [A100, T4, None]


def test_views_are_free_and_a_broadcast_is_read_once():
    values, row = torch.ones(8, 4), torch.ones(4, dtype=torch.float16)
    with tracing() as trace:
        values.t().t() + row.expand(8, 4)
    assert trace.kernels == [Kernel("add", 128 + 8 + 128)]


OPERATIONS = {
    "linear": (F.linear, (5, 8), (6, 8)),
    "bmm": (torch.bmm, (3, 4, 5), (3, 5, 6)),
    "convolution": (F.conv2d, (2, 4, 6, 6), (8, 4, 3, 3)),
    "transposed convolution": (F.conv_transpose1d, (2, 4, 6), (4, 5, 3)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_flops_agree_with_torchs_counter(name):
    operation, *shapes = OPERATIONS[name]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        operation(*operands).sum().backward()
    with tracing() as trace:
        operation(*operands).sum().backward()
    assert sum(kernel.flops for kernel in trace.kernels) == counter.get_total_flops()


def test_a_product_counts_in_its_operands_dtype():
    left, right = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((32, 16), (4, 16, 16)))
    with tracing() as trace:
        torch._grouped_mm(left, right, offs=torch.empty(4, dtype=torch.int32, device="meta"))
        torch.mm(left.float(), right[0].float())
    assert [kernel.flops for kernel in trace.kernels if kernel.flops] == [2 * 32 * 16 * 16] * 2
    assert trace.share_in_16_bits == 0.5


def test_a_product_with_an_fp32_result_counts_as_16_bits(device):
    values = torch.ones(8, 8, dtype=torch.float16, device=device)
    with tracing() as trace:
        mm_fp32(values, values)
    assert trace.kernels == [Kernel("mm", 2 * 128 + 256, 2 * 8**3, torch.float16)]


def test_attention_is_one_kernel_each_way_unless_it_is_grouped_in_fp32(device):
    query, key, bias = (
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((1, 4, 32, 8), (1, 2, 32, 8), (1, 4, 32, 32))
    )
    exact = torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, bias).sum(), (query, bias))
    with tracing() as fused:
        found = torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, bias).sum(), (query, bias))
    torch.testing.assert_close(found, exact)
    assert [(k.name, k.flops / (4 * 32 * 32 * 8)) for k in fused.kernels if k.flops] == [
        ("attention", 4),
        ("attention_backward", 10),
    ]
    with tracing() as grouped:
        F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    assert [kernel.name for kernel in grouped.kernels if kernel.flops] == ["bmm", "bmm"]


@pytest.mark.parametrize(("rows", "length"), [(16, 8), (2, 128)])
def test_small_batches_give_the_trace_of_a_large_one(rows, length):
    model = cases.causal()

    def trace_of(rows, length):
        ids = cases.batch(rows=rows, length=length)["input_ids"]
        model.zero_grad()
        with tracing(model.parameters()) as trace:
            model(input_ids=ids, labels=ids).loss.backward()
        return trace

    def totals(trace):
        return [sum(k.bytes for k in trace.kernels), sum(k.flops for k in trace.kernels), trace.saved_bytes]

    assert totals(at_full_size(trace_of, length, rows * length)) == pytest.approx(totals(trace_of(rows, length)))


def test_passes_with_different_kernels_are_not_extrapolated():
    with pytest.raises(ValueError, match="differ in their add kernels"):
        extrapolated({2: Trace([Kernel("add", 1)]), 3: Trace()}, 8)

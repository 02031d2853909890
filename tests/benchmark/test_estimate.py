"""The benchmark's estimate of a step's time on a GPU."""

import cases
import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401
from torch.utils.flop_counter import FlopCounterMode

from autoprec.precision.regions.kernels import mm_fp32
from benchmarks.estimate import A100, H100, SYNC_SECONDS, T4, at_full_size, card_named, extrapolated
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


def test_fused_attention_is_one_kernel_each_way(device):
    query, bias = (torch.randn(1, 4, 32, width, device=device, requires_grad=True) for width in (8, 32))
    exact = torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, bias).sum(), (query, bias))
    with tracing() as fused:
        found = torch.autograd.grad(F.scaled_dot_product_attention(query, query, query, bias).sum(), (query, bias))
    torch.testing.assert_close(found, exact)
    assert [(k.name, k.flops / (4 * 32 * 32 * 8)) for k in fused.kernels if k.flops] == [
        ("attention", 4),
        ("attention_backward", 10),
    ]


def attention(dtype=torch.float16, key_heads=4, width=8, mask=None, autoprec=False):
    query, key = (torch.randn(2, heads, 64, width, dtype=dtype, requires_grad=True) for heads in (4, key_heads))
    with tracing(autoprec=autoprec) as trace:
        F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True).sum().backward()
    return trace


def products(card, trace):
    return [(kernel.name, kernel.dtype) for kernel in card.launched(trace).kernels if kernel.flops]


UNFUSED = [("bmm", torch.float32)] * 6
MASK = torch.zeros(64, 64, dtype=torch.float16)


@pytest.mark.parametrize(
    ("call", "stock_fuses_on", "copies_help"),
    [
        ({"mask": MASK}, (T4, A100), True),
        ({"key_heads": 2}, (A100,), True),
        ({"key_heads": 2, "dtype": torch.bfloat16}, (T4, A100), True),
        ({"key_heads": 2, "dtype": torch.float32}, (), True),
        ({"key_heads": 2, "mask": MASK == 0}, (), True),
        ({"mask": MASK.T}, (), True),
        ({"width": 12}, (A100,), False),
    ],
    ids=["mask", "grouped", "grouped-bf16", "grouped-fp32", "grouped-mask", "strided-mask", "odd-width"],
)
def test_attention_is_unfused_and_in_fp32_where_a_card_has_no_other_kernel(call, stock_fuses_on, copies_help):
    fused = [(name, call.get("dtype", torch.float16)) for name in ("attention", "attention_backward")]
    stock, own = attention(**call), attention(**call, autoprec=True)
    for card in (T4, A100):
        assert products(card, stock) == (fused if card in stock_fuses_on else UNFUSED)
        assert products(card, own) == (fused if card in stock_fuses_on or copies_help else UNFUSED)


def test_unfused_attention_keeps_its_scores_and_a_repeat_only_its_keys():
    stock, own = attention(key_heads=2), attention(key_heads=2, autoprec=True)
    least = A100.launched(stock).saved_bytes
    assert T4.launched(stock).saved_bytes > least + 4 * 2 * 4 * 64 * 64
    assert T4.launched(own).saved_bytes == least + 2 * 2 * 2 * 2 * 64 * 8
    assert (T4.launched(stock).share_in_16_bits, T4.launched(own).share_in_16_bits) == (0, 1)
    assert A100.seconds(own) == A100.seconds(stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_grouped_product_is_a_sync_and_a_loop_unless_it_is_bf16_on_an_h100(dtype):
    left, right = torch.ones(32, 16, dtype=dtype), torch.ones(4, 16, 16, dtype=dtype)
    offsets = torch.tensor([8, 16, 24, 32], dtype=torch.int32)
    with tracing() as trace:
        torch._grouped_mm(left, right, offs=offsets)
    loop = SYNC_SECONDS + 5 * 5e-6
    assert [card.seconds(trace) for card in (A100, H100)] == pytest.approx(
        [loop, 5e-6 if dtype is torch.bfloat16 else loop]
    )


def test_the_loop_of_transformers_is_a_loop_on_every_card():
    left, right = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((32, 16), (4, 16, 16)))
    offsets = torch.tensor([8, 16, 24, 32], dtype=torch.int32)
    with tracing() as trace:
        torch.ops.transformers.grouped_mm_fallback(left, right, offsets).sum().backward()
    assert [kernel.flops for kernel in H100.launched(trace).kernels if kernel.flops] == [2 * 8 * 16 * 16] * 12


def test_reading_values_on_the_host_is_a_sync(device):
    values, positions = torch.ones(4, device=device), torch.arange(2, device=device)
    with tracing() as trace:
        values[0].item(), values.tolist(), values[values > 0], values[positions]
    assert sum(kernel.syncs for kernel in trace.kernels) == 3


def test_reading_a_generators_state_is_no_sync():
    with tracing() as trace:
        torch.Generator().get_state().tolist()
    assert not any(kernel.syncs for kernel in trace.kernels)


@pytest.mark.parametrize(("rows", "length"), [(16, 8), (2, 128)])
def test_small_batches_give_the_trace_of_a_large_one(rows, length):
    model = cases.causal(num_key_value_heads=1)

    def trace_of(rows, length):
        ids = cases.batch(rows=rows, length=length)["input_ids"]
        model.zero_grad()
        with tracing(model.parameters()) as trace:
            with torch.autocast("cpu", torch.float16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        return trace

    def totals(trace):
        return [sum(k.bytes for k in trace.kernels), sum(k.flops for k in trace.kernels), trace.saved_bytes]

    found, real = at_full_size(trace_of, length, rows * length), trace_of(rows, length)
    for card in (T4, A100):
        assert totals(card.launched(found)) == pytest.approx(totals(card.launched(real)))


def test_passes_with_different_kernels_are_not_extrapolated():
    with pytest.raises(ValueError, match="differ in their add kernels"):
        extrapolated({2: Trace([Kernel("add", 1)]), 3: Trace()}, 8)

"""The simulated GPU behaves as a card does. The tests that are marked `gpu` check that on a real one too."""

import copy

import pytest
import torch
from support import python
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

import simulated_cuda
from benchmarks.instruments import LinearFlops
from benchmarks.kernels import tracing

pytestmark = pytest.mark.gpu
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def test_mixed_devices_raise_but_for_numbers_and_indices():
    values = torch.arange(3.0, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    assert (values * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4.0]


@pytest.mark.two_gpus
def test_two_gpus_do_not_mix_and_each_has_its_own_memory():
    before = torch.cuda.memory_allocated(0)
    second = torch.ones(1024, device="cuda:1")
    assert torch.cuda.memory_allocated(0) <= before
    assert copy.deepcopy(second).device == second.device
    with pytest.raises(RuntimeError, match="same device"):
        second + second.to("cuda:0")


@pytest.mark.two_gpus
def test_data_parallel_has_the_gradients_of_one_gpu():
    layer, rows = torch.nn.Linear(4, 2).cuda(), torch.randn(6, 4)
    found = torch.autograd.grad(torch.nn.DataParallel(layer)(rows).square().sum(), layer.weight)
    torch.testing.assert_close(found, torch.autograd.grad(layer(rows.cuda()).square().sum(), layer.weight))


def test_the_device_has_a_generator_of_its_own():
    ones, on_host, on_device = torch.ones(64, device="cuda"), torch.get_rng_state(), torch.cuda.get_rng_state()
    first = dropout(ones)
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(dropout(ones), first)
    torch.cuda.set_rng_state(on_device)
    torch.rand(4, device="cuda", generator=torch.Generator("cuda"))
    assert torch.equal(dropout(ones), first)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


@pytest.mark.simulated
def test_memory_runs_out_at_the_limit_and_comes_back():
    with simulated_cuda.limit_memory(torch.cuda.memory_allocated() + 6000):
        held = torch.ones(1000, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
        with simulated_cuda.limit_memory(None):
            assert (held + 1).sum() == 2000
        del held
        assert torch.ones(1000, device="cuda").sum() == 1000
    assert torch.ones(2000, device="cuda").sum() == 2000


@pytest.mark.simulated
def test_kernels_and_reads_are_counted_and_views_are_not():
    values = torch.ones(4, 4, device="cuda")
    launches, syncs = simulated_cuda.launches(), simulated_cuda.syncs()
    total = (values.T @ values).softmax(0).sum()
    assert (simulated_cuda.launches() - launches, simulated_cuda.syncs() - syncs) == (3, 0)
    assert total.item() == 4
    assert simulated_cuda.syncs() - syncs == 1


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_grouped_product_waits_for_its_offsets_but_in_bf16_on_an_h100(dtype):
    rows, experts = torch.ones(16, 8, dtype=dtype, device="cuda"), torch.ones(2, 8, 8, dtype=dtype, device="cuda")
    offsets = torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    before = simulated_cuda.syncs()
    result = torch._grouped_mm(rows, experts, offsets)
    assert simulated_cuda.syncs() - before == (dtype is FP16 or "H100" not in simulated_cuda.CARD.name)
    assert (result == 8).all()


@pytest.mark.simulated
def test_a_child_process_has_the_same_card():
    child = python("-c", "import torch; print(torch.cuda.get_device_name(), torch.ones(1).cuda().device)")
    assert child.stdout.strip() == f"{simulated_cuda.CARD.name} cuda:0"


def operands(dtype, key_heads):
    return [
        torch.randn(2, heads, 16, 8, dtype=dtype, device="cuda").requires_grad_() for heads in (4, *[key_heads] * 2)
    ]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "key_heads", "masked", "on_t4", "on_newer_cards"),
    [
        (FP16, 4, False, "efficient", "flash"),
        (FP16, 4, True, "efficient", "efficient"),
        (FP16, 2, False, "math", "flash"),
        (FP16, 2, True, "math", "math"),
        (BF16, 4, False, "math", "flash"),
        (FP32, 4, False, "efficient", "efficient"),
        (FP32, 2, False, "math", "math"),
    ],
)
def test_attention_takes_the_cards_kernel_as_torch_predicts(dtype, key_heads, masked, on_t4, on_newer_cards):
    expected = on_newer_cards if simulated_cuda.CARD.has_bf16 else on_t4
    arguments = *operands(dtype, key_heads), torch.ones(16, 16, device="cuda").bool().tril() if masked else None
    before = simulated_cuda.attention_kernels.copy()
    scaled_dot_product_attention(*arguments, enable_gqa=True)
    assert simulated_cuda.attention_kernels - before == {(expected, dtype): 1}
    params = SDPAParams(*arguments, 0.0, False, True)
    predicted = "flash" if can_use_flash_attention(params) else can_use_efficient_attention(params) and "efficient"
    assert (predicted or "math") == expected


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=lambda b: b.name)
def test_a_fused_kernel_agrees_with_the_math_one(backend):
    is_flash = backend == SDPBackend.FLASH_ATTENTION
    if is_flash and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash kernel")
    inputs, results = operands(FP16, 2 if is_flash else 4), []
    for kernel in (backend, SDPBackend.MATH):
        with sdpa_kernel(kernel):
            output = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("operator", [torch.addmm, torch.mm], ids=["addmm", "mm"])
def test_a_product_of_16_bit_operands_is_written_into_an_fp32_tensor(operator):
    left, total = torch.full((8, 8), 300.0, dtype=FP16, device="cuda"), torch.zeros(8, 8, device="cuda")
    operator(*[total] * (operator is torch.addmm), left, left, out_dtype=FP32, out=total)
    assert (total == 8 * 300**2).all()


def test_attention_is_the_devices_own_again_after_a_trace():
    with tracing() as trace:
        pass
    with LinearFlops():
        scaled_dot_product_attention(*operands(FP16, 4))
    assert trace.kernels == []


def test_a_shift_computes_in_the_dtype_of_its_output():
    found = {}
    for device in ("cpu", "cuda"):
        values, out = torch.tensor([0x1234], device=device), torch.empty(1, dtype=torch.int8, device=device)
        found[device] = int(torch.bitwise_right_shift(values, 8, out=out))
        assert int(out.copy_(values >> 8)) == 0x12
    assert found == {"cpu": 0x12, "cuda": 0}


def test_a_scalar_on_the_device_is_rounded_to_the_other_operands_16_bits():
    def product(device, factor_on):
        return (torch.full((2,), 0.25, dtype=FP16, device=device) * torch.tensor(2.0**16, device=factor_on))[0].item()

    assert [product("cpu", "cpu"), product("cuda", "cpu"), product("cuda", "cuda")] == [2**14, 2**14, torch.inf]

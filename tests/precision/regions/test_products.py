"""autoprec's own products: their accuracy, their cost in kernels, and their derivatives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from autoprec import Policy
from autoprec._compat.patching import patched
from autoprec.core.layers import linear_kind
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.regions import kernels
from autoprec.precision.regions.linear import linear
from benchmarks.instruments import PeakBytes
from benchmarks.kernels import tracing

OWN = [Policy.FP32_RESULT, Policy.RESCALED]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def error(found, exact):
    return float((found.detach().double() - exact.detach().double()).norm() / exact.detach().double().norm())


def under(policy, fast=Policy.FP16):
    return lambda layer, inputs: linear(layer, linear_kind(layer), inputs, policy, fast)


def in_fp32(layer, inputs):
    return layer(inputs)


def in_stock(layer, inputs, dtype=torch.float16):
    with rehearsal(inputs.device.type, dtype), torch.autocast(inputs.device.type, dtype):
        return layer(inputs)


def output_and_gradients(run, layer, inputs, seed):
    output = run(layer, inputs)
    return [output, *torch.autograd.grad(output, [inputs, *layer.parameters()], seed)]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(*[st.integers(-30, 30)] * 3)
def test_a_rescaled_product_has_fp16s_precision_at_any_magnitude(of_input, of_weight, of_gradient):
    layer = nn.Linear(48, 24, bias=False)
    layer.weight.data *= 2.0**of_weight
    inputs, seed = (torch.randn(3, 5, 48) * 2.0**of_input).requires_grad_(), torch.randn(3, 5, 24) * 2.0**of_gradient
    results = [output_and_gradients(run, layer, inputs, seed) for run in (under(Policy.RESCALED), in_fp32)]
    for found, exact in zip(*results, strict=True):
        assert 0 < error(found, exact) < 1e-3


@pytest.mark.parametrize("policy", OWN)
@pytest.mark.parametrize("make", [lambda: nn.Linear(48, 24), lambda: Conv1D(24, 48)], ids=["dense", "transposed"])
def test_a_result_beyond_fp16s_range_and_its_gradients_are_right(policy, make, device):
    layer, inputs = make().to(device), (torch.randn(15, 48, device=device) * 1e3).requires_grad_()
    layer.weight.data.normal_(std=100)
    layer.bias.data.normal_(std=1e5)
    seed = torch.randn(15, 24, device=device)
    assert not in_stock(layer, inputs).isfinite().all()
    results = [output_and_gradients(run, layer, inputs, seed) for run in (under(policy), in_fp32)]
    assert all(error(found, exact) < 1e-3 for found, exact in zip(*results, strict=True))


@pytest.mark.parametrize(("fast", "dtype"), [(Policy.FP16, torch.float16), (Policy.BF16, torch.bfloat16)])
def test_an_fp32_result_keeps_what_lies_under_a_large_offset(fast, dtype, device):
    layer, inputs = nn.Linear(48, 24).to(device), torch.randn(15, 48, device=device)
    layer.bias.data += 2000
    exact = layer(inputs) - 2000
    assert error(in_stock(layer, inputs, dtype).float() - 2000, exact) > 0.3
    assert error(under(Policy.FP32_RESULT, fast)(layer, inputs) - 2000, exact) < 0.01


@pytest.mark.parametrize("weights", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rescaled_layer_takes_few_kernels_and_multiplies_in_fp16(weights, dtype, device):
    layer = nn.Linear(48, 24).to(device, weights).requires_grad_(weights is torch.float32)
    inputs, seed = torch.randn(15, 48).to(device, dtype).requires_grad_(), torch.randn(15, 24, device=device)
    with tracing() as trace:
        output = under(Policy.RESCALED)(layer, inputs)
        torch.autograd.grad(output, [inputs, *(w for w in layer.parameters() if w.requires_grad)], seed)
    assert len(trace.kernels) <= 20
    assert {kernel.dtype for kernel in trace.kernels if kernel.flops} == {torch.float16}


@pytest.mark.parametrize("policy", OWN)
@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
def test_a_16_bit_weight_is_never_copied_to_fp32(policy, weights, device):
    layer = nn.Linear(512, 512).to(device, weights).requires_grad_(False)
    inputs = torch.randn(2, 512, device=device, requires_grad=True)
    with PeakBytes([layer.weight]) as memory:
        under(policy)(layer, inputs).sum().backward()
    assert memory.peak < (1.1 if weights is torch.float16 else 2.1) * layer.weight.nbytes


@pytest.mark.parametrize("policy", OWN)
def test_a_head_without_a_bias_returns_no_view_as_in_stock(policy):
    layer, inputs = nn.Linear(8, 4, bias=False), torch.randn(2, 3, 8)
    assert under(policy)(layer, inputs)._base is in_stock(layer, inputs)._base is None


@pytest.mark.parametrize("policy", OWN)
def test_zeros_and_an_empty_batch_go_through(policy):
    layer = nn.Linear(8, 4)
    for inputs in (torch.zeros(3, 8), torch.zeros(0, 8)):
        seed = torch.zeros(len(inputs), 4)
        results = [output_and_gradients(run, layer, inputs.requires_grad_(), seed) for run in (under(policy), in_fp32)]
        assert all(torch.equal(found, exact) for found, exact in zip(*results, strict=True))


@pytest.mark.parametrize("policy", OWN)
def test_second_derivatives_are_right(policy, device):
    first, second = nn.Linear(16, 16).to(device), nn.Linear(16, 4).to(device)
    inputs, weights = torch.randn(9, 16, device=device), [*first.parameters(), *second.parameters()]

    def gradients_of_a_penalty(run):
        loss = run(second, first(inputs).tanh()).square().mean()
        penalty = sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, weights, create_graph=True))
        return torch.autograd.grad(penalty, weights)

    for found, exact in zip(gradients_of_a_penalty(under(policy)), gradients_of_a_penalty(in_fp32), strict=True):
        assert error(found, exact) < 2e-3


@pytest.mark.parametrize("policy", OWN)
@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda function: torch.vmap(torch.func.grad(lambda row: function(row).square().sum())),
        lambda function: lambda inputs: torch.autograd.functional.jacobian(function, inputs, vectorize=True),
    ],
    ids=["vmap", "jacrev", "jacfwd", "per-sample", "batched-backward"],
)
def test_function_transforms_work(policy, transform):
    layer, inputs = nn.Linear(8, 4), torch.randn(5, 8)
    found, exact = (transform(lambda x, run=run: run(layer, x))(inputs) for run in (under(policy), in_fp32))
    assert error(found, exact) < 1e-3


@pytest.mark.parametrize("missing", ["has_fp32_results", "_adds_bias"])
def test_a_device_without_the_kernel_gives_the_same_result(missing, monkeypatch):
    left, right, bias = torch.randn(5, 8).half() * 300, torch.randn(8, 4).half() * 300, torch.randn(4)
    expected = kernels.mm_fp32(left, right, bias)
    monkeypatch.setattr(kernels, missing, lambda device, dtype: False)
    assert error(kernels.mm_fp32(left, right, bias), expected) < 1e-6


def test_the_device_has_the_kernel_even_where_sums_may_be_fp16(device):
    operand = torch.full((8, 8), 300.0, dtype=torch.float16, device=device)
    with patched(torch.backends.cuda.matmul, "allow_fp16_accumulation", True):
        assert kernels.has_fp32_results(operand.device, operand.dtype)
        assert (kernels.mm_fp32(operand, operand) == 720_000).all()
        assert torch.backends.cuda.matmul.allow_fp16_accumulation


def test_the_kernel_is_tried_again_after_memory_ran_out_at_the_first_try(device, monkeypatch):
    def mm(*operands, out_dtype=None):
        if out_dtype and next(failures, False):
            raise torch.OutOfMemoryError("CUDA out of memory")
        dtypes.append(operands[0].dtype)
        return stock(*operands, **({"out_dtype": out_dtype} if out_dtype else {}))

    stock, failures, dtypes = torch.mm, iter([True]), []
    operand = torch.full((8, 8), 300.0, dtype=torch.float16, device=device)
    monkeypatch.setattr(kernels, "_tried", {})
    monkeypatch.setattr(torch, "mm", mm)
    for expected in (torch.float32, torch.float16):
        dtypes.clear()
        assert (kernels.mm_fp32(operand, operand) == 720_000).all()
        assert dtypes[0] is expected

"""The CPU's rehearsal of CUDA."""

import functools
import json

import cases
import cuda_oracle
import pytest
import torch
import torch.nn.functional as F
from support import engine_for, loss_of, python

from autoprec._compat.patching import patched
from autoprec.core.tensors import HALVES, cast
from autoprec.precision.cpu_emulation import rehearsal as emulation
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.instruments import LinearFlops

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def test_the_rehearsal_follows_cudas_dtype_rules():
    oracle = python(cuda_oracle.__file__)
    assert oracle.returncode == 0, oracle.stderr
    with rehearsal("cpu", torch.float16):
        assert cuda_oracle.dtypes("cpu") == json.loads(oracle.stdout)


@pytest.mark.gpu
def test_the_rehearsal_follows_a_real_gpu():
    with rehearsal("cpu", torch.float16):
        assert cuda_oracle.dtypes("cpu") == cuda_oracle.dtypes("cuda")


def test_the_rehearsal_ends_with_autoprecs_step_even_on_ctrl_c(said):
    model = cases.causal()
    engine = engine_for(model, warmup_steps=0)
    with LinearFlops() as counter:
        engine.backward(lambda: loss_of(model, cases.batch()))

    def interrupt(*args):
        raise KeyboardInterrupt

    model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.backward(lambda: loss_of(model, cases.batch()))
    assert not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", torch.float16):
        assert torch.ones(2).half().exp().dtype is torch.float16
    assert counter.shares()["fp16"] == 1
    assert said().count("rehearsing true fp16") == 1


@pytest.mark.parametrize(("outer", "inner"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)])
def test_both_formats_can_be_rehearsed_at_once(outer, inner, monkeypatch):
    # Up to torch 2.11 this is the default: a second kernel for one operator raises.
    strict = functools.partialmethod(torch.library.Library.impl, allow_override=False)
    monkeypatch.setattr(torch.library.Library, "impl", strict)

    def norm(fast, dtype):
        with torch.autocast("cpu", fast):
            return F.layer_norm(torch.ones(2, dtype=dtype), (2,), torch.ones(2, dtype=fast)).dtype

    with rehearsal("cpu", outer), rehearsal("cpu", inner):
        assert norm(torch.float16, torch.float16) is torch.float32
        assert norm(torch.bfloat16, torch.bfloat16) is torch.bfloat16
        assert norm(torch.bfloat16, torch.float32) is torch.float32


@pytest.mark.parametrize(("rows", "is_widened"), [(2, False), (64, True)])
def test_a_cpu_without_bf16_widens_only_the_products_that_repay_it(rows, is_widened, monkeypatch):
    casts = []
    monkeypatch.setattr(emulation, "_slow_dtypes", lambda: HALVES)
    monkeypatch.setattr(emulation, "cast", lambda *args, **kwargs: casts.append(args) or cast(*args, **kwargs))
    left, right = torch.randn(rows, 300).bfloat16(), torch.randn(300, 64).bfloat16()
    with rehearsal("cpu", torch.bfloat16):
        product = left @ right
    assert bool(casts) is is_widened
    torch.testing.assert_close(product, (left.float() @ right.float()).bfloat16(), rtol=2**-7, atol=1e-4)


def test_a_malformed_bf16_product_raises_torchs_own_error(monkeypatch):
    monkeypatch.setattr(emulation, "_slow_dtypes", lambda: HALVES)
    with rehearsal("cpu", torch.bfloat16), pytest.raises(RuntimeError, match="must be a matrix"):
        torch.mm(torch.ones(2, 2).bfloat16(), torch.ones(2).bfloat16())


def test_fp16_products_sum_in_fp32_and_round_once():
    left, right = torch.randn(8, 300).half() * 100, torch.randn(300, 8).half() * 50
    with rehearsal("cpu", torch.float16):
        product = left @ right
    assert torch.equal(product, (left.float() @ right.float()).half())
    assert product.isinf().any()


def test_a_long_sum_into_few_outputs_rounds_its_parts_unless_that_is_turned_off():
    left, right = torch.full((2, 2048), 10.0).half(), torch.full((2048, 2), 10.0).half()
    right[1024:] *= -1
    with rehearsal("cpu", torch.float16):
        assert (left @ right).isnan().all()
        assert torch.equal(F.linear(left / 8, right.t(), torch.ones(2).half()), torch.ones(2, 2).half())
        with patched(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False):
            assert not (left @ right).any()


REFUSED = {
    "binary_cross_entropy": (lambda x: F.binary_cross_entropy(x.sigmoid(), x.sigmoid()), "unsafe to autocast"),
    "svd": (torch.linalg.svdvals, "Half"),
    "fft": (torch.fft.rfft, "powers of two"),
    "padded fft": (lambda x: torch.fft.fft(x, 12, 0), "powers of two"),
    "fft2": (torch.fft.fft2, "powers of two"),
}


@pytest.mark.parametrize(("operation", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cuda_refuses_in_fp16_is_refused(operation, message, device):
    values = torch.randn(4, 6, device=device)
    with rehearsal(device, torch.float16), torch.autocast(device, torch.float16):
        with pytest.raises(RuntimeError, match=message):
            operation(values.half())
        with torch.autocast(device, enabled=False):
            assert operation(values).isfinite().all()


def test_an_fft_in_fp16_has_gradients_and_can_overflow(device):
    values = torch.randn(3, 8, device=device, dtype=torch.float16, requires_grad=True)
    with rehearsal(device, torch.float16):
        with torch.autocast(device, torch.float16):
            again = torch.fft.irfft(torch.fft.rfft(values))
            assert torch.view_as_real(torch.fft.rfft(torch.full_like(values, 1e4))).isinf().any()
        again.sum().backward()
    assert torch.allclose(again, values, atol=0.01)
    assert torch.allclose(values.grad, torch.ones_like(values), atol=0.01)

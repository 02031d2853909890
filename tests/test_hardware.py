"""Which format a device gets, and the CPU's rehearsal of CUDA."""

import json

import cases
import cuda_oracle
import pytest
import torch
from support import engine_for, loss_of, python

from autoprec import Policy
from autoprec.hardware import Hardware
from autoprec.runtime.rehearsal import rehearsal
from benchmarks.instruments import LinearFlops


@pytest.fixture
def card(monkeypatch):
    def detect(name, capability):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return Hardware.detect(torch.device("cuda"))

    return detect


@pytest.mark.parametrize(
    ("capability", "automatic", "for_bf16"),
    [
        ((6, 0), "fp16", "fp16"),
        ((6, 1), "fp32", "fp16"),
        ((7, 0), "fp16", "fp16"),
        ((7, 5), "fp16", "fp16"),
        ((8, 0), "bf16", "bf16"),
    ],
)
def test_only_native_bf16_counts(capability, automatic, for_bf16, card):
    hardware = card("card", capability)
    assert hardware.fast_format("auto")[0] == automatic
    assert hardware.fast_format("bf16")[0] == for_bf16
    assert hardware.allows_bf16("auto") == hardware.allows_bf16(True) == (for_bf16 == "bf16")


def test_a_t4_never_gets_bf16_and_its_user_is_told_why(card, monkeypatch, said):
    t4 = card("Tesla T4", (7, 5))
    monkeypatch.setattr(Hardware, "detect", lambda device: t4)
    plan = engine_for(cases.causal(), dtype="bf16", allow_bf16=True, overrides={"lm_head": "bf16"}).plan
    assert (plan.dtype, plan.policies) == (Policy.FP16, {"lm_head": Policy.FP32})
    assert "Tesla T4 only emulates it, slowly. Using fp16." in said()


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


def test_fp16_products_sum_in_fp32_and_round_once():
    left, right = torch.randn(8, 300).half() * 100, torch.randn(300, 8).half() * 50
    with rehearsal("cpu", torch.float16):
        product = left @ right
    assert torch.equal(product, (left.float() @ right.float()).half())
    assert product.isinf().any()

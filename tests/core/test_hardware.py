"""Which format a device gets, and whether this torch can run on it."""

import types
from importlib import metadata

import cases
import pytest
import torch
from support import engine_for

from autoprec import AutoPrecError, Policy
from autoprec.core.hardware import Hardware

CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13_0 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def card(monkeypatch):
    def detect(name, capability, built_for=CUDA_12_6):
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
        return Hardware.detect(torch.device("cuda"))

    return detect


@pytest.mark.parametrize(
    ("name", "capability", "automatic"),
    [
        ("Tesla P100-PCIE-16GB", (6, 0), "fp32"),
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "fp32"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("Quadro T1000", (7, 5), "fp32"),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bf16"),
        ("NVIDIA L4", (8, 9), "bf16"),
    ],
)
def test_a_card_gets_its_fastest_format(name, capability, automatic, card):
    hardware = card(name, capability)
    assert hardware.fast_format("auto")[0] == automatic
    assert hardware.fast_format("bf16")[0] == ("bf16" if automatic == "bf16" else "fp16")
    assert hardware.allows_bf16("auto") == hardware.allows_bf16(True) == (automatic == "bf16")
    granted, note = hardware.fast_format("fp16")
    assert granted == "fp16"
    assert "fp32 is at least as fast" in note if automatic == "fp32" else note is None


@pytest.mark.parametrize(
    ("architecture", "automatic"),
    {
        "gfx803": "fp32",
        "gfx906:sramecc+:xnack-": "fp16",
        "gfx1030": "fp16",
        "gfx908": "bf16",
        "gfx90a:sramecc+:xnack-": "bf16",
        "gfx942": "bf16",
        "gfx1100": "bf16",
    }.items(),
)
def test_an_older_amd_card_does_not_get_bf16(architecture, automatic, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Radeon")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=architecture))
    assert Hardware.detect(torch.device("cuda")).fast_format("auto")[0] == automatic


@pytest.mark.parametrize(("chip", "automatic"), [("M1", "fp16"), ("M2 Max", "fp16"), ("M3 Pro", "bf16")])
def test_an_older_apple_chip_does_not_get_bf16(chip, automatic, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: f"Apple {chip}")
    assert Hardware.detect(torch.device("mps")).fast_format("auto")[0] == automatic


@pytest.mark.parametrize(
    ("capability", "built_for", "build"),
    [((7, 0), CUDA_13_0, "cu126"), ((6, 0), "sm_70 sm_75 sm_90a", "cu126"), ((12, 0), CUDA_12_6, "cu130")],
)
def test_a_torch_without_kernels_for_the_card_stops_with_the_command(capability, built_for, build, card, monkeypatch):
    def version(name):
        if name != "torchvision":
            raise metadata.PackageNotFoundError(name)
        return "0.26.0+cu128"

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu128")
    with pytest.raises(AutoPrecError, match="no kernels for this card") as caught:
        card("this card", capability, built_for)
    packages = f"torch==2.11.0+{build} torchvision==0.26.0+{build}"
    assert str(caught.value).endswith(f"pip install {packages} --index-url https://download.pytorch.org/whl/{build}")


@pytest.mark.parametrize(
    ("capability", "built_for"), [((12, 1), CUDA_13_0), ((12, 0), "sm_80 compute_90"), ((7, 0), "")]
)
def test_a_card_runs_code_of_its_generation_and_any_older_ptx(capability, built_for, card):
    assert card("this card", capability, built_for).native_fp16


def test_a_card_that_no_torch_supports_gets_no_command(card):
    with pytest.raises(AutoPrecError, match="No current build"):
        card("Tesla K80", (3, 7))


@pytest.mark.gpu
def test_a_real_card_is_accepted():
    assert Hardware.detect(torch.device("cuda")).name == torch.cuda.get_device_name()


def test_a_t4_never_gets_bf16_and_its_user_is_told_why(card, monkeypatch, said):
    t4 = card("Tesla T4", (7, 5))
    monkeypatch.setattr(Hardware, "detect", lambda device: t4)
    plan = engine_for(cases.causal(), dtype="bf16", allow_bf16=True, overrides={"lm_head": "bf16"}).plan
    assert (plan.dtype, plan.policies) == (Policy.FP16, {"lm_head": Policy.FP32})
    assert "Tesla T4 only emulates it, slowly. Using fp16." in said()

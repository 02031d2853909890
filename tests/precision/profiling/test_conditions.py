"""The reference is true fp32, however TF32 was turned on."""

import pytest
import torch
import torch.nn.functional as F

from autoprec.precision.profiling.conditions import true_fp32

backends, cudnn = torch.backends, torch.backends.cudnn
NEWER = (backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv)
OLDER = (torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32, lambda: cudnn.allow_tf32)
SETTINGS = {
    "defaults": lambda: None,
    "Trainer's tf32=True": lambda: setattr(backends, "fp32_precision", "tf32"),
    "Trainer's tf32=False": lambda: setattr(backends, "fp32_precision", "ieee"),
    "all of CUDA": lambda: setattr(cudnn, "fp32_precision", "tf32"),
    "products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older off, newer on": lambda: (setattr(cudnn, "allow_tf32", False), setattr(backends, "fp32_precision", "tf32")),
}


@pytest.fixture(params=SETTINGS.values(), ids=SETTINGS)
def _setting(request):
    request.param()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in NEWER:
        switch.fp32_precision = "none"
    cudnn.allow_tf32 = True


def switches():
    found = [switch.fp32_precision for switch in NEWER]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("contradicted")
    return found


@pytest.mark.usefixtures("_setting")
def test_true_fp32_turns_every_switch_off_and_back():
    before = switches()
    with true_fp32("cuda"):
        assert switches() == ["ieee"] * len(NEWER) + ["highest", False, False]
        # transformers' CTC models do this in their forward pass.
        with cudnn.flags(enabled=False):
            pass
        assert cudnn.conv.fp32_precision == "ieee"
    assert switches() == before


@pytest.mark.usefixtures("_setting")
def test_products_and_convolutions_keep_their_whole_mantissa(device):
    images, weight = torch.randn(8, 64, 16, 16, device=device), torch.randn(64, 64, 3, 3, device=device)
    for operation in (F.conv2d, lambda left, right: left.view(-1, 64) @ right.view(64, -1)):
        exact = operation(images.double(), weight.double())
        with true_fp32(device):
            assert (operation(images, weight) - exact).norm() < 2e-5 * exact.norm()

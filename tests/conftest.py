import contextlib
import functools
import gc
import logging
import os
from unittest import mock

# bitsandbytes asks the Hub for a kernel on import, and TRL sends telemetry.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DISABLE_TELEMETRY"] = "1"
os.environ.pop("AUTOPREC_CONFIG", None)
os.environ["AUTOPREC_STRICT"] = "1"

import pytest
import simulated_cuda
import torch
from accelerate.state import AcceleratorState, GradientState
from huggingface_hub import constants, hf_hub_download

# On a GPU, `from_pretrained` would fetch kernels from the Hub. It still resets each `forward`, as it does on a CPU.
if torch.cuda.is_available():
    os.environ["DISABLE_KERNEL_MAPPING"] = "1"

with mock.patch.object(constants, "HF_HUB_OFFLINE", True), contextlib.suppress(ModuleNotFoundError):
    import bitsandbytes  # noqa: F401

from older_libraries import forget_settings


def pytest_configure(config):
    # As hooks of this file, they would not see a folder whose own conftest.py cannot be imported.
    config.pluginmanager.import_plugin("missing_libraries")


@functools.cache
def hub_answers():
    try:
        hf_hub_download("google/flan-t5-small", "config.json")
    except Exception:
        return False
    return True


def has_bf16():
    return torch.cuda.is_bf16_supported(including_emulation=False)


def pytest_itemcollected(item):
    # So that `-m gpu` selects them.
    if item.get_closest_marker("simulated") or item.get_closest_marker("two_gpus"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("simulated") and not simulated_cuda.ACTIVE:
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("bf16") and item.get_closest_marker("gpu") and not has_bf16():
        pytest.skip("this card has no bf16, so autoprec would run fp16")
    if (needs := item.get_closest_marker("real_gpu")) and item.get_closest_marker("gpu") and simulated_cuda.ACTIVE:
        pytest.skip(f"the simulated GPU lacks {needs.args[0]}")
    if item.get_closest_marker("pretrained") and not os.environ.get("CI") and not hub_answers():
        pytest.skip("offline, and the model is not in the cache")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a case on the CPU, and again on a GPU where there is one."""
    return request.param


@pytest.fixture(autouse=True, scope="module")
def no_runs_of_other_files():
    """A run that a test has dropped goes on looking for models until it is collected, and files come in any order."""
    gc.collect()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    forget_settings()


@pytest.fixture(autouse=True)
def one_gpu(request, monkeypatch):
    """With two in sight, a stock Trainer would use both, and TRL would refuse to start."""
    if not request.node.get_closest_marker("two_gpus") and torch.cuda.device_count() > 1:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.fixture
def said(caplog):
    """What autoprec has told the user so far."""
    caplog.set_level(logging.INFO, logger="autoprec")
    # The summary's sentences are wrapped.
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "autoprec").replace("\n    ", " ")


def pytest_collection_finish():
    # Each Trainer run collects garbage, which takes a third of a second over all that the libraries import.
    gc.freeze()

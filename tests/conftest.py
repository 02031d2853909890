import contextlib
import functools
import gc
import importlib.util
import logging
import os
import re
import sys
from unittest import mock

# bitsandbytes asks the Hub for a kernel on import, and TRL sends telemetry.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DISABLE_TELEMETRY"] = "1"
os.environ["DISABLE_KERNEL_MAPPING"] = "1"
os.environ.pop("AUTOPREC_CONFIG", None)

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from huggingface_hub import constants, hf_hub_download

with mock.patch.object(constants, "HF_HUB_OFFLINE", True), contextlib.suppress(ModuleNotFoundError):
    import bitsandbytes  # noqa: F401

# A GPU host may have nothing but torch, transformers, accelerate, peft and pytest. CI must have everything.
OPTIONAL = """bitsandbytes trl datasets omegaconf hypothesis pyarrow pandas matplotlib PIL lightning diffusers
    sentencepiece"""
MISSING = [name for name in OPTIONAL.split() if not importlib.util.find_spec(name) and not os.environ.get("CI")]

if "hypothesis" in MISSING:
    # The other tests in a property test's file still run.
    sys.modules["hypothesis"] = sys.modules["hypothesis.strategies"] = mock.MagicMock(
        __spec__=importlib.util.spec_from_loader("hypothesis", None),
        given=lambda *args, **kwargs: pytest.mark.skip("needs hypothesis"),
        **dict.fromkeys(("settings", "example", "seed"), lambda *args, **kwargs: lambda test: test),
    )


def skipped_if_a_library_is_missing(report):
    for name in MISSING if report.failed else ():
        if re.search(rf"(ModuleNotFound|Import|PackageNotFound)Error.*\b{name}\b", report.longreprtext):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_a_library_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_a_library_is_missing((yield))


@functools.cache
def hub_answers():
    try:
        hf_hub_download("google/flan-t5-small", "config.json")
    except Exception:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("pretrained") and not os.environ.get("CI") and not hub_answers():
        pytest.skip("offline, and the model is not in the cache")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a case on the CPU, and again on a GPU where there is one."""
    return request.param


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture
def said(caplog):
    """What autoprec has told the user so far."""
    caplog.set_level(logging.INFO, logger="autoprec")
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "autoprec")


def pytest_collection_finish():
    # Each Trainer run collects garbage, which takes a third of a second over all that the libraries import.
    gc.freeze()

"""A pytest plugin that skips each test, file or folder that needs a library which this machine lacks."""

import importlib.util
import os
import re
import sys
from unittest import mock

import pytest

# A GPU host may have nothing but torch, transformers, accelerate, peft and pytest. CI must have everything.
OPTIONAL = """bitsandbytes trl datasets omegaconf hypothesis pyarrow pandas PIL lightning diffusers
    sentencepiece scipy openpyxl soundfile deepspeed"""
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

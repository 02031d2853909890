"""The time of each step, and peak memory."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import re
import time
from pathlib import Path
from typing import Any

import transformers as tf

from benchmarks.instruments import now
from benchmarks.jobs.definitions import FIRST_STEPS

_M_MMAP_THRESHOLD = -3


class StepTimes(tf.TrainerCallback):
    """Times each step from the end of the one before. Make it just before `train()`: the first step has the set-up."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self._last = _readings(tokens=0)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        readings = _readings(int(state.num_input_tokens_seen))
        self.steps.append({key: value - self._last[key] for key, value in readings.items()})
        self._last = readings


def _readings(tokens: int) -> dict[str, float]:
    wall, times = now(), os.times()
    # A compiler works in child processes.
    cpu = time.process_time() + times.children_user + times.children_system
    return {"wall": wall, "cpu": cpu, "system": times.system, "tokens": tokens}


class ResidentPeak(tf.TrainerCallback):
    """The peak of resident memory in the first steps, over its level when this was made. It then stops the run.

    By default glibc keeps freed blocks of up to 32 MiB, which adds a tenth to the peak. Made to return them at once,
    it slows a step by a quarter, so this needs a run whose times are not used.
    """

    available = platform.libc_ver()[0] == "glibc"

    def __init__(self) -> None:
        self.bytes = 0
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
        self._release()
        self._level = _status("RssAnon")

    def reset(self) -> None:
        """Forgets the peak so far, which loading has set."""
        self._release()
        Path("/proc/self/clear_refs").write_text("5")

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The pages of files are the libraries' code, which the first step brings in.
        self.bytes = _status("VmHWM") - _status("RssFile") - self._level
        if state.global_step >= FIRST_STEPS:
            control.should_training_stop = True

    def _release(self) -> None:
        gc.collect()
        self._libc.malloc_trim(0)


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

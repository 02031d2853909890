"""Timing work on a device."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterator

import torch


def has_clock(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and hasattr(torch.cuda.Event, "elapsed_time"))


def now(device: torch.device) -> float:
    """In seconds, once `device` has done all that it was given. A CPU's leaves out what other processes take."""
    if device.type == "cpu":
        return time.process_time()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """One full collection of garbage can take as long as a pass."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

"""`Stopwatch`: the real time and memory of a run's steady steps on a GPU. No decision depends on them."""

from __future__ import annotations

import statistics
import time
from collections import deque

import torch

from autoprec.core.plan.plan import Measured

# The run prints its figures after so many steady steps. Reading the peak is slow, so later only some steps do.
ANNOUNCED_AT, _THEN_EVERY = 5, 100


class Stopwatch:
    """Each step waits for the GPU once, so the host's clock between two steps needs no sync of its own."""

    def __init__(self, device: torch.device) -> None:
        self.steady_steps = 0
        self._device, self._last = device, 0.0
        self._seconds: deque[float] = deque(maxlen=_THEN_EVERY)

    def lap(self, steady: bool) -> Measured | None:
        """Call at the end of each step. Returns new figures, if it is time for them."""
        before, self._last = self._last, time.perf_counter()
        if not (before and steady and self._device.type == "cuda"):
            return None
        self._seconds.append(self._last - before)
        self.steady_steps += 1
        if self.steady_steps > ANNOUNCED_AT and self.steady_steps % _THEN_EVERY:
            return None
        card, peak = torch.cuda.get_device_name(self._device), torch.cuda.max_memory_allocated(self._device)
        return Measured(card, statistics.median(self._seconds), peak)

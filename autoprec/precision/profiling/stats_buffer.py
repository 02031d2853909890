"""Statistics that stay on the device until one transfer brings them all to the host."""

from __future__ import annotations

import functools
import math
import threading
from typing import NamedTuple

import numpy as np
import torch

from autoprec.core.plan.policy import FP16_MAX
from autoprec.core.plan.profile import Range

_SAMPLES = 512
# No activation is this negative unless a mask put it there.
_MASK = -1e8


class Extent(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        """The largest finite magnitude, mask constants aside."""
        masked = self.low <= _MASK or abs(self.low / FP16_MAX + 1) < 0.01
        ends = (self.high, 0.0 if masked else -self.low)
        return max((end for end in ends if 0 <= end < 1e38), default=0.0)


class StatsBuffer:
    """Each method that takes a tensor returns a ticket, which can be read after `fetch`."""

    def __init__(self) -> None:
        self._pending: list[torch.Tensor] = []
        self._size = 0
        self._lock = threading.Lock()
        self._values = np.empty(0)

    def add(self, *tensors: torch.Tensor) -> int:
        with self._lock:
            ticket = self._size
            self._pending += tensors
            self._size += sum(tensor.numel() for tensor in tensors)
        return ticket

    def add_extent(self, tensor: torch.Tensor) -> int:
        return self.add(*torch.aminmax(tensor.detach()))

    def add_range(self, tensor: torch.Tensor, sample_only: bool = False) -> int:
        tensor = tensor.detach()
        sample = torch.take(tensor, _positions(tensor.numel(), tensor.device))
        whole = sample.float() if sample_only else tensor
        # A sample would miss the few large values that carry most of a sparse gradient.
        rms = torch.linalg.vector_norm(whole) / math.sqrt(whole.numel())
        return self.add(*torch.aminmax(whole), rms, sample)

    def fetch(self) -> None:
        if self._pending:
            device = next((t.device for t in self._pending if t.device.type != "cpu"), torch.device("cpu"))
            values = torch.cat([tensor.reshape(-1).to(device, torch.float32) for tensor in self._pending])
            self._values = values.cpu().numpy()
            self._pending = []

    def value(self, ticket: int) -> float:
        return float(self._values[ticket])

    def extent(self, ticket: int) -> Extent:
        return Extent(self.value(ticket), self.value(ticket + 1))

    def range(self, ticket: int) -> Range:
        sample = self._values[ticket + 3 : ticket + 3 + _SAMPLES]
        exponents = np.frexp(sample[np.isfinite(sample) & (sample != 0) & (sample > _MASK)])[1] - 1
        bins, counts = np.unique(exponents, return_counts=True)
        peak, rms = self.extent(ticket).peak, self.value(ticket + 2)
        histogram = dict(zip(bins.tolist(), counts.tolist(), strict=True))
        return Range(peak, rms if math.isfinite(rms) else peak, histogram, _SAMPLES)


@functools.lru_cache(maxsize=64)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    # A large prime stride spreads the sample over rows and columns, and draws on no random generator.
    return torch.arange(_SAMPLES, device=device) * 2654435761 % size

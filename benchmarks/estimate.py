"""An estimate of a pass's time on a GPU, from launches, bytes and FLOPs. It shares nothing with autoprec's planner."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping

import torch

from benchmarks.kernels import Kernel, Trace

TOKENS = 4096
LAUNCH_SECONDS = 5e-6


@dataclasses.dataclass(frozen=True)
class Card:
    """A data sheet's peaks: dense products in 16 bits and in true fp32, and memory bandwidth."""

    name: str
    half_tflops: float
    fp32_tflops: float
    gigabytes_per_second: float

    def seconds(self, trace: Trace) -> float:
        return sum(map(self._seconds, trace.kernels))

    def profile(self, trace: Trace) -> Counter[str]:
        """Seconds by kind of kernel."""
        seconds: Counter[str] = Counter()
        for kernel in trace.kernels:
            seconds[kernel.name + (" in fp32" if kernel.dtype is torch.float32 else "")] += self._seconds(kernel)
        return seconds

    def _seconds(self, kernel: Kernel) -> float:
        tflops = self.fp32_tflops if kernel.dtype is torch.float32 else self.half_tflops
        return max(LAUNCH_SECONDS, kernel.bytes / (1e9 * self.gigabytes_per_second), kernel.flops / (1e12 * tflops))


T4 = Card("T4", 65, 8.1, 320)
A100 = Card("A100", 312, 19.5, 1555)
# The SXM boards.
CARDS = (T4, Card("V100", 125, 15.7, 900), A100, Card("H100", 989, 67, 3350), Card("H200", 989, 67, 4800))


def card_named(device_name: str) -> Card | None:
    """The card in a name such as "NVIDIA A100-SXM4-40GB", if its peaks are listed here."""
    return next((card for card in CARDS if card.name in device_name.replace("-", " ").split()), None)


def at_full_size(trace_of: Callable[[int, int], Trace], length: int, tokens: int = TOKENS, shortest: int = 16) -> Trace:
    """The trace of `tokens` tokens in rows of `length`, from small batches that `trace_of(rows, length)` runs.

    Bytes and FLOPs are linear in the rows and quadratic in their length. No batch has a single row, since
    torch then skips copies that it otherwise makes. The `shortest` rows must run the kernels of long ones.
    """
    rows = tokens / length
    if rows in (2, 3, 4):
        shorter = (shortest, 2 * shortest, 3 * shortest)
        return extrapolated({short: trace_of(int(rows), short) for short in shorter}, length)
    return extrapolated({few: trace_of(few, length) for few in (2, 3)}, rows)


def extrapolated(traces: Mapping[int, Trace], size: float) -> Trace:
    """The trace at `size`, on the polynomial through the traces at other sizes."""
    names = [Counter(kernel.name for kernel in trace.kernels) for trace in traces.values()]
    if odd := sorted({name for other in names for name in (other - names[0]) + (names[0] - other)}):
        raise ValueError(f"the passes differ in their {', '.join(odd)} kernels. Was one replayed, or still warming up?")
    weights = [math.prod((size - b) / (a - b) for b in traces if b != a) for a in traces]

    def value(values: list[float]) -> float:
        return max(0.0, sum(weight * one for weight, one in zip(weights, values, strict=True)))

    by_name = [sorted(trace.kernels, key=lambda kernel: kernel.name) for trace in traces.values()]
    kernels = [
        Kernel(same[0].name, value([k.bytes for k in same]), value([k.flops for k in same]), same[0].dtype)
        for same in zip(*by_name, strict=True)
    ]
    return Trace(kernels, value([trace.saved_bytes for trace in traces.values()]))

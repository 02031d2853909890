"""What the measuring passes found, as plain values."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

from autoprec.core.plan.policy import FP16_MIN_NORMAL, FP16_MIN_SUBNORMAL

# Sites that are no operation: the tensors at a module's boundary.
INPUT = "input"
OUTPUT = "output"
# Where a module has raised an exception.
RAISE = "raise"


@dataclasses.dataclass(frozen=True)
class Range:
    """The magnitudes in a tensor."""

    peak: float = 0.0
    rms: float = 0.0
    # How many sampled values lie in [2**exponent, 2**(exponent + 1)). Zeros count in `samples` alone.
    histogram: Mapping[int, int] = dataclasses.field(default_factory=dict)
    samples: int = 0

    def merge(self, other: Range) -> Range:
        """The range of both tensors together."""
        histogram = Counter(self.histogram) + Counter(other.histogram)
        return Range(
            max(self.peak, other.peak),
            max(self.rms, other.rms),
            dict(histogram),
            self.samples + other.samples,
        )

    @property
    def low(self) -> float:
        """The magnitude below which a tenth of the nonzero values lie."""
        left = sum(self.histogram.values()) / 10
        for exponent in sorted(self.histogram):
            left -= self.histogram[exponent]
            if left <= 0:
                return 2.0**exponent
        return self.peak

    def underflow(self, scale: float = 1.0) -> float:
        """The relative error that fp16's lower end gives this tensor, multiplied by `scale`."""
        if not (self.rms and self.samples):
            return 0.0
        # Subnormals round to a fixed grid, whose error has an rms of its step / sqrt(12).
        grid = FP16_MIN_SUBNORMAL / math.sqrt(12)
        lost = sum(
            count * min(1.5 * 2.0**exponent * scale, grid) ** 2
            for exponent, count in self.histogram.items()
            if 2.0**exponent * scale < FP16_MIN_NORMAL
        )
        return min(1.0, math.sqrt(lost / self.samples) / (self.rms * scale))


@dataclasses.dataclass(frozen=True, order=True)
class Work:
    """How much data one module handles in a forward pass, in elements, over all its calls."""

    calls: int = 0
    inputs: int = 0
    outputs: int = 0
    # The most vectors that one call has given it: for a language model, the tokens of the batch.
    rows: int = 0
    weights: int = 0
    trained: bool = False
    # What its own operations write.
    moved: int = 0
    # The keys that it hands to a fused attention kernel.
    keys: int = 0
    # The queries and keys that would be reflected under centred keys, and the FLOPs of that.
    reflected: int = 0
    reflection_flops: int = 0
    # The operations that it makes itself, each of which takes the host's time.
    operations: int = 0


@dataclasses.dataclass(frozen=True)
class ModuleProfile:
    """One module in fp32. A site is one of its own operations, as "mul#2", or INPUT or OUTPUT."""

    # The module that called it, which its name does not always tell.
    caller: str | None = None
    linear: bool = False
    leaf: bool = True
    has_16bit_weights: bool = False
    flops: float = 0.0
    peaks: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Sites that are infinite or NaN in fp32 as well, which is then no fault of precision.
    nonfinite: frozenset[str] = frozenset()
    output: Range = Range()
    weight: Range = Range()
    gradient: Range = Range()
    input_gradient: Range = Range()
    weight_gradient_peak: float = 0.0
    # An estimate of |gradient * output|: how far rounding the output moves the loss.
    sensitivity: float = 0.0
    work: Work = Work()

    @property
    def gradient_peak(self) -> float:
        return max(self.gradient.peak, self.input_gradient.peak, self.weight_gradient_peak)

    def merge(self, other: ModuleProfile) -> ModuleProfile:
        """The same module over two batches, or on two ranks."""
        sites = {**self.peaks, **other.peaks}
        return dataclasses.replace(
            self,
            flops=max(self.flops, other.flops),
            peaks={site: max(self.peaks.get(site, 0.0), other.peaks.get(site, 0.0)) for site in sites},
            nonfinite=self.nonfinite | other.nonfinite,
            output=self.output.merge(other.output),
            gradient=self.gradient.merge(other.gradient),
            input_gradient=self.input_gradient.merge(other.input_gradient),
            weight_gradient_peak=max(self.weight_gradient_peak, other.weight_gradient_peak),
            sensitivity=max(self.sensitivity, other.sensitivity),
            work=max(self.work, other.work),
        )


Profile = Mapping[str, ModuleProfile]
"""Modules in the order in which they ran."""

Site = tuple[str, str]
"""A module's name and a site in it."""


def merge_profiles(profiles: list[Profile]) -> Profile:
    """One profile that holds the extremes of all."""
    merged: dict[str, ModuleProfile] = {}
    for profile in profiles:
        for name, module in profile.items():
            merged[name] = merged[name].merge(module) if name in merged else module
    return merged


def operation(site: str) -> str:
    """The operation's name: "mul" for "mul#2" and for its in-place form."""
    return site.partition("#")[0].strip("_")

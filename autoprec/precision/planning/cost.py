"""What a policy costs in time. Every figure here is an estimate from a data sheet's peak rates.

A kernel takes the longest of three times: its launch, moving its bytes, and doing its FLOPs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from autoprec.core.plan.policy import Policy
from autoprec.core.plan.profile import Profile, Work
from autoprec.core.plan.remedies import REMEDIES

LAUNCH_SECONDS = 5e-6
# The device idles for this long when the host reads a value. It is about what `item()` takes on an idle H100.
SYNC_SECONDS = 30e-6
# A CPU rehearses on small batches what a GPU will run on large ones, of at least this many tokens.
GPU_TOKENS = 4096
# Bytes that a cast between 16 bits and fp32 moves for each element.
CAST_BYTES = 6


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU's peak rates, per second, and which of torch's kernels it has."""

    name: str
    flops_16bit: float
    flops_fp32: float
    bandwidth: float
    has_flash: bool = True
    has_grouped_bf16: bool = False

    def seconds(self, moved: float, flops: float = 0.0, fp32: bool = False) -> float:
        """The time of one kernel that moves so many bytes and does so many FLOPs in products."""
        return max(LAUNCH_SECONDS, moved / self.bandwidth, flops / (self.flops_fp32 if fp32 else self.flops_16bit))

    def loop_seconds(self, groups: int, moved: float, flops: float, fp32: bool) -> float:
        """Without a kernel for a grouped product, the host reads the groups' sizes and multiplies each by itself."""
        return SYNC_SECONDS + groups * self.seconds(moved / groups, flops / groups, fp32)

    def math_attention_seconds(self, queries: float, scores: float, flops: float, backward: bool) -> float:
        """One direction of torch's unfused attention, which is all in fp32. Queries and scores are in elements."""
        products = 4 if backward else 2
        seconds = products * self.seconds(4 * scores + 8 * queries, flops / products, fp32=True)
        # Bytes for each score: the softmax's gradient, or else the mask, the softmax and a 16-bit copy of its result.
        seconds += sum(self.seconds(size * scores) for size in ((12,) if backward else (8, 8, 6)))
        # The operands and the result are cast, scaled and repeated.
        return seconds + 8 * self.seconds(CAST_BYTES * queries)


T4 = Card("T4", 65e12, 8.1e12, 320e9, has_flash=False)
A100 = Card("A100", 312e12, 19.5e12, 1555e9)
_H100 = Card("H100", 989e12, 67e12, 3350e9)
# One card stands for each CUDA capability. Only the ratios between its rates matter to a plan.
_CARDS = {
    (0, 0): Card("P100", 9.3e12, 9.3e12, 732e9, has_flash=False),
    (7, 0): Card("V100", 125e12, 15.7e12, 900e9, has_flash=False),
    (7, 5): T4,
    (8, 0): A100,
    (8, 6): Card("A10", 125e12, 31.2e12, 600e9),
    (8, 9): Card("L4", 121e12, 30.3e12, 300e9),
    (9, 0): dataclasses.replace(_H100, has_grouped_bf16=True),
    (11, 0): _H100,
}


def card_of(capability: tuple[int, int]) -> Card:
    """The newest listed card that is no newer than `capability`."""
    return _CARDS[max(known for known in _CARDS if known <= capability)]


@dataclasses.dataclass(frozen=True)
class Usage:
    """One forward and backward pass, added up over the kernels that it really launched."""

    seconds: float = 0.0
    # What stock would take on top: for experts in fp32, and for unfused attention.
    spared_seconds: float = 0.0
    # The same pass with everything in fp32, and so without casts.
    fp32_seconds: float = 0.0
    # How much longer the products that ran in fp32 took than they would under autocast, with its casts.
    fp32_excess: float = 0.0
    flops: float = 0.0
    flops_16bit: float = 0.0


@dataclasses.dataclass(frozen=True)
class Costs:
    """Predicts what a policy adds to a step of the profiled batch, before any pass has run under it."""

    card: Card
    profile: Profile
    # How many times larger a real batch is than the profiled one.
    growth: float = 1.0

    @classmethod
    def in_rehearsal(cls, profile: Profile) -> Costs:
        """For a CPU, which stands in for a T4."""
        tokens = max((module.work.rows for module in profile.values() if module.linear), default=0)
        return cls(T4, profile, max(1.0, GPU_TOKENS / tokens) if tokens else 1.0)

    def stock_seconds(self, usage: Usage, policies: Mapping[str, Policy], fast: Policy) -> float:
        """The time of stock mixed precision, from the `usage` of a pass under `policies`."""
        seconds, planned = usage.seconds, 0.0
        for name, policy in policies.items():
            module = self.profile.get(name)
            if module is None or policy is fast:
                continue
            if policy is not Policy.FP32:
                seconds -= self.added(name, policy)
                continue
            planned += 3 * module.flops * self.growth
            if not module.linear and module.caller is not None and policies.get(module.caller) is not policy:
                seconds -= self._around(module.work, policy)
        # A product that the model itself keeps in fp32 is no faster in stock.
        seconds -= usage.fp32_excess * min(1.0, planned / (usage.flops - usage.flops_16bit or 1.0))
        # No plan is slower than the largest ratio between a card's rates.
        return max(seconds, usage.seconds / 16) + usage.spared_seconds

    def share(self, name: str, policy: Policy, step_seconds: float) -> float:
        """What a search counts for a policy: the share that it adds to a step of this length.

        A small model only waits for launches, and fp32 would seem free. It still takes memory, and time on a
        larger batch, so it counts for no less than the module's share of all FLOPs.
        """
        least = self.profile[name].flops / (self._flops or 1.0) if policy is Policy.FP32 else 0.0
        return max(self.added(name, policy) / step_seconds if step_seconds else 0.0, least)

    def added(self, name: str, policy: Policy) -> float:
        """The seconds that a step takes longer with the module `name` under `policy` than in the fast format."""
        module = self.profile[name]
        work, flops = module.work, module.flops * self.growth
        if (own := REMEDIES[policy].seconds) is not None:
            return own(self, work)
        seconds = self._linear(name, work, policy) if module.linear else self._around(work, policy)
        if policy is Policy.FP32:
            # Backward has a product for each operand that needs a gradient.
            products = 2 if module.linear and not work.trained else 3
            seconds += products * flops * (1 / self.card.flops_fp32 - 1 / self.card.flops_16bit)
        return seconds

    @functools.cached_property
    def _flops(self) -> float:
        return sum(module.flops for module in self.profile.values())

    @functools.cached_property
    def _last_layer(self) -> str:
        return [name for name, module in self.profile.items() if module.linear][-1]

    def _around(self, work: Work, policy: Policy) -> float:
        """Casts at a wide module's borders, and in fp32 twice the bytes for its operations, forward and backward."""
        casts = self.passes(work, work.inputs + work.outputs, CAST_BYTES, CAST_BYTES)
        return casts + 4 * work.moved * self.growth / self.card.bandwidth * (policy is Policy.FP32)

    def _linear(self, name: str, work: Work, policy: Policy) -> float:
        # The last layer's result goes to a loss, which wants it in fp32 anyway. Any other must be cast back.
        last = name == self._last_layer
        seconds = LAUNCH_SECONDS if last else self.passes(work, work.outputs, CAST_BYTES, CAST_BYTES)
        if REMEDIES[policy].rescales:
            # A pass to find each operand's peak, a pass to scale each result back, and the units' arithmetic.
            weights = work.weights / self.growth
            seconds += self.passes(work, work.inputs, 4, 8) + self.passes(work, work.outputs, 4, 8)
            seconds += self.passes(work, weights, 4, 8) * work.trained + 6 * work.calls * LAUNCH_SECONDS
        return seconds

    def passes(self, work: Work, elements: float, *bytes_each: float) -> float:
        """The time of one kernel for each of `bytes_each`, in every call of a module."""
        calls = max(work.calls, 1)
        return calls * sum(self.card.seconds(size * elements * self.growth / calls) for size in bytes_each)

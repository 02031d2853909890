"""The mixed-precision pass's recorder: which sites ran in fp16, and which left its range.

Only fp32 gives true magnitudes, and only this pass shows which tensors are fp16, so ranges take both. Their operations
are matched by their turn within a module.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from autoprec._compat.torch_private import TorchDispatchMode
from autoprec.backends.shards import LocalMode
from autoprec.core.plan.policy import FP16_MAX
from autoprec.core.plan.profile import OUTPUT, RAISE, Profile, Site
from autoprec.core.tensors import HALVES, floats, is_overflow_error
from autoprec.precision.profiling.fp32 import computes
from autoprec.precision.profiling.stats_buffer import StatsBuffer
from autoprec.precision.profiling.tracker import Call, Tracker


class Trace(LocalMode, Tracker):
    """Without a profile, this notes dtypes and changes no value.

    With one, it also checks each result and replaces what is not finite, so that a single pass finds
    every site that overflows and not only the first.
    """

    def __init__(self, profile: Profile | None = None) -> None:
        TorchDispatchMode.__init__(self)
        Tracker.__init__(self)
        self.in_fp16: dict[Site, None] = {}
        self.refused: list[Site] = []
        self._raised: list[Site] = []
        self._profile = profile
        self._stats = StatsBuffer()
        self._checks: list[tuple[Site, int, float, bool]] = []
        # The modules that have been entered and have not returned. After an exception, the last one raised it.
        self._open: list[str] = []

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.stack and computes(func)):
            return func(*args, **kwargs)
        site = (self.stack[-1].name, self.stack[-1].site(func))
        try:
            output = func(*args, **kwargs)
        except RuntimeError as error:
            if not is_overflow_error(error):
                raise
            self.refused.append(site)
            output = func(*map(_fitting, args), **{key: _fitting(value) for key, value in kwargs.items()})
        result = next(floats(output), None)
        if result is not None:
            if result.dtype is torch.float16:
                self.in_fp16[site] = None
            if self._profile is not None and site[0] in self._profile:
                self._check(site, func, args, result, self._profile)
        return output

    def entered(self, call: Call) -> None:
        self._open = [one.name for one in self.stack]

    def note_exception(self) -> None:
        """The pass has ended in one."""
        if self._open and self._profile is not None and self._open[-1] in self._profile:
            self._raised = [(self._open[-1], RAISE)]

    def left(self, call: Call, output: Any) -> None:
        self._open = [one.name for one in self.stack[:-1]]
        result = next(floats(output), None)
        if result is not None and result.dtype is torch.float16:
            self.in_fp16[call.name, OUTPUT] = None

    def faults(self) -> list[Site]:
        """The sites whose results left their dtype's range, in the order in which they ran."""
        self._stats.fetch()
        faults = list(self.refused)
        for site, ticket, limit, may_mask in self._checks:
            extent = self._stats.extent(ticket)
            if not extent.high < math.inf or extent.peak > limit or (extent.low == -math.inf and not may_mask):
                faults.append(site)
        # An exception may only follow from an earlier fault, or from the value that this pass put in its place.
        return faults or self._raised

    def _check(self, site: Site, func: Any, args: Any, result: torch.Tensor, profile: Profile) -> None:
        # A profile lacks casts, and a linear layer's operations. Their module's output speaks for them.
        module = profile[site[0]]
        if (site[1] if site[1] in module.peaks else OUTPUT) in module.nonfinite:
            return
        narrowing = func is torch.ops.aten._to_copy.default and result.dtype in HALVES
        measured = next(floats(args[0]), result) if narrowing else result
        limit = torch.finfo(result.dtype).max
        # Masks make -inf all the time. It is an overflow in a linear layer, and where fp32 has a large value.
        module = profile[site[0]]
        may_mask = not module.linear and module.peaks.get(site[1], 0.0) <= limit
        self._checks.append((site, self._stats.add_extent(measured), limit, may_mask))
        # In place and unseen by autograd: this pass has no backward.
        # A kernel can have fp16's range inside whatever it returns, and bf16's largest would break all that follows.
        result.nan_to_num_(0.0, FP16_MAX, -math.inf if may_mask else -FP16_MAX)


def _fitting(value: Any) -> Any:
    limit = torch.finfo(torch.float16).max
    return max(-limit, min(limit, value)) if type(value) in (int, float) else value

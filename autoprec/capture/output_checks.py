"""`OutputChecks`: which calls without a backward pass are held against fp32, and what follows from that."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from autoprec.core.sizes import Sizes, is_much_longer, largest
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.outputs import STORED_SHARE, Use, fit_outputs, judged_outputs, saturates

# How many calls in a row may fail to be measured before inputs of their size are given up.
_ATTEMPTS = 3
# So many calls in fp32 take about as long as the search for a plan that would spare them.
_PATIENCE = 64


@dataclasses.dataclass
class OutputChecks:
    """For the calls of one module."""

    name: str
    # Whether the next call has to compute in fp32.
    in_fp32: bool = False
    # None until a call has been checked.
    _sizes: Sizes | None = None
    _failures: int = 0
    _calls_in_fp32: int = 0
    _has_saturated: bool = False

    def cover(self, sizes: Sizes) -> None:
        """Count inputs up to these `sizes` as checked."""
        self._sizes = largest([self._sizes or {}, sizes])

    def is_due(self, context: Context, sizes: Sizes, use: Use) -> bool:
        """Whether to `measure` the call that is about to be made. It reads no tensor's values."""
        if self._failures >= _ATTEMPTS:
            self._failures = 0
            self.cover(sizes)
        if self.in_fp32 and use is not Use.STORED:
            # Warm-up is over, and has tuned the plan for gradients alone.
            self.in_fp32, self._sizes = False, None
        self._calls_in_fp32 += self.in_fp32
        known = self._sizes
        is_new = known is None or not sizes.keys() <= known.keys() or is_much_longer(sizes, known)
        return any(context.ranks.gather(is_new or (self.in_fp32 and self._calls_in_fp32 == _PATIENCE)))

    def measure(self, context: Context, batch: Batch, sizes: Sizes, use: Use) -> None:
        """Widen the plan for `batch`. If its outputs are stored, fp32 stands in until warm-up has tuned the plan."""
        if self.in_fp32 and self._calls_in_fp32 == _PATIENCE:
            fit_outputs(context, batch, use, widens=True)
            self.in_fp32, self._sizes, self._calls_in_fp32 = False, None, _PATIENCE + 1
        error = fit_outputs(context, batch, use, widens=use is not Use.STORED)
        self._failures = self._failures + 1 if error is None else 0
        if error is not None:
            # A mere doubt is worth fp32 only for a while.
            self.in_fp32 |= error > (STORED_SHARE if self._calls_in_fp32 < _PATIENCE else 1.0)
            self.cover(sizes)

    def first_saturates(self, outputs: Any) -> bool:
        """Whether these are the first scores that saturate. Other outputs than scores are not read."""
        if self._has_saturated:
            return False
        self._has_saturated = any(map(saturates, judged_outputs(outputs)))
        return self._has_saturated

    def after_call(self, context: Context, raised: bool) -> None:
        """Where the call itself raises, the fault was not that of the measuring."""
        if raised:
            self._failures = 0
        elif self._failures and not context.models.is_training:
            message = f"the {self.name} could not be measured in fp32, so only its outputs are checked for overflow."
            context.journal.once("unverified", message, logging.WARNING)

"""Telling a batch whose loss lies at its minimum, so that its gradient is only rounding noise.

When all rewards tie, a penalty against a reference model is all that is left of the loss. The reference's
predictions were stored by a 16-bit pass, so an fp32 pass finds a gradient that is nothing but their rounding.
The relative error of such a gradient is near 100% under any plan that is fast, and says nothing about the model.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import FP16_MIN_NORMAL
from autoprec.core.plan.profile import Profile, Site

# A penalty on nothing but rounding errors is smaller than this.
_SMALL_LOSS = 0.01
# The factors by which a loss must be under fp32's, and gradients under those of the last check.
_LOWER_LOSS, _FAINTER = 10, 100


def loss_vanishes(error: float, loss: float, in_fp32: float, profile: Profile, in_fp16: Iterable[Site]) -> bool:
    """Whether a 16-bit pass has met its targets, and so has next to no loss and no gradient.

    Underflow looks the same, but leaves a site in fp16 whose values are out of its range.
    """
    peaks = (profile[name].peaks.get(site, 0.0) for name, site in in_fp16 if name in profile)
    # A gradient of zero has an error of 100%.
    met = abs(error - 1) < 0.05 and loss * _LOWER_LOSS <= in_fp32 < _SMALL_LOSS
    return met and not any(0 < peak < FP16_MIN_NORMAL for peak in peaks)


def gradients_vanish(loss: float, profile: Profile, plan: Plan) -> bool:
    """Whether most layers' gradients are far fainter than in the last batch that `plan` has ranges from."""
    lows = (
        (profile[layer.module].gradient.low, layer.gradient_low) for layer in plan.layers if layer.module in profile
    )
    ratios = [now / before for now, before in lows if now and before]
    return loss < _SMALL_LOSS and bool(ratios) and statistics.median(ratios) * _FAINTER < 1

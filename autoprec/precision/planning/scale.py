"""The loss scale: the power of two under which most gradients fit fp16, at both ends."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable

from autoprec.core.figures import number
from autoprec.core.plan.plan import Entry, Plan
from autoprec.core.plan.policy import FP16_MAX, STOCK_SCALE, Policy
from autoprec.core.plan.profile import ModuleProfile, Profile
from autoprec.core.plan.remedies import REMEDIES, operand_format
from autoprec.precision.planning.planner import MAX_UNDERFLOW, Planner

EXPONENTS = range(-24, 61)
MIN_SCALE = 2.0 ** EXPONENTS[0]
MAX_SCALE = 2.0 ** EXPONENTS[-1]
# The factor between two scales that a search tries.
SCALE_STEP = 16

# Gradient peaks vary more from batch to batch than activations do, so they get this on top of headroom.
_SPARE = 4
# How many doublings above the point of underflow a scale should lie, where there is room.
_CLEARANCE = 8
# The same where there is no scale, so that each doubling takes layers out of plain fp16.
_UNSCALED_CLEARANCE = 4


def first_scale(plan: Plan, profile: Profile, planner: Planner) -> tuple[Plan, float]:
    """The scale that suits most of the work, and `plan` widened for the layers that it does not suit."""
    modules = _in_fp16(plan, profile)
    if not modules:
        return plan, STOCK_SCALE
    spans = {name: (_lowest(m), _highest(m.gradient_peak, planner.headroom)) for name, m in modules.items()}

    def suited(exponent: int) -> list[str]:
        return [name for name, (low, high) in spans.items() if low <= exponent <= high]

    best = max(EXPONENTS, key=lambda exponent: sum(modules[name].flops for name in suited(exponent)))
    kept = suited(best)
    low = max((spans[name][0] for name in kept), default=best)
    high = min((spans[name][1] for name in kept), default=best)
    scale = min(2.0**high, max(STOCK_SCALE, 2.0 ** (low + _CLEARANCE)))
    causes = {name: "overflow" if spans[name][1] < best else "underflow" for name in modules.keys() - kept}
    return _widened(plan, profile, planner, causes, f"at loss scale {number(scale)}"), scale


def without_scale(plan: Plan, profile: Profile, planner: Planner) -> Plan:
    """`plan`, widened for the layers whose true gradients do not fit fp16."""
    causes = {}
    modules = _in_fp16(plan, profile, with_zeros=any(module.gradient_peak for module in profile.values()))
    for name, module in modules.items():
        # A gradient that starts from zero, as behind a new LoRA matrix, passes through tiny values.
        is_zero = any(values.samples and not values.peak for values in (module.gradient, module.input_gradient))
        if module.gradient_peak and _highest(module.gradient_peak, planner.headroom) < 0:
            causes[name] = "overflow"
        elif is_zero or _lowest(module) > -_UNSCALED_CLEARANCE:
            causes[name] = "underflow"
    return _widened(plan, profile, planner, causes, "without a loss scale")


def _widened(plan: Plan, profile: Profile, planner: Planner, causes: dict[str, str], when: str) -> Plan:
    entries = []
    for name, cause in sorted(causes.items()):
        module = profile[name]
        reason = f"gradient of {module.gradient_peak:.1e} would {cause} {when}"
        figures = {"gradient_peak": module.gradient_peak}
        entries.append(Entry(name, planner.remedy(module), cause, reason, figures))
        # The caller's own products, such as attention's, carry the same gradient.
        if module.caller is not None and profile[module.caller].flops:
            entries.append(Entry(module.caller, planner.remedy(profile[module.caller]), cause, reason, figures))
    return plan.widened(entries)


def fitting_scale(plan: Plan, profile: Profile, scale: float, headroom: float) -> float:
    """`scale` if this profile's gradients fit under it with headroom, and otherwise one that fits."""
    peak = max((module.gradient_peak for module in _in_fp16(plan, profile).values()), default=0.0)
    return scale if peak * scale <= FP16_MAX / headroom else 2.0 ** _highest(peak, headroom)


def search_scale(peak_at: Callable[[float], float], scale: float, tries: int) -> float | None:
    """The scale that trial and error finds, starting at `scale`, where no profile tells. None if none fits.

    `peak_at` runs a backward pass and gives the largest of its scaled gradients: infinite if they overflow, and
    NaN if no scale can help. Its last call is at the scale that is returned.
    """
    for _ in range(tries):
        if (peak := peak_at(scale)) < math.inf:
            return scale
        if math.isnan(peak) or scale <= MIN_SCALE:
            break
        scale = max(scale / SCALE_STEP, MIN_SCALE)
    return None


def _in_fp16(plan: Plan, profile: Profile, with_zeros: bool = False) -> dict[str, ModuleProfile]:
    """The modules whose gradients are rounded to fp16 as they come. A rescaled layer takes any magnitude."""
    policies, fast = plan.policies, plan.fast

    def rounds(policy: Policy) -> bool:
        return not REMEDIES[policy].rescales and operand_format(policy, fast) is Policy.FP16

    modules = {name: m for name, m in profile.items() if m.flops and (m.gradient_peak or with_zeros)}
    return {name: module for name, module in modules.items() if rounds(policies.get(name, fast))}


def _highest(peak: float, headroom: float) -> int:
    """The exponent of the largest scale under which a gradient of `peak` fits."""
    exponent = math.floor(math.log2(FP16_MAX / (headroom * _SPARE * peak)))
    return min(max(exponent, EXPONENTS[0]), EXPONENTS[-1])


def _lowest(module: ModuleProfile) -> int:
    """The exponent of the smallest scale under which the module's gradients do not underflow."""

    def survives(exponent: int) -> bool:
        ranges = (module.gradient, module.input_gradient)
        return all(values.underflow(2.0**exponent) <= MAX_UNDERFLOW for values in ranges)

    return EXPONENTS[0] + bisect.bisect_left(EXPONENTS, True, key=survives)

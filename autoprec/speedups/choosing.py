"""Choosing among speed-ups: those that are as exact as the pass without them, and no slower on this device."""

from __future__ import annotations

from collections.abc import Callable, Container

Kinds = tuple[str, ...]

# A pass must be slower by this factor in each of so many rounds before that counts.
_SLOWER, _ROUNDS = 1.03, 3


def inexact(kinds: Kinds, fault_of: Callable[[Kinds], str | None]) -> dict[str, str]:
    """Why each kind that spoils a pass does. `fault_of` holds a pass with some kinds against fp32."""
    if not kinds or fault_of(kinds) is None:
        return {}
    faults: dict[str, str] = {}
    for index, kind in enumerate(kinds):
        if fault := fault_of(_without(kinds[: index + 1], faults)):
            faults[kind] = fault
    return faults


def slower(kinds: Kinds, seconds_of: Callable[[Kinds], float]) -> dict[str, str]:
    """Why each kind that makes a pass slower does. `seconds_of` times a pass, and gives the least that it has seen.

    One kind's effect is smaller than a busy host's noise, so they are told apart only if together they lose.
    """
    for _ in range(_ROUNDS):
        if not kinds or (fused := seconds_of(kinds)) <= _SLOWER * (plain := seconds_of(())):
            return {}
    added = {kind: max(fused - seconds_of(_without(kinds, [kind])), 0.0) for kind in kinds}
    reason = f"a fused pass took {fused / plain - 1:.0%} longer on this device, and this was among the slowest"
    dropped: dict[str, str] = {}
    for kind in sorted(kinds, key=added.__getitem__, reverse=True):
        if fused - sum(added[one] for one in dropped) > plain:
            dropped[kind] = reason
    return dropped


def _without(kinds: Kinds, dropped: Container[str]) -> Kinds:
    return tuple(kind for kind in kinds if kind not in dropped)

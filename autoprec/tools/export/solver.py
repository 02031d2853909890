"""Chooses the powers of two, as an integer program: every value must fit fp16, at the least expected error."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse

from autoprec.core.plan.policy import FP16_MAX
from autoprec.tools.export.exponents import UNCHANGED, Demands, Epsilon, Exponent, Magnitudes, Place

Solution = dict[Any, int]
"""The power of two for each part of a weight and each setting that changes."""

_Curve = Sequence[tuple[float, float]]
"""Points of a convex cost, by exponent. Its first and last pieces go on without end."""

# Costs are in percent of expected error. Among equally good foldings, this one picks the smallest.
_COST_OF_CHANGE = 1e-4
# Other inputs reach higher than the sample, so little headroom has a cost. By powers of two below the limit.
_CROWDING = ((-4, 0.0), (-3, 0.0), (-2, 0.3), (-1, 3.0), (0, 20.0))
# Values keep fp16's full precision until its finest step is this share of them.
_FINE = 2.0**-10
# An epsilon that lags changes the function itself, which is worse than rounding.
_EPSILON_WEIGHT = 4
_LARGEST_POWER = 60
_SECONDS = 120


def solve(demands: Demands, settings: Mapping[Epsilon, Hashable]) -> Solution | None:
    """The best folding, or None if none makes every value fit. `settings` says which epsilons can be scaled."""
    program = _Program()
    for exponent in (*demands.equal, *demands.pinned):
        program.require(exponent, 0, 0)
    for (exponent, is_weight), found in _by_exponent(demands).items():
        program.require(exponent, high=_room(found))
        if not is_weight:
            program.charge(exponent, [(_room(found) + bits, cost) for bits, cost in _CROWDING])
        if found.coarseness:
            program.charge(exponent, _underflow(found.coarseness))
    for epsilon, share in demands.epsilons.items():
        program.charge(lag(epsilon, settings), _drift(share))
    return program.solve()


def lag(epsilon: Epsilon, settings: Mapping[Epsilon, Hashable]) -> Exponent:
    """By how many powers of two an epsilon grows against its variance."""
    return (Exponent.of(settings[epsilon]) if epsilon in settings else UNCHANGED) - epsilon.variance


@dataclasses.dataclass(frozen=True)
class Obstacles:
    """Why no folding exists."""

    peaks: dict[str, float]
    """The modules with values that cannot be made to fit, and how far those reach."""
    places: list[Place]
    """The operations that would have to ignore a change of scale, and do not."""


def obstacles(demands: Demands) -> Obstacles:
    overflowing, unpinned = _Program(), _Program()
    for exponent in demands.equal:
        overflowing.require(exponent, 0, 0)
        unpinned.require(exponent, 0, 0)
    for exponent in demands.pinned:
        overflowing.require(exponent, 0, 0)
        unpinned.charge(exponent, [(-1, 1), (0, 0), (1, 1)])
    for (exponent, _), found in _by_exponent(demands).items():
        beyond = [(_room(found) - 1, 0), (_room(found), 0), (_room(found) + 1, 1000)]
        overflowing.charge(exponent, beyond)
        unpinned.charge(exponent, beyond)
    best, free = overflowing.solve() or {}, unpinned.solve() or {}
    peaks: dict[str, float] = {}
    for key, found in demands.stored.items():
        if found.peak > FP16_MAX and key.exponent.value(best) > _room(found):
            peaks[key.module] = max(found.peak, peaks.get(key.module, 0.0))
    return Obstacles(peaks, list(dict.fromkeys(p for exponent, p in demands.pinned.items() if exponent.value(free))))


def _by_exponent(demands: Demands) -> dict[tuple[Exponent, bool], Magnitudes]:
    groups: dict[tuple[Exponent, bool], list[Magnitudes]] = {}
    for key, found in demands.stored.items():
        if found.peak:
            groups.setdefault((key.exponent, key.is_weight), []).append(found)
    return {
        key: Magnitudes(max(found.peak for found in group), max(found.coarseness for found in group))
        for key, group in groups.items()
    }


def _room(found: Magnitudes) -> float:
    return math.log2(FP16_MAX / found.peak)


def _underflow(coarseness: float) -> _Curve:
    # Values that fp16 all but loses in the original may be meant as zeros, and must not outweigh everything else.
    start = min(math.log2(coarseness / _FINE), 8.0)
    rounding = 100 * _FINE / math.sqrt(12)
    return [*((start - bits, rounding * (2**bits - 1)) for bits in (12, 9, 6, 4, 2, 1, 0)), (start + 1, 0.0)]


def _drift(share: float) -> _Curve:
    # A norm's output moves by half of the relative change in the sum under its root.
    unit = _EPSILON_WEIGHT * 100 * share / 2
    growing = [(bits, unit * (2**bits - 1)) for bits in (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40)]
    return [(-1, unit / 2), (0, 0.0), *(point for point in growing if point[0] == 1 or point[1] < 1e4)]


class _Program:
    """Whole-number unknowns, bounds on sums of them, and convex costs of such sums."""

    def __init__(self) -> None:
        self._columns: dict[Any, int] = {}
        self._costs: set[int] = set()
        self._rows: list[tuple[dict[int, float], float, float]] = []

    def require(self, exponent: Exponent, low: float = -math.inf, high: float = math.inf) -> None:
        self._rows.append((self._factors(exponent), low, high))

    def charge(self, exponent: Exponent, curve: _Curve) -> None:
        if not exponent:
            return
        # The cost is one more unknown, which lies on or above each piece of the curve.
        cost = self._column(object())
        self._costs.add(cost)
        for (x, y), (next_x, next_y) in itertools.pairwise(curve):
            slope = (next_y - y) / (next_x - x)
            # A cost far below that of a change decides nothing, and makes the program ill-conditioned.
            if abs(slope) > _COST_OF_CHANGE / 100:
                self._rows.append(({**self._factors(exponent * -slope), cost: 1.0}, y - slope * x, math.inf))

    def solve(self) -> Solution | None:
        unknowns = {unknown: column for unknown, column in self._columns.items() if column not in self._costs}
        for unknown in unknowns:
            self.charge(Exponent.of(unknown), [(-1, _COST_OF_CHANGE), (0, 0), (1, _COST_OF_CHANGE)])
        is_cost = np.isin(np.arange(len(self._columns)), list(self._costs))
        factors, lows, highs = zip(*self._rows, strict=True)
        rows, columns, values = zip(*((r, *cell) for r, row in enumerate(factors) for cell in row.items()), strict=True)
        matrix = sparse.csr_matrix((values, (rows, columns)), shape=(len(factors), len(is_cost)))
        result = optimize.milp(
            is_cost.astype(float),
            integrality=~is_cost,
            bounds=optimize.Bounds(np.where(is_cost, 0, -_LARGEST_POWER), np.where(is_cost, np.inf, _LARGEST_POWER)),
            constraints=optimize.LinearConstraint(matrix, lows, highs),
            options={"time_limit": _SECONDS},
        )
        if result.x is None:
            return None
        return {unknown: power for unknown, column in unknowns.items() if (power := round(result.x[column]))}

    def _factors(self, exponent: Exponent) -> dict[int, float]:
        # A set's order differs from process to process, and with it the choice among equally good foldings.
        terms = sorted(exponent.terms, key=lambda term: getattr(term[0], "weight", ""))
        return {self._column(unknown): factor for unknown, factor in terms}

    def _column(self, unknown: Hashable) -> int:
        return self._columns.setdefault(unknown, len(self._columns))

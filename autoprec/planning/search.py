"""The search for the cheapest modules whose widening brings the gradient error under a target."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from autoprec.planning.names import role
from autoprec.planning.plan import Entry, Plan, percent
from autoprec.planning.policy import Policy, width
from autoprec.planning.profile import Profile

# Rounding variance, against fp16's. bf16 has three bits less, so its error is 8 times as large.
_VARIANCE = {Policy.BF16: 64.0, Policy.FP16: 1.0, Policy.RESCALED: 1.0, Policy.FP32: 0.0}
# Time that a policy adds to a product, against fp32's. Rescaling only adds passes over memory.
_COST = {Policy.RESCALED: 0.25, Policy.FP32: 1.0}
# What widening a module without products costs, as a share of the model's FLOPs.
_SMALL = 1e-4
_WORTH_A_TRIAL = 0.02
_HEAVY = 0.15
# Shares of the tolerance. The search aims for the first, since later batches differ. It gives way to the
# second for a large saving, and to the third to spare a heavy module.
_MARGIN = 0.6
_THIN_MARGIN = 0.75
_LEAST_MARGIN = 0.9
# Errors within this factor of each other count as alike.
_NEAR = 1.1


@dataclasses.dataclass(frozen=True)
class _Move:
    module: str
    policy: Policy
    cost: float
    gain: float
    # The share of the FLOPs that it takes out of the fast format.
    share: float


class Search:
    """`measure` gives a plan's gradient error, and is called at most `budget` times.

    Moves are ranked by estimated gain per cost. A bisection finds how many of them are needed, and then
    whole roles are taken out again where they can be, since the estimate overrates some.
    """

    def __init__(self, plan: Plan, profile: Profile, measure: Callable[[Plan], float], budget: int) -> None:
        self._plan, self._profile, self._measure = plan, profile, measure
        self._budget = budget
        self._error = math.inf
        self._known: dict[tuple[_Move, ...], float] = {}

    def run(self, error: float, tolerance: float) -> tuple[Plan, float]:
        """The widened plan and its error, which is above `tolerance` if that is out of reach."""
        self._error = self._known[()] = error
        moves, target = self._candidates(tolerance)
        moves, best = self._shortest_prefix(moves, target, tolerance * _THIN_MARGIN)
        if best > target:
            # Settle for the best that was seen, if it is worth having.
            if best > max(tolerance, error / 2):
                return self._plan, error
            target = best * _NEAR
        costs: dict[tuple[str, Policy], float] = defaultdict(float)
        gains: dict[tuple[str, Policy], float] = defaultdict(float)
        for move in moves:
            costs[role(move.module), move.policy] += move.cost
            gains[role(move.module), move.policy] += move.gain
        for group in sorted(costs, key=lambda group: gains[group] / costs[group]):
            fewer = [move for move in moves if (role(move.module), move.policy) != group]
            if self._with(fewer).policies == self._with(moves).policies:
                moves = fewer
            elif self._budget and costs[group] > _WORTH_A_TRIAL and (found := self._try(fewer)) <= target:
                moves, best = fewer, found
        return self._with(moves), best

    def _candidates(self, tolerance: float) -> tuple[list[_Move], float]:
        """The moves to choose from, and the error to aim for.

        One module can be a large part of the work, as a head is. The margin alone is not worth that.
        """
        moves, target = self._ranked_moves(), tolerance * _MARGIN
        light = [move for move in moves if move.cost < _HEAVY]
        if len(light) == len(moves) or self._budget < 4:
            return moves, target
        floor = self._try(light)
        if floor > tolerance * _LEAST_MARGIN:
            return moves, target
        return light, max(target, min(floor * _NEAR, tolerance * (1 + _LEAST_MARGIN) / 2))

    def _shortest_prefix(self, moves: list[_Move], target: float, limit: float) -> tuple[list[_Move], float]:
        """Up to `limit` is accepted where that keeps a large share of the work in the fast format."""
        spent = [0.0, *itertools.accumulate(move.cost if move.cost < _HEAVY else _SMALL for move in moves)]
        errors = {0: self._error}
        failing, passing = 0, len(moves) + 1
        # Two trials are kept for taking roles out, once something has passed.
        while passing - failing > 1 and self._budget > (2 if passing <= len(moves) else 0):
            if passing > len(moves):
                # Start small: most models need little.
                aim = max(3 * spent[failing], 0.1) if self._budget > 1 else math.inf
            elif spent[passing] - spent[failing] < _WORTH_A_TRIAL:
                break
            else:
                aim = (spent[failing] + spent[passing]) / 2
            count = min(max(bisect.bisect(spent, aim) - 1, failing + 1), passing - 1)
            errors[count] = self._try(moves[:count])
            kept = sum(move.share for move in moves[count:passing]) if passing <= len(moves) else 0.0
            passes = errors[count] <= target or (errors[count] <= limit and kept >= _HEAVY)
            failing, passing = (failing, count) if passes else (count, passing)
        if passing > len(moves):
            lowest = min(errors.values())
            passing = min(count for count, error in errors.items() if error <= lowest * _NEAR)
        return moves[:passing], errors[passing]

    def _ranked_moves(self) -> list[_Move]:
        plan, profile = self._plan, self._profile
        total = sum(module.flops for module in profile.values()) or 1.0
        scores = {name: module.sensitivity for name, module in profile.items()}
        inside: dict[str | None, float] = defaultdict(float)
        for name, module in profile.items():
            inside[module.caller] = max(inside[module.caller], scores[name])
        pinned = {entry.module for entry in plan.entries if entry.cause == "override"}
        policies, top = plan.policies, max(scores.values(), default=0.0)
        moves = []
        for name, module in profile.items():
            if name in pinned or not (module.flops or module.has_16bit_weights):
                continue
            # A caller's own products round its layers' outputs again. One that holds no layer, such as
            # a fused loss, cannot be scored, so it is tried early.
            score = scores[name] if module.leaf else max(scores[name], inside[name]) or top
            old = policies.get(name, plan.dtype)
            for new in (Policy.RESCALED, Policy.FP32) if module.linear else (Policy.FP32,):
                if _VARIANCE[new] < _VARIANCE[old] and width(new, plan.dtype) > width(old, plan.dtype):
                    cost = (_COST[new] - _COST.get(old, 0.0)) * module.flops / total + _SMALL
                    gain = score**2 * (_VARIANCE[old] - _VARIANCE[new])
                    moves.append(_Move(name, new, cost, gain, module.flops / total * (old is plan.dtype)))
                    old = new
        return sorted(moves, key=lambda move: move.gain / move.cost, reverse=True)

    def _try(self, moves: Sequence[_Move]) -> float:
        if tuple(moves) not in self._known:
            self._budget -= 1
            self._known[tuple(moves)] = self._measure(self._with(moves))
        return self._known[tuple(moves)]

    def _with(self, moves: Sequence[_Move]) -> Plan:
        reason = f"sensitive to rounding; the gradient error was {percent(min(self._error, 1e6))}"
        entries = []
        for move in moves:
            figures = {"error": min(self._error, 1e6), "sensitivity": self._profile[move.module].sensitivity}
            entries.append(Entry(move.module, move.policy, "accuracy", reason, figures))
        return self._plan.widened(entries)

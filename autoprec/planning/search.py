"""The search for the cheapest modules whose widening brings the gradient error under a target."""

from __future__ import annotations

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


@dataclasses.dataclass(frozen=True)
class _Move:
    module: str
    policy: Policy
    cost: float
    gain: float


class Search:
    """`measure` gives a plan's gradient error, and is called at most `budget` times.

    Moves are ranked by estimated gain per cost. A bisection finds how many of them are needed, and then
    whole roles are taken out again, dearest first, since the estimate overrates some (often the head).
    """

    def __init__(self, plan: Plan, profile: Profile, measure: Callable[[Plan], float], budget: int) -> None:
        self._plan, self._profile, self._measure = plan, profile, measure
        self._budget = budget
        self._error = math.inf

    def run(self, error: float, target: float) -> tuple[Plan, float]:
        """The widened plan and its error, which is above `target` if that is out of reach."""
        self._error = error
        moves, best = self._shortest_prefix(self._ranked_moves(), target)
        if best > target:
            # Settle for the best that was seen, if it is worth having.
            target = best * 1.25
            if target > error / 2:
                return self._plan, error
        costs: dict[tuple[str, Policy], float] = defaultdict(float)
        for move in moves:
            costs[role(move.module), move.policy] += move.cost
        for group in sorted(costs, key=costs.__getitem__, reverse=True):
            fewer = [move for move in moves if (role(move.module), move.policy) != group]
            idle = self._with(fewer).policies == self._with(moves).policies
            if idle:
                moves = fewer
            elif fewer and self._budget and costs[group] > 0.02 and (found := self._try(fewer)) <= target:
                moves, best = fewer, found
        return self._with(moves), best

    def _shortest_prefix(self, moves: list[_Move], target: float) -> tuple[list[_Move], float]:
        spent = list(itertools.accumulate(move.cost for move in moves))
        errors = {0: self._error}
        failing, passing = 0, len(moves) + 1
        # Half of the budget is for this, and starts small: most models need little.
        for _ in range(max(self._budget // 2, min(self._budget, 3))):
            if passing - failing == 1:
                break
            low = spent[failing - 1] if failing else 0.0
            if passing > len(moves):
                aim = max(4 * low, 0.08)
            elif spent[passing - 1] - low < 0.02:
                break
            else:
                aim = (low + spent[passing - 1]) / 2
            count = min(max(sum(total <= aim for total in spent), failing + 1), passing - 1)
            errors[count] = self._try(moves[:count])
            failing, passing = (failing, count) if errors[count] <= target else (count, passing)
        if passing > len(moves):
            lowest = min(errors.values())
            passing = min(count for count, error in errors.items() if error <= lowest * 1.25)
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
                    moves.append(_Move(name, new, cost, score**2 * (_VARIANCE[old] - _VARIANCE[new])))
                    old = new
        return sorted(moves, key=lambda move: move.gain / move.cost, reverse=True)

    def _try(self, moves: Sequence[_Move]) -> float:
        self._budget -= 1
        return self._measure(self._with(moves))

    def _with(self, moves: Sequence[_Move]) -> Plan:
        reason = f"sensitive to rounding; the gradient error was {percent(min(self._error, 1e6))}"
        entries = []
        for move in moves:
            figures = {"error": min(self._error, 1e6), "sensitivity": self._profile[move.module].sensitivity}
            entries.append(Entry(move.module, move.policy, "accuracy", reason, figures))
        return self._plan.widened(entries)

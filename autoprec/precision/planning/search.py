"""The search for the cheapest remedies that bring the gradient error under a target."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from autoprec.core.plan.names import role
from autoprec.core.plan.plan import Entry, Plan, rounding_reason
from autoprec.core.plan.policy import Policy, width
from autoprec.core.plan.profile import Profile
from autoprec.core.plan.remedies import REMEDIES, operand_format, rounds_result

# Rounding variance, against fp16's. bf16 has three bits less, so its error is 8 times as large.
_VARIANCE = {Policy.BF16: 64.0, Policy.FP16: 1.0, Policy.FP32: 0.0}
# The share of that variance which is taken to remain where only a product's operands are rounded.
_OPERANDS = 0.1

# Costs, as shares of a step's time: the least that a move counts for, a saving that is worth a trial, what
# the first trial spends, and a saving that is worth part of the margin.
_LEAST = 1e-4
_WORTH_A_TRIAL = 0.01
_FIRST_TRY = 0.03
_WORTH_MARGIN = 0.02
# Shares of the tolerance. The search aims for the first, since later batches differ. It gives way to the
# second for a saving, and to the third to do without dear moves.
_MARGIN = 0.6
_THIN_MARGIN = 0.75
_LEAST_MARGIN = 0.9
# Trials that are left for taking groups out, however many the bisection has used.
_PRUNING_TRIALS = 2
# Errors within this factor of each other count as alike.
_NEAR = 1.1


@dataclasses.dataclass(frozen=True)
class _Move:
    """One module going up to its next policy."""

    module: str
    policy: Policy
    # What this step up adds to the time, and an estimate of the squared error that it removes.
    cost: float
    gain: float

    @property
    def group(self) -> tuple[str, Policy]:
        """The same move in every layer."""
        return role(self.module), self.policy


class Search:
    """Finds a plan that is accurate enough and adds little time.

    `measure` gives a plan's gradient error, and is called at most `max_trials` times until one passes. `cost` gives the
    share of a step's time that a module adds under a policy.

    Moves are ranked by estimated gain per cost. A bisection finds how many of them are needed, and then
    whole groups are taken out again where they can be, since the estimate overrates some.
    """

    def __init__(
        self,
        plan: Plan,
        profile: Profile,
        measure: Callable[[Plan], float],
        cost: Callable[[str, Policy], float],
        max_trials: int,
    ) -> None:
        self._plan, self._profile, self._measure, self._cost = plan, profile, measure, cost
        self._trials_left = max_trials
        self._error = math.inf
        self._known: dict[tuple[_Move, ...], float] = {}

    def run(self, error: float, tolerance: float, max_slowdown: float = math.inf) -> tuple[Plan, float]:
        """The widened plan and its error, which is above `tolerance` if that is out of reach.

        `error` is that of the plan as it stands. The moves may add at most the share `max_slowdown` to a step's time.
        """
        self._error = self._known[()] = error
        moves, target = self._candidates(tolerance, max_slowdown)
        moves, best = self._shortest_prefix(moves, target, tolerance * _THIN_MARGIN)
        if best > target:
            # Settle for the best that was seen, if it is worth having.
            if best > max(tolerance, error / 2):
                return self._plan, error
            target = max(best, min(best * _NEAR, tolerance * _LEAST_MARGIN)) if best <= tolerance else best * _NEAR
        self._trials_left = max(self._trials_left, _PRUNING_TRIALS)
        moves, best = self._pruned(moves, best, target, tolerance * _THIN_MARGIN)
        return self._with(moves), best

    def _candidates(self, tolerance: float, max_slowdown: float) -> tuple[list[_Move], float]:
        """The moves to choose from, and the error to aim for.

        If the cheap moves together are within the tolerance, the margin alone is not worth a dear one.
        """
        moves, target = self._ranked_moves(), tolerance * _MARGIN
        costs = _by_group(moves, lambda move: move.cost)
        cheap = [m for m in moves if REMEDIES[m.policy].is_cheap or costs[m.group] < _WORTH_MARGIN]
        if max_slowdown < math.inf:
            cheap = cheap[: bisect.bisect([*itertools.accumulate(move.cost for move in cheap)], max_slowdown)]
        elif len(cheap) == len(moves) or self._trials_left < 4:
            return moves, target
        floor = self._try(cheap)
        if floor > tolerance * _LEAST_MARGIN:
            return moves if max_slowdown == math.inf else [], target
        return cheap, max(target, min(floor * _NEAR, tolerance * (1 + _LEAST_MARGIN) / 2))

    def _shortest_prefix(self, moves: list[_Move], target: float, limit: float) -> tuple[list[_Move], float]:
        """The fewest leading moves that reach `target`. Up to `limit` is accepted where that saves time."""
        spent = [0.0, *itertools.accumulate(move.cost for move in moves)]
        errors = {0: self._error}
        failing, passing = 0, len(moves) + 1
        if moves and self._known.get(tuple(moves), math.inf) <= target:
            passing, errors[len(moves)] = len(moves), self._try(moves)
        # Once something has passed, the bisection goes to its end, or a last large step would stay in the plan.
        while passing - failing > 1 and (passing <= len(moves) or self._trials_left > 0):
            # Start small: most models need little.
            aim = max(3 * spent[failing], _FIRST_TRY) if self._trials_left > 1 or passing <= len(moves) else math.inf
            if passing <= len(moves):
                if spent[passing] - spent[failing] < _WORTH_A_TRIAL:
                    break
                aim = min(aim, (spent[failing] + spent[passing]) / 2)
            count = min(max(bisect.bisect(spent, aim) - 1, failing + 1), passing - 1)
            errors[count] = self._try(moves[:count])
            saved = spent[passing] - spent[count] if passing <= len(moves) else 0.0
            passes = errors[count] <= target or (errors[count] <= limit and saved >= _WORTH_MARGIN)
            failing, passing = (failing, count) if passes else (count, passing)
        if passing > len(moves):
            lowest = min(errors.values())
            passing = min(count for count, error in errors.items() if error <= lowest * _NEAR)
        return moves[:passing], errors[passing]

    def _pruned(self, moves: list[_Move], error: float, target: float, limit: float) -> tuple[list[_Move], float]:
        """`moves` without the groups that turn out not to be needed, and the error then."""
        costs, gains = _by_group(moves, lambda move: move.cost), _by_group(moves, lambda move: move.gain)
        # fp32 attention is nearly free on short rows, but its cost grows with the square of a later batch's length.
        quadratic = {
            move.group for move in moves if move.policy is Policy.FP32 and self._profile[move.module].work.keys
        }
        for group in sorted(costs, key=lambda group: gains[group] / costs[group]):
            fewer = [move for move in moves if move.group != group]
            if self._with(fewer).policies == self._with(moves).policies:
                continue
            accepted = max(target, limit) if costs[group] >= _WORTH_MARGIN else target
            # Were these to pass where a plan with all of them has failed, that would be this batch's luck.
            has_failed = any(accepted < one < math.inf for tried, one in self._known.items() if {*fewer} <= {*tried})
            worth_a_trial = (costs[group] > _WORTH_A_TRIAL or group in quadratic) and not has_failed
            if self._trials_left and worth_a_trial and (found := self._try(fewer)) <= accepted:
                moves, error = fewer, found
        return moves, error

    def _ranked_moves(self) -> list[_Move]:
        """Every possible move, the best gain for its cost first."""
        profile = self._profile
        inside: dict[str | None, float] = defaultdict(float)
        for module in profile.values():
            inside[module.caller] = max(inside[module.caller], module.sensitivity)
        pinned = self._plan.overridden
        policies, top = self._plan.policies, max(inside.values(), default=0.0)
        moves: list[_Move] = []
        for name, module in profile.items():
            if name not in pinned and (module.flops or module.has_16bit_weights):
                # A caller's own products round its layers' outputs again. One that holds no layer, such as
                # a fused loss, cannot be scored, so it is tried early.
                score = module.sensitivity if module.leaf else max(module.sensitivity, inside[name]) or top
                moves += self._ladder(name, score, policies.get(name))
        return sorted(moves, key=lambda move: move.gain / move.cost, reverse=True)

    def _ladder(self, name: str, score: float, old: Policy | None) -> Iterator[_Move]:
        """The moves that take one module, whose policy is `old`, up to fp32."""
        fast = self._plan.fast
        spent, old = (0.0, fast) if old is None else (self._cost(name, old), old)
        for new in (policy for policy, one in REMEDIES.items() if one.is_searched and one.suits(self._profile[name])):
            removed = _variance(old, fast) - _variance(new, fast)
            if removed > 0 and width(new, fast) > width(old, fast):
                cost = self._cost(name, new)
                yield _Move(name, new, max(cost - spent, _LEAST), score**2 * removed)
                spent, old = cost, new

    def _try(self, moves: Sequence[_Move]) -> float:
        """The error after `moves`. Only the first time uses up a trial."""
        if tuple(moves) not in self._known:
            self._trials_left -= 1
            self._known[tuple(moves)] = self._measure(self._with(moves))
        return self._known[tuple(moves)]

    def _with(self, moves: Sequence[_Move]) -> Plan:
        reason = rounding_reason(self._error)
        entries = []
        for move in moves:
            figures = {"error": min(self._error, 1e6), "sensitivity": self._profile[move.module].sensitivity}
            entries.append(Entry(move.module, move.policy, "accuracy", reason, figures))
        return self._plan.widened(entries)


def _variance(policy: Policy, fast: Policy) -> float:
    return _VARIANCE[operand_format(policy, fast)] * (1.0 if rounds_result(policy) else _OPERANDS)


def _by_group(moves: Sequence[_Move], value: Callable[[_Move], float]) -> dict[tuple[str, Policy], float]:
    sums: dict[tuple[str, Policy], float] = defaultdict(float)
    for move in moves:
        sums[move.group] += value(move)
    return sums

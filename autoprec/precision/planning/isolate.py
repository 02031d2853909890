"""Finding the few modules that have to be in fp32, by trial alone: for faults and errors that no profile explains."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autoprec.core.plan.names import role

Group = tuple[str, ...]


def isolate(modules: Sequence[str], passes: Callable[[Sequence[str]], bool], budget: int) -> list[str] | None:
    """A small subset of `modules` for which `passes` holds, as it does not for none. None if even all fail.

    It halves the kinds of module first, and then the layers of those kinds that are left. `passes` is called at
    most `budget` times, and whatever could not be ruled out by then stays in.
    """

    def test(groups: Sequence[Group]) -> bool:
        nonlocal budget
        budget -= 1
        return budget >= 0 and passes([name for group in groups for name in group])

    def needed(given: list[Group], candidates: list[Group], given_is_new: bool) -> list[Group]:
        if given_is_new and test(given):
            return []
        if len(candidates) == 1:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        of_late = needed(given + early, late, True)
        return needed(given + of_late, early, bool(of_late)) + of_late

    kinds: dict[str, Group] = {}
    for name in modules:
        kinds[role(name)] = (*kinds.get(role(name), ()), name)
    if not (kinds and test(list(kinds.values()))):
        return None
    layers: list[Group] = [(name,) for kind in needed([], list(kinds.values()), False) for name in kind]
    return [name for (name,) in needed([], layers, False)]

"""The gradient error of a model's parts. Adam moves a weight as fast under a small gradient as under a large one."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from autoprec.core.plan.names import abbreviate
from autoprec.core.plan.profile import Profile
from autoprec.errors import name_some

# A part counts from this share of the trained weights on.
_SHARE = 0.01
# The error that a part may have, and the multiple of a looser tolerance that takes its place.
_LIMIT, _TOLERANCES = 0.2, 4


@dataclasses.dataclass(frozen=True)
class Part:
    """One or more trained tensors. Where fp32 has no gradient to speak of, both norms are 0."""

    name: str
    weights: int = 0
    # The squared norms of the gradient's distance from fp32's, and of fp32's.
    apart: float = 0.0
    size: float = 0.0

    @property
    def error(self) -> float:
        return math.sqrt(self.apart / self.size) if self.size else 0.0


def part_limit(tolerance: float) -> float:
    return max(_LIMIT, _TOLERANCES * tolerance)


def worst_part(tensors: Sequence[Part]) -> Part:
    """Among the modules that are large enough, and the worst tensors from anywhere that together are."""
    least = _SHARE * sum(tensor.weights for tensor in tensors)
    parts = [part for part in _modules(tensors).values() if part.weights >= least]
    names: list[str] = []
    weights = 0
    for tensor in sorted(tensors, key=lambda tensor: -tensor.error):
        names.append(tensor.name)
        weights += tensor.weights
        if weights >= least:
            # They count with the least of their errors.
            parts.append(dataclasses.replace(tensor, name=name_some(abbreviate(names)), weights=weights))
            break
    return max(parts, key=lambda part: part.error, default=Part(""))


def as_adam_sees(profile: Profile, tensors: Sequence[Part], limit: float) -> Profile:
    """`profile` with the sensitivities in the inexact parts raised as if their gradients were as large as the whole."""
    modules, total = _modules(tensors), sum(tensor.size for tensor in tensors)

    def factor(name: str) -> float:
        around = (modules[outer] for outer in _outwards(name) if outer in modules)
        return next((math.sqrt(total / part.size) for part in around if part.error > limit / 2), 1.0)

    return {name: dataclasses.replace(m, sensitivity=m.sensitivity * factor(name)) for name, m in profile.items()}


def _modules(tensors: Sequence[Part]) -> dict[str, Part]:
    members = defaultdict(list)
    for tensor in tensors:
        for name in _outwards(tensor.name.rpartition(".")[0]):
            members[name].append((tensor.weights, tensor.apart, tensor.size))
    return {name: Part(name, *map(sum, zip(*rows, strict=True))) for name, rows in members.items()}


def _outwards(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]

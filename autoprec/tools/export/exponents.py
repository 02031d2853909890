"""What a traced model demands of a folding, as plain values.

A folding multiplies each weight by two to the power of an unknown whole number. Every tensor in the model is then
its old self times two to the power of a weighted sum of those unknowns: its exponent.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Part:
    """Values of one weight that are multiplied together. Each part has an unknown."""

    weight: str
    dim: int = 0
    channels: bytes | None = None
    """A flag for each index along `dim`, where a layer computes several things at once. None for the whole weight."""
    offset: float = 0.0
    """What the model adds to the weight before using it. The sum is what gets multiplied."""

    def overlaps(self, other: Part) -> bool:
        if self.channels is None or other.channels is None or self.dim != other.dim:
            return True
        return any(a and b for a, b in zip(self.channels, other.channels, strict=True))


@dataclasses.dataclass(frozen=True)
class Exponent:
    """A weighted sum of unknowns. The empty sum belongs to a tensor that no folding changes."""

    terms: frozenset[tuple[Any, float]] = frozenset()

    @classmethod
    def of(cls, unknown: Hashable) -> Exponent:
        return cls(frozenset({(unknown, 1.0)}))

    def __add__(self, other: Exponent) -> Exponent:
        terms = dict(self.terms)
        for unknown, factor in other.terms:
            terms[unknown] = terms.get(unknown, 0.0) + factor
        return Exponent(frozenset(term for term in terms.items() if term[1]))

    def __mul__(self, number: float) -> Exponent:
        return Exponent(frozenset((unknown, factor * number) for unknown, factor in self.terms if number))

    def __sub__(self, other: Exponent) -> Exponent:
        return self + other * -1

    def __bool__(self) -> bool:
        return bool(self.terms)

    def value(self, solution: Mapping[Any, int]) -> float:
        return sum(factor * solution.get(unknown, 0) for unknown, factor in self.terms)


UNCHANGED = Exponent()


@dataclasses.dataclass(frozen=True)
class Place:
    """An operator in a module, for messages."""

    module: str
    operator: str


@dataclasses.dataclass(frozen=True)
class Stored:
    """Tensors that the fp16 model holds in fp16, in one module and with one exponent."""

    module: str
    exponent: Exponent
    is_weight: bool


@dataclasses.dataclass(frozen=True)
class Magnitudes:
    peak: float
    coarseness: float
    """The finest step that fp16 has for these values, as a share of a typical one, times their influence."""


@dataclasses.dataclass(frozen=True)
class Epsilon:
    """A small number that a norm adds to a variance, which has this exponent."""

    module: str
    value: float
    variance: Exponent


@dataclasses.dataclass
class Demands:
    """A folding leaves the function as it was if all of `equal` and `pinned` are zero, and epsilons keep pace."""

    equal: dict[Exponent, None] = dataclasses.field(default_factory=dict)
    """Differences between the exponents of tensors that are added or compared, in a fixed order."""
    pinned: dict[Exponent, Place] = dataclasses.field(default_factory=dict)
    """Exponents of tensors whose scale matters: the input of a softmax, say, or the model's output."""
    stored: dict[Stored, Magnitudes] = dataclasses.field(default_factory=dict)
    epsilons: dict[Epsilon, float] = dataclasses.field(default_factory=dict)
    """With the share of the sum that each makes up."""

    def equate(self, first: Exponent, second: Exponent, place: Place) -> None:
        if not (difference := first - second):
            return
        if not (first and second):
            # The last place is the most telling: the softmax, and not the mask that is added before it.
            self.pinned[first or second] = place
        elif dict(first.terms).keys() == dict(second.terms).keys():
            # Such as x + x ** 3.
            self.pinned.setdefault(difference, Place(place.module, "a polynomial"))
        else:
            self.equal[difference] = None

    def store(self, key: Stored, found: Magnitudes, influence: float) -> None:
        known = self.stored.get(key, Magnitudes(0.0, 0.0))
        self.stored[key] = Magnitudes(max(known.peak, found.peak), max(known.coarseness, found.coarseness * influence))

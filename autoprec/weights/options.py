"""What an update needs from whoever drives it, and what it reports back."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Figures:
    # The share of one update that stock would have kept.
    kept: float | None = None
    # The distance to fp32's update as a share of that, and the most of it that rounding without bias explains.
    error: float | None = None
    noise: float = 0.0


@dataclasses.dataclass(frozen=True)
class Options:
    # The setting `compile_update`.
    compile: bool | str = "auto"
    # Gives a value from each rank that holds the same weights, since those must all round alike.
    from_replicas: Callable[[Any], list[Any]] = lambda value: [value]
    # Gets a sentence for the user, and a level of `logging`.
    say: Callable[[str, int], None] = lambda text, level: logging.getLogger("autoprec").log(level, "autoprec: %s", text)
    # With this, updates are measured from time to time, and as soon as possible until it `has_figures`.
    on_figures: Callable[[Figures], None] | None = None
    has_figures: bool = False
    # Gets the seconds that this update has taken, and those that stock's would have. On a GPU that costs host syncs.
    on_times: Callable[[float, float], None] | None = None

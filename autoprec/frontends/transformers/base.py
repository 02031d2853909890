"""The base of the Trainer mixins: Trainer's members for a type checker, and nothing at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    TrainerPart = Any
else:

    class TrainerPart:
        pass

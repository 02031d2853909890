"""`CompiledUpdates`: which weights are updated by the compiled kernel, once that has passed its test."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from autoprec.runtime import compiled_adam
from autoprec.runtime.piecewise import Shortcut
from autoprec.runtime.stored_weight import Span, StoredWeight
from autoprec.tuning.context import Context

# Compiling takes some seconds, which a smaller model or a shorter run would not win back.
_LEAST_WEIGHTS, _LEAST_STEPS = 2**26, 32


class CompiledUpdates:
    """Unless compiling fails, the choice follows from the optimizer's state, so that a resumed run repeats it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._tested: set[tuple[torch.device, int, bool]] = set()
        self._has_failed = False

    def shortcut(self, weights: Sequence[StoredWeight]) -> Shortcut:
        """For one step of an optimizer, which updates these."""
        chosen = [] if self._has_failed else list(filter(compiled_adam.suits, self._worthwhile(weights)))
        for formats in dict.fromkeys((one.weight.device, one.width, one.is_packed) for one in chosen):
            if formats not in self._tested and not self._has_failed:
                self._test(formats)
        known = set(chosen)

        def update(weight: StoredWeight, most: int) -> Iterable[Span]:
            if self._has_failed or weight not in known:
                return weight.spans(most)
            return compiled_adam.update(weight, most, self._give_up)

        return update

    def _worthwhile(self, weights: Sequence[StoredWeight]) -> Sequence[StoredWeight]:
        if (setting := self._context.config.compile_update) != "auto":
            return weights if setting else []
        on_gpu = [one for one in weights if one.weight.is_cuda]
        is_large = sum(one.weight.numel() for one in on_gpu) >= _LEAST_WEIGHTS
        return [one for one in on_gpu if is_large and one.steps >= _LEAST_STEPS]

    def _test(self, formats: tuple[torch.device, int, bool]) -> None:
        context = self._context
        self._tested.add(formats)
        context.journal.once("storage", "the update of the 16-bit weights is being compiled, which takes some seconds.")
        if fault := next(filter(None, context.from_replicas(compiled_adam.fault_on(*formats))), None):
            self._give_up(fault)

    def _give_up(self, fault: str) -> None:
        self._has_failed = True
        message = f"the update goes on in eager operations, which are as exact and slower. It was not compiled: {fault}"
        self._context.journal.once("storage", message)

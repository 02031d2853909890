"""`AuxiliaryCall`: a call of an auxiliary model that no repeatable pass surrounds, held against fp32 on its own."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import version
from autoprec.backends.choice import backend_of
from autoprec.capture.checked_call import CheckedCall, for_measuring
from autoprec.capture.other_models.guard import AuxiliaryGuard
from autoprec.core.code import autocast_dtype
from autoprec.core.guard import GuardedCall, for_this_thread
from autoprec.core.ranks import Ranks
from autoprec.core.tensors import copied, floats, is_cache
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.snapshots.caches import saved_cache
from autoprec.precision.snapshots.snapshot import Restore
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.diagnosis import Diagnosis
from autoprec.precision.tuning.outputs import Use, fit_outputs, judged_outputs

# After this many calls in a row that no plan has saved, only every tenth is looked into.
_PATIENCE = 3


class AuxiliaryCall(CheckedCall):
    """It is judged by the outputs of the model's modules, since a method may hand back an object or integers."""

    def __init__(self, context: Context, guard: AuxiliaryGuard, call: GuardedCall) -> None:
        ranks = Ranks(context.ranks.device, together=backend_of([guard.model.root]).calls_need_all_ranks)
        prober = dataclasses.replace(context.prober, snapshots=guard.model.snapshots, ranks=ranks)
        context = dataclasses.replace(context, prober=prober)
        super().__init__(context, Batch(self._measured_pass), torch.is_grad_enabled(), set())
        self._guard, self._model, self._call = guard, guard.model, call
        self._ambient = autocast_dtype(guard.model.device.type)
        self._peaks: list[torch.Tensor] = []
        self._is_unmeasured = False

    def run(self) -> Any:
        guard, call = self._guard, self._call
        self._call = call.with_inputs(copied(call.inputs)) if guard.changes_inputs else call
        versions = list(map(version, floats(call.inputs)))

        def first() -> Any:
            outputs = guard.run(call)
            guard.changes_inputs |= versions != list(map(version, floats(call.inputs)))
            return outputs

        outputs = self.outputs(first, lambda: guard.run(call.with_inputs(copied(self._call.inputs))))
        if problem := self.cause or (self._is_unmeasured and "cannot be held against fp32."):
            self.context.journal.once("helper", f"a call of the {self._model} {problem}", logging.WARNING)
        return outputs

    def measure(self) -> None:
        """Widen the plan until this call is within range, and its outputs are close to fp32's."""
        with self._profiled():
            error = fit_outputs(self.context, self._probe, Use.ASSISTING, True, self._model.precision.fast)
        self._is_unmeasured = error is None

    def _attempt(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        self._peaks = []
        with for_this_thread(peaks=self._peaks):
            outputs, is_finite = super()._attempt(run)
        self._guard.failures *= not is_finite
        return outputs, is_finite

    def _is_finite(self, outputs: Any) -> bool:
        return not isinstance(outputs, Exception) and all(map(math.isfinite, self.context.ranks.mean(self._peaks)))

    def _may_repair(self) -> bool:
        self._guard.failures += 1
        return self._guard.failures <= _PATIENCE or self._guard.failures % 10 == 0

    def _saved_state(self) -> list[Restore]:
        snapshots, caches = self._model.snapshots, filter(is_cache, self._call.arguments)
        return [*map(saved_cache, caches), *([snapshots.state()] if self._model.is_training else [])]

    def _diagnose(self, thorough: bool) -> Diagnosis:
        with self._profiled():
            found = super()._diagnose(thorough)
        if found.widened and not found.incurable:
            self.measure()
        return found

    def _measured_pass(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        ambient, peaks = None if self._model.precision.is_reference else self._ambient, list[torch.Tensor]()
        with torch.autocast(self._model.device.type, ambient, ambient is not None), for_this_thread(peaks=peaks):
            return judged_outputs(self._guard.run(for_measuring(self._call, self._call.inputs))), peaks

    @contextlib.contextmanager
    def _profiled(self) -> Iterator[None]:
        """The run's profiles cover the model meanwhile."""
        try:
            with patched(self._model, "in_step", True):
                self.context.models.scan()
                yield
        finally:
            self.context.models.scan()

"""`Call`: a forward pass whose outputs go to the user, as in evaluation, generation or an open loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from autoprec.planning.policy import Policy
from autoprec.profiling.probe import Batch, is_broken
from autoprec.profiling.trace import is_overflow_error
from autoprec.runtime.fp32 import InFp32
from autoprec.session import causes
from autoprec.session.tools import Tools


class Call:
    """Made before the pass and finished after it, so that the model itself can run in between under torch.compile.

    `probe` is what gets profiled: the pass itself, or a cheaper one through the same modules.
    """

    def __init__(self, tools: Tools, probe: Batch, training: bool) -> None:
        self.tools, self.training = tools, training
        self._probe = dataclasses.replace(probe, run=_without_graph(probe.run), trains=False)
        self._rewind, self._restore = tools.prober.snapshots.randomness(), tools.prober.snapshots.state()

    def profile(self) -> None:
        """Fit the plan beforehand, since a model can hide an overflow from the check on its outputs."""
        prober = self.tools.prober
        reference = prober.reference(self._probe)
        if reference.finite:
            self.tools.tuner.fit(prober, self._probe, reference, 1.0, calibrate=False)

    def finish(self, outputs: Any, again: Callable[[], Any]) -> tuple[Any, str | None]:
        """`outputs` if they are finite, and otherwise those of a replay. They may be the pass's exception.

        For a batch that fails in fp32 too, the cause comes with them.
        """
        if isinstance(outputs, BaseException) and not is_overflow_error(outputs):
            raise outputs
        if not self._is_broken(outputs):
            return outputs, None
        prober, tuner, journal = self.tools.prober, self.tools.tuner, self.tools.journal
        self._undo()
        reference = prober.reference(self._probe)
        if not reference.finite:
            cause, outputs = causes.explain(prober, self._probe, reference), again()
            if self.training:
                self._restore()
            return outputs, cause
        obstacle = tuner.repair(prober, self._probe, reference).obstacle
        outputs = again()
        if tuner.plan.dtype is Policy.FP32 or not self._is_broken(outputs):
            return outputs, None
        self._undo()
        if self.training:
            raise journal.stop(f"step {journal.step} overflows: {obstacle or 'no plan keeps it finite.'}")
        with prober.in_fp32(), InFp32():
            return again(), None

    def _is_broken(self, outputs: Any) -> bool:
        ranks = self.tools.ranks
        return ranks.mean([is_broken(outputs, ranks.device) | isinstance(outputs, BaseException)])[0] > 0

    def _undo(self) -> None:
        self._rewind()
        self._restore()


def attempt(function: Callable[[], Any]) -> Any:
    """The function's result, or its exception, for `Call.finish` to judge."""
    try:
        return function()
    except Exception as error:
        return error


def _without_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        # Inference mode would hide the single operations from the profiler.
        with torch.inference_mode(False), torch.no_grad():
            return function()

    return run

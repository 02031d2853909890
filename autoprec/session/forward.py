"""Recovery for a forward pass whose outputs go to the user: evaluation, generation, an open loop."""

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
from autoprec.session.run import Run


class Forward:
    """One pass, in two halves so that the model itself can run between them under torch.compile.

    `probe` is what gets profiled: the pass itself, or a cheaper one through the same modules.
    """

    def __init__(self, run: Run, probe: Batch, together: bool, training: bool = False) -> None:
        # True once the batch has turned out to fail in fp32 too.
        self.bad = False
        self._run, self.training = run, training
        self._probe = dataclasses.replace(probe, run=_without_graph(probe.run), trains=False)
        # Ranks may evaluate different numbers of batches, but under FSDP they cannot run alone.
        ranks = dataclasses.replace(run.prober.ranks, together=together or run.prober.models.sharded)
        self._prober = dataclasses.replace(run.prober, ranks=ranks)
        self._rewind, self._restore = run.prober.snapshots.randomness(), run.prober.snapshots.state()

    def profile(self) -> None:
        """Fit the plan beforehand, since a model can hide an overflow from the check on its outputs."""
        reference = self._prober.reference(self._probe)
        if reference.finite:
            self._run.tuner.fit(self._prober, self._probe, reference, 1.0, calibrate=False)

    def finish(self, outputs: Any, again: Callable[[], Any]) -> Any:
        """`outputs` if they are finite, and otherwise those of a replay. They may be the pass's exception."""
        if isinstance(outputs, BaseException) and not is_overflow_error(outputs):
            raise outputs
        if not self._is_broken(outputs):
            return outputs
        run, prober = self._run, self._prober
        self._undo()
        reference = prober.reference(self._probe)
        if not reference.finite:
            self.bad = True
            run.bad_batch(causes.explain(prober, self._probe, reference), self.training)
            outputs = again()
            if self.training:
                self._restore()
            return outputs
        obstacle = run.tuner.repair(prober, self._probe, reference).obstacle
        outputs = again()
        if run.tuner.plan.dtype is Policy.FP32 or not self._is_broken(outputs):
            return outputs
        self._undo()
        if self.training:
            raise run.journal.stop(f"step {run.journal.step} overflows: {obstacle or 'no plan keeps it finite.'}")
        with prober.in_fp32(), InFp32():
            return again()

    def _is_broken(self, outputs: Any) -> bool:
        ranks = self._prober.ranks
        return ranks.mean([is_broken(outputs, ranks.device) | isinstance(outputs, BaseException)])[0] > 0

    def _undo(self) -> None:
        self._rewind()
        self._restore()


def _without_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        # Inference mode would hide the single operations from the profiler.
        with torch.inference_mode(False), torch.no_grad():
            return function()

    return run


def attempt(function: Callable[[], Any]) -> Any:
    """The function's result, or the exception by which it refused a constant."""
    try:
        return function()
    except RuntimeError as error:
        if not is_overflow_error(error):
            raise
        return error

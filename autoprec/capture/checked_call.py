"""`CheckedCall`: a forward pass whose outputs go to the user's code, and the remedies for one that overflows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autoprec.core.guard import GuardedCall, Inputs
from autoprec.core.own_errors import tolerated
from autoprec.core.tensors import copied, is_cache, map_tensors, tensors_in, with_values
from autoprec.precision.profiling.agreement import failing_together
from autoprec.precision.profiling.fp32 import InFp32
from autoprec.precision.profiling.probe import Batch, OutputKey, is_broken
from autoprec.precision.snapshots.caches import following_the_plan, forked, saved_cache
from autoprec.precision.snapshots.snapshot import Restore
from autoprec.precision.tuning import causes
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.diagnosis import Diagnosis, Examination
from autoprec.precision.tuning.ladder import Failure


class CheckedCall:
    """The caller sees an infinity or a NaN only where fp32 has one too.

    `probe` is what gets profiled: the pass itself, or a cheaper one through the same modules. A backward pass may
    follow one that `trains`. `masked` has the outputs that are known to hold a mask's -inf, and gains those that this
    call learns of. `caches` are the key-value caches that the pass adds to.
    """

    def __init__(
        self, context: Context, probe: Batch, trains: bool, masked: set[OutputKey], caches: Sequence[Any] = ()
    ) -> None:
        self.context, self.trains, self._caches = context, trains, caches
        # Whether to compute in fp32 from the start.
        self.is_exact = False
        # Sees finite outputs, and may ask for a repeat. It then returns what fits the plan for that.
        self.review: Callable[[Any], Callable[[], object] | None] = lambda outputs: None
        # Why the outputs are not finite, if they are not. It goes on from "a batch".
        self.cause: str | None = None
        self._probe, self._masked = probe.forward_only(), masked
        self._examination = Examination(context, self._probe)

    def outputs(self, run: Callable[[], Any], again: Callable[[], Any]) -> Any:
        """Those of `run` if they are finite, which takes one host sync. Otherwise those of `again`, after a remedy."""
        rewind, restores = self.context.prober.snapshots.randomness(), self._saved_state()
        if self.is_exact:
            # 16 bits may still have the memory for it, or else raise what is the caller's to see.
            together = failing_together(self.context.ranks)
            with tolerated(), together, self._in_fp32(), following_the_plan(self._caches):
                return again()
            _undo([rewind, *restores])
        outputs, is_finite = self._attempt(run)
        if not is_finite and self._may_repair():
            failure = _FailedCall(self, outputs, again, [rewind, *restores])
            # The graph of the failed outputs should go as soon as there are others.
            outputs = None
            self.cause = None if failure.recover() else failure.cause
            outputs = failure.outputs
        if not (self.cause or isinstance(outputs, Exception)) and (refit := self.review(outputs)):
            _undo([rewind, *restores])
            refit()
            return self.outputs(again, again)
        # Or a batch norm's statistics would keep the NaN.
        _undo(restores if self.cause and self.trains else [])
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    def _attempt(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """The outputs or the exception, and whether they are finite on every rank."""
        try:
            outputs = run()
        except Exception as error:
            if not self.context.prober.may_be_precision(error):
                raise
            outputs = error
        return outputs, self._is_finite(outputs)

    # A call of an auxiliary model has its own forms of these.

    def _is_finite(self, outputs: Any) -> bool:
        ranks = self.context.ranks
        return not ranks.mean([is_broken(outputs, ranks.device, self._masked) | isinstance(outputs, Exception)])[0]

    def _may_repair(self) -> bool:
        return True

    def _saved_state(self) -> list[Restore]:
        return [self.context.prober.snapshots.state(), *map(saved_cache, self._caches)]

    def _diagnose(self, thorough: bool) -> Diagnosis:
        found = self._examination.diagnose(thorough)
        self._masked |= found.masked
        return found

    @contextlib.contextmanager
    def _in_fp32(self) -> Iterator[None]:
        with self.context.prober.in_fp32(), self.context.models.no_autocast(), InFp32():
            yield


class _FailedCall(Failure):
    def __init__(self, call: CheckedCall, outputs: Any, again: Callable[[], Any], restores: list[Restore]) -> None:
        self._call, self._again, self._restores = call, again, restores
        # Of the last attempt, or its exception.
        self.outputs = outputs
        self._raises_in_fp32 = False

    @property
    def cause(self) -> str | None:
        """Why nothing has helped. An exception that fp32 has too speaks for itself."""
        found = self.found
        if found.unmeasured:
            return None if self._raises_in_fp32 else causes.not_examined(found.unmeasured)
        incurable = found.incurable or "it fails only with its dropout masks."
        return found.bad_batch or f"is not finite under any plan: {incurable}"

    def under_a_wider_plan(self, thorough: bool) -> bool:
        _undo(self._restores)
        self.found = self._call._diagnose(thorough)
        self._raises_in_fp32 = bool(self.found.unmeasured) and isinstance(self.outputs, Exception)
        if self._raises_in_fp32:
            return False
        self.outputs, is_finite = self._repeat()
        return is_finite

    def in_fp32(self) -> bool:
        if self._raises_in_fp32:
            return False
        _undo(self._restores)
        trains = self._call.trains
        with self._call._in_fp32(), torch.set_grad_enabled(torch.is_grad_enabled() and not trains):
            exact, is_finite = self._repeat()
        if not is_finite or (trains and isinstance(self.outputs, Exception)):
            return False
        self.outputs = _with_nan_gradients(self.outputs, exact) if trains else exact
        return True

    def _repeat(self) -> tuple[Any, bool]:
        with following_the_plan(self._call._caches):
            return self._call._attempt(self._again)


def for_measuring(call: GuardedCall, inputs: Inputs) -> GuardedCall:
    """`call` on a copy of `inputs` that has no graph, and caches of its own."""
    args, kwargs = copied(map_tensors(torch.Tensor.detach, inputs, deep=True))
    args = tuple(forked(value) if is_cache(value) else value for value in args)
    return call.with_inputs((args, {key: forked(one) if is_cache(one) else one for key, one in kwargs.items()}))


def _undo(restores: list[Restore]) -> None:
    for restore in restores:
        restore()


def _with_nan_gradients(outputs: Any, exact: Any) -> Any:
    """fp32's values on the graph of the 16-bit `outputs`. A backward pass cannot follow a call into fp32, so it is
    made to fail. A measured step then replays the whole batch in fp32, and a steady one is skipped."""
    sources = tensors_in(outputs, deep=True)

    def joined(values: torch.Tensor) -> torch.Tensor:
        source = next(sources, values)
        return with_values(source * math.nan, values) if source.requires_grad else values

    return map_tensors(joined, exact, deep=True)

"""`LossCode`: when the user's code between the models' calls is recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from autoprec._compat.features import Feature, lacking
from autoprec.planning.names import LOSS
from autoprec.planning.plan import Entry
from autoprec.planning.policy import Policy
from autoprec.replay.recorder import Recorder
from autoprec.replay.snapshot import Snapshots
from autoprec.runtime.guard import GuardedCall, this_thread
from autoprec.tuning.context import Context


class LossCode:
    """Recording begins where a front end says that the user's code does, or else at the first call of a model that
    trains, and ends at the backward pass. `is_measured` says whether the step under way is held against fp32."""

    def __init__(self, context: Context, is_measured: Callable[[], bool]) -> None:
        self._context, self._is_measured = context, is_measured
        self.recorder = Recorder(context.models, context.prober.snapshots, self._widen)
        # Whether the models' calls are guarded, without which a record would hold their insides.
        self.is_guarded = False
        # Whether a replay has given a real pass's gradients. None until one has been tried.
        self.is_faithful: bool | None = None
        # For messages: the batch that is being recorded, if the front end knows it.
        self.inputs: Mapping[str, Any] = {}
        # The policies and fusions under which the recording's first call that trains was made.
        self._policies: object = None

    @property
    def is_thorough(self) -> bool:
        """Whether the next record is going to be replayed, whatever becomes of its step."""
        return self.is_faithful is None or self._is_measured()

    @property
    def records(self) -> bool:
        is_wanted = self.is_guarded and self._context.tuner.plan.dtype is not Policy.FP32 and this_thread.run is None
        return is_wanted and not lacking(Feature.RECORDS)

    @contextlib.contextmanager
    def running(self, inputs: Any, trains: bool) -> Iterator[Callable[[], Any]]:
        """Surrounds the user's code for one batch. If that `trains`, recording goes on until its backward pass."""
        is_outermost, thorough = not self.recorder.is_on, trains and self.is_thorough
        if not self.records:
            yield self.stop
            return
        self.inputs = inputs if isinstance(inputs, Mapping) else self.inputs
        self.recorder.start(thorough, in_loss=True)
        try:
            # No operation of a compiled function can be recorded.
            with torch.compiler.set_stance("force_eager") if thorough else contextlib.nullcontext():
                yield self.stop
        except BaseException:
            self.stop()
            raise
        if is_outermost and not trains:
            self.stop()

    def call(
        self,
        call: GuardedCall,
        run: Callable[[], Any],
        snapshots: Snapshots | None,
        trains: bool,
        is_auxiliary: bool = False,
    ) -> Any:
        """Make a model's call through `run`. For `snapshots`, see `Recorder.call`."""
        models = self._context.models
        # An auxiliary model's call may come first in a step. So may the trained one's without gradients, though
        # that is mostly an evaluation.
        may_lead_to_a_loss = is_auxiliary or self._is_measured() or models.loss.wide
        if self.records and (trains or (models.is_training and may_lead_to_a_loss)) and not this_thread.inside:
            self.recorder.start(self.is_thorough, in_loss=trains)
        outputs = self.recorder.call(call, run, snapshots)
        if trains and self._policies is None:
            self._policies, self.inputs = (models.policies, models.precision.fusions), self.inputs or call.inputs[1]
        return outputs

    def stop(self) -> bool:
        """End the recording. True if the plan has changed in the middle of it."""
        self.recorder.stop()
        models = self._context.models
        policies, self._policies, self.inputs = self._policies, None, {}
        return policies is not None and policies != (models.policies, models.precision.fusions)

    def _widen(self, reason: str, peak: float) -> None:
        entry = Entry(LOSS, Policy.FP32, "overflow", reason, {"peak": peak})
        self._context.adopt_alone(self._context.tuner.plan.widened([entry]))

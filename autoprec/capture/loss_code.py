"""`LossCode`: when the user's code between the models' calls is recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from autoprec._compat.features import Feature, lacking
from autoprec.capture.recorder import Recorder
from autoprec.core.code import outside_code
from autoprec.core.guard import GuardedCall, this_thread
from autoprec.core.plan.names import LOSS
from autoprec.core.plan.plan import Entry
from autoprec.core.plan.policy import Policy
from autoprec.core.sizes import Sizes, largest, sizes_of
from autoprec.core.tensors import DTYPES
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.snapshots.snapshot import Snapshots
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.verifier import Verifier


class LossCode:
    """Recording begins where a front end says that the user's code does, or else at the first call of a model that
    trains, and ends at the backward pass. A steady step is not recorded."""

    def __init__(self, context: Context, verifier: Verifier) -> None:
        self._context, self._verifier = context, verifier
        self.recorder = Recorder(context.models, context.prober.snapshots, self._widen)
        # Whether a replay has given a real pass's gradients. None until one has been tried.
        self.is_faithful: bool | None = None
        # Whether a model has been called during a backward pass.
        self.calls_in_backward = False
        # For messages: the batch that is being recorded, if the front end knows it.
        self.inputs: Mapping[str, Any] = {}
        # The largest inputs of the calls that train, since the last backward pass.
        self.sizes: Sizes = {}
        # The policies and fusions under which the first of those calls was made.
        self._policies: object = None
        # On a CPU, the code between a call and its backward pass needs CUDA's rules, whether or not it is recorded.
        self._rehearsal = contextlib.ExitStack()

    @property
    def records(self) -> bool:
        """Whether the next batch may be replayed. Any other is at most held to the plan."""
        return self._verifier.is_measured or self._verifier.is_measured_at_once(self.sizes)

    @property
    def can_record(self) -> bool:
        """Without guards on the models' calls, a record would hold their insides."""
        is_wanted = self._context.models.is_guarded and self._context.tuner.plan.dtype is not Policy.FP32
        return is_wanted and this_thread.run is None and not lacking(Feature.RECORDS)

    @contextlib.contextmanager
    def running(self, inputs: Any, trains: bool) -> Iterator[Callable[[], Any]]:
        """Surrounds the user's code for one batch. If that `trains`, recording goes on until its backward pass."""
        is_outermost, records = not self.recorder.is_on, trains and self.records
        self.inputs = inputs if isinstance(inputs, Mapping) else self.inputs
        if self.can_record and (self._is_needed or not trains):
            self.recorder.start(records, in_loss=True)
        try:
            # No operation of a compiled function can be recorded.
            with torch.compiler.set_stance("force_eager") if records and self.can_record else contextlib.nullcontext():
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
        if trains:
            with outside_code():
                self.sizes = largest([self.sizes, sizes_of(call.module, call.inputs)])
        # An auxiliary model's call may come first in a step. So may the trained one's without gradients, though
        # that is mostly an evaluation.
        may_lead_to_a_loss = is_auxiliary or self._verifier.is_due or models.loss.wide
        is_in_step = trains or (models.is_training and may_lead_to_a_loss)
        if is_in_step and not this_thread.inside and self._is_needed and self.can_record:
            self.recorder.start(self.records, in_loss=trains)
        outputs = self.recorder.call(call, run, snapshots)
        if trains and self._policies is None:
            self._policies, self.inputs = (models.policies, models.precision.fusions), self.inputs or call.inputs[1]
            self._rehearsal.enter_context(rehearsal(models.precision.device_type, DTYPES[models.precision.fast]))
        return outputs

    def stop(self) -> bool:
        """End the recording. True if the plan has changed in the middle of it."""
        self.recorder.stop()
        self._rehearsal.close()
        models = self._context.models
        policies, self._policies, self.inputs, self.sizes = self._policies, None, {}, {}
        return policies is not None and policies != (models.policies, models.precision.fusions)

    def forget(self, weights: Iterable[torch.Tensor] | None = None) -> None:
        """Stop, and see `Recorder.forget`."""
        self.stop()
        self.recorder.forget(weights)

    @property
    def _is_needed(self) -> bool:
        return self.records or self._context.models.loss.wide

    def _widen(self, reason: str, peak: float) -> None:
        entry = Entry(LOSS, Policy.FP32, "overflow", reason, {"peak": peak})
        self._context.adopt_alone(self._context.tuner.plan.widened([entry]))

"""Drop-in Trainers: `AutoPrecTrainer`, `AutoPrecSeq2SeqTrainer`, and `with_autoprec` for any other."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any, TypeVar

from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from transformers import Seq2SeqTrainer, Trainer

from autoprec._compat.patching import patched
from autoprec.core import registry
from autoprec.core.config import ConfigSource, config_from_environment, load_config
from autoprec.core.tensors import copied
from autoprec.core.trees import unwrap
from autoprec.errors import AutoPrecError
from autoprec.frontends import unmanaged
from autoprec.frontends.accelerate.managed import ManagedAccelerator, why_unsupported_on
from autoprec.frontends.accelerate.sharding import shard_on_cpu
from autoprec.frontends.pytorch import AutoPrec, engine_over
from autoprec.frontends.transformers import construction
from autoprec.frontends.transformers.checkpoints import CheckpointMixin
from autoprec.frontends.transformers.data_parallel import SerialDataParallel
from autoprec.frontends.transformers.logs import LogMixin
from autoprec.frontends.transformers.steps import (
    TrainingSteps,
    attention_that_repads,
    intercepting_loss,
    runs_user_code,
)
from autoprec.frontends.transformers.trl import TrlMixin
from autoprec.session.session import Batch, Role, Session

T = TypeVar("T", bound=type)
# By the id of the base class. That may be a function's own, and hold a teacher in its closure.
_subclasses: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@unmanaged.while_managed
class _Mixin(TrlMixin, LogMixin, CheckpointMixin):
    """Goes in front of a Trainer class."""

    # Why it works as a stock one does, if it does. Empty if that needs no word.
    _unsupported: str | None = None
    # The id of the reference model that the session has.
    _twin = 0

    def __init__(self, *args: Any, autoprec: ConfigSource = None, **kwargs: Any) -> None:
        self._autoprec_config = config_from_environment() if autoprec is None else load_config(autoprec)
        models = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        if unsupported := next(filter(None, map(unmanaged.why_unsupported, models)), None):
            self._stand_aside(unsupported)
        with construction.master_weights_kept(self, models if self._unsupported is None else []):
            super().__init__(*args, **kwargs)
        if self._unsupported is None:
            if not hasattr(Trainer, "_validate_args"):
                construction.tell_of_one_gpu(self.args, self)
            # Mistakes in the settings show now, not when training starts.
            self._bound_session()
        else:
            registry.leave_alone(self.model)

    @property
    def autoprec(self) -> AutoPrec:
        """The engine."""
        if self._unsupported is not None:
            raise AutoPrecError(f"this run is without autoprec: {self._unsupported or 'it was taken off'}.")
        self._bound_session()
        return self._autoprec_engine

    def take_off(self) -> None:
        """For `autoprec.disable`."""
        self._stand_aside("")

    def _stand_aside(self, reason: str) -> None:
        self._unsupported = reason
        if isinstance(accelerator := vars(self).get("accelerator"), ManagedAccelerator):
            accelerator.stand_aside(reason)
        elif reason:
            unmanaged.tell(reason)

    def _bound_session(self) -> Session:
        """The session, with the Trainer's present models in it."""
        # `model_init` makes a new model for each run.
        if self.accelerator._session.status.models[:1] not in ([], [unwrap(self.model)]):
            self._begin_autoprec_session()
        session: Session = self.accelerator._session
        if not session.status.models:
            session.add(self.model, Role.TRAINED)
        reference = getattr(self, "ref_model", None)
        if isinstance(reference, nn.Module) and id(reference) != self._twin:
            # TRL may put an engine around it later.
            self._twin = id(reference)
            session.add(reference, Role.TWIN)
        return session

    def _begin_autoprec_session(self) -> None:
        self.accelerator.take_over(self._autoprec_config, self.args.output_dir, self._save_metrics)
        self._autoprec_engine, self._twin = engine_over(self.accelerator._session), 0

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if unsupported := construction.why_unsupported(self.args) or why_unsupported_on(self.accelerator):
            return self._stand_aside(unsupported)
        fsdp = construction.fsdp_settings(self.args)
        if shard_on_cpu(self.accelerator, fsdp and FullyShardedDataParallelPlugin(**fsdp)):
            self.is_fsdp_enabled = True
        self.accelerator.__class__ = ManagedAccelerator
        self._begin_autoprec_session()

    def _validate_args(self) -> None:
        # By now Trainer has counted a model that is split over GPUs as one, and sized no batch yet.
        construction.tell_of_one_gpu(self.args, self)
        super()._validate_args()

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        wrapped: nn.Module = super()._wrap_model(model, *args, **kwargs)
        return SerialDataParallel(model, self.args.n_gpu) if type(wrapped) is nn.DataParallel else wrapped

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        is_plain = self.accelerator.expects_plain_optimizer = construction.makes_plain_optimizer(self)
        if unsupported := unmanaged.why_unsupported(self.model, expects_plain_optimizer=is_plain):
            self._stand_aside(unsupported)
            registry.leave_alone(self.model)
            return super()._inner_training_loop(*args, **kwargs)
        session = self._bound_session()
        # DeepSpeed is yet to take the weights and the optimizer, and gives them other dtypes and groups.
        session.add_optimizer(None if self.is_deepspeed_enabled else self.optimizer, only=True)
        session.start(training=not self.is_deepspeed_enabled, audit=not self.is_deepspeed_enabled)
        start, steps = session.status.tally, TrainingSteps(self, session)
        repads = attention_that_repads() if session.config.fuse else contextlib.nullcontext()
        # A trainer may generate its batches, even before the first step.
        guards = session.guard(self.model, calls=False)
        try:
            with guards, session.computing(), self._true_logs(), patched(self, "training_step", steps), repads:
                output = super()._inner_training_loop(*args, **kwargs)
        except BaseException:
            # A notebook keeps the traceback, and with it this run, which must not take the next cell's models.
            session.finish(has_raised=True)
            raise
        session.finish(start)
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        session, settings = self._bound_session(), self.args
        if not self.is_in_train:
            # This may be what shards the model.
            self.accelerator.expects_plain_optimizer = construction.makes_plain_optimizer(self)
            session.start(training=False)
        # These would cast the model for good, and round its master weights. The plan runs it in 16 bits.
        with (
            patched(settings, "fp16_full_eval", False),
            patched(settings, "bf16_full_eval", False),
            self._eval_logs(),
            session.computing(),
            contextlib.nullcontext() if self.is_in_train else session.guard(self.model, calls=False),
        ):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        session, stock = self._bound_session(), super().prediction_step
        if runs_user_code(self, "prediction_step"):
            if not session.status.in_force:
                session.start(training=False)
            session.guard(model)
            with session.user_code(inputs, trains=False):
                return stock(model, inputs, prediction_loss_only, *args, **kwargs)
        result = None

        def predict(loss_only: bool = prediction_loss_only) -> Any:
            nonlocal result
            result = stock(model, copied(inputs), loss_only, *args, **kwargs)
            # Loss and predictions. The labels may hold NaN on purpose.
            return result[:2]

        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if self._generates_inputs():
            with intercepting_loss(self, lambda batch: session.infer(batch.run, batch)):
                predict()
        elif generates and "labels" not in inputs:
            predict()
        else:
            # Generation has its own guard, so the loss alone stands for such a batch in a profile.
            session.infer(predict, Batch(lambda: predict(prediction_loss_only or generates), inputs=inputs))
        return result

    def _generates_inputs(self) -> bool:
        """As GRPO does, in a step that must therefore never be repeated."""
        return type(self)._prepare_inputs is not Trainer._prepare_inputs


def with_autoprec(trainer_class: T) -> T:
    """A subclass of `trainer_class` that trains under autoprec.

    Args:
        trainer_class: `transformers.Trainer` or any subclass, such as TRL's. The result takes all its arguments, and
            `autoprec=`: an `AutoPrecConfig`, a dict of its fields, or the path of a YAML file with them.
    """
    if not (inspect.isclass(trainer_class) and issubclass(trainer_class, Trainer)):
        raise AutoPrecError(
            f"with_autoprec takes a subclass of transformers.Trainer, not {trainer_class!r}. "
            "Write with_autoprec(SFTTrainer)(model, ...)."
        )
    if issubclass(trainer_class, _Mixin):
        return trainer_class
    subclass: T | None = _subclasses.get(id(trainer_class))
    if subclass is None:
        name = f"AutoPrec{trainer_class.__name__}"
        subclass = _subclasses[id(trainer_class)] = unmanaged.subclass(name, _Mixin, trainer_class, module=__name__)
    return subclass


AutoPrecTrainer = with_autoprec(Trainer)
AutoPrecSeq2SeqTrainer = with_autoprec(Seq2SeqTrainer)

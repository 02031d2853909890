"""`Installation`: puts a run on its models and into the process, keeps it there as they change, and takes it off."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import nn

from autoprec._compat.torch_private import compiler_setting, metrics_hashed_by_identity
from autoprec.backends.deepspeed import Engine, beside_gathers
from autoprec.capture.other_models.finder import AuxiliaryFinder
from autoprec.capture.other_models.models import AuxiliaryModels
from autoprec.core import registry
from autoprec.core.plan.fusions import COMPILED
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import Policy
from autoprec.core.registry import PROTECTION
from autoprec.core.tensors import HALVES
from autoprec.core.trees import unwrap
from autoprec.persistence import plan_saving
from autoprec.precision.regions import regions
from autoprec.precision.regions.flash_stand_in import set_stand_ins
from autoprec.precision.regions.sampling import checked_sampling
from autoprec.precision.tuning import announcements
from autoprec.precision.tuning.audit import Audit
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.placement import Placement
from autoprec.precision.tuning.verifier import Verifier
from autoprec.session.engine_steps import EngineSteps
from autoprec.session.master_weights import MasterWeights
from autoprec.weights import merging
from autoprec.weights.fp32_copies import upcast_statistics

# An optimizer that others have passed by this many steps is idle, as a discriminator's may be for a long time.
_MOST_WAITED = 16


class Installation:
    def __init__(
        self,
        context: Context,
        placement: Placement,
        audit: Audit,
        verifier: Verifier,
        auxiliaries: AuxiliaryModels,
        finder: AuxiliaryFinder,
        drive: Callable[[Engine], EngineSteps],
    ) -> None:
        self._context, self._placement, self._audit, self._verifier = context, placement, audit, verifier
        self._auxiliaries, self._finder = auxiliaries, finder
        self._drive, self._engine_steps = drive, cast(EngineSteps | None, None)
        self.masters = MasterWeights(context)
        self.until_removed = contextlib.ExitStack()
        # How many weights were trainable when the run was last checked over, or None if that is due, and the ids of
        # those in 16 bits.
        self._checked_weights: int | None = None
        self._checked_halves: list[int] | None = []
        # The ids of the optimizers that have stepped since all last had.
        self._stepped: list[int] = []

    def note_new_model(self) -> None:
        self._checked_weights = None

    def place(self, plan: Plan, training: bool = False) -> None:
        """Fit the plan to the models' names. It does not touch the models."""
        context = self._context
        context.tuner.replace_plan(self._placement.place(plan, context.models, training))

    def start(self, training: bool, audit: bool, saved_plan: plan_saving.PlanSource | None, in_step: bool) -> None:
        """See `Session.start`. Fusions do not change `in_step`."""
        context, models, gradients = self._context, self._context.models, self._context.gradients
        if not models.in_force:
            self._patch_process()
        models.backend.prepare()
        self._follow(models.backend.engine)
        gradients.set_weights(())
        models.assign_roles(gradients.held)
        gradients.set_weights(models.named_parameters().values())
        if audit:
            self._audit.check_weights()
        # Two plans cannot be in force on one model.
        for protection in {vars(module).get(PROTECTION) for model in models.all for module in model.modules()}:
            if protection is not None and protection.session is not models.owner:
                protection.remove()
        if training:
            self.masters.upcast_where_needed()
            self._finder.search()
        self.masters.prepare()
        for model in () if models.backend.has_engine else models.all:
            upcast_statistics(model)
        for model in models.all if training else ():
            merging.install(model)
        self._auxiliaries.refresh()
        self.place(context.tuner.plan, training)
        self.apply(with_fusions=not in_step)
        plan_saving.put_savers_on(models, saved_plan or context.tuner)
        self._checked_weights = None

    def apply(self, with_fusions: bool = True) -> None:
        context = self._context
        context.models.apply(context.tuner.policies)
        if with_fusions:
            context.models.fuse(self._speedups if context.gradients.optimizers else ())

    def before_pass(self, in_step: bool, adds_to_gradients: bool) -> None:
        """Before a closure, or a guarded call, that a backward pass may follow."""
        if not in_step or self._checked_weights is None:
            self._restart_if_changed(in_step)
        if adds_to_gradients and self.masters.widen_sums():
            self._checked_halves = None

    def after_step(self, stepped: Iterable[object]) -> None:
        """Until each optimizer has had its step, a graph may be waiting whose checkpoints must repeat as they ran."""
        self._stepped += map(id, stepped)
        all_have_stepped = all(id(one) in self._stepped for one in self._context.gradients.optimizers)
        if all_have_stepped or len(self._stepped) >= _MOST_WAITED:
            self._stepped.clear()
            self._context.tuner.end_step(self._context.prober)
            self._context.models.fuse(self._speedups)

    def remove(self, with_merging: bool) -> None:
        context, self._checked_weights = self._context, None
        context.gradients.rescale(1.0)
        self.masters.remove()
        self._follow(None)
        self.until_removed.close()
        self._verifier.after_forward()
        self._audit.remove_repairs()
        for model in context.models.all:
            plan_saving.take_savers_off(model, context.tuner)
            if with_merging:
                merging.remove(model)
        self._finder.finish()
        self._auxiliaries.clear()
        context.models.remove()

    @property
    def _speedups(self) -> tuple[str, ...]:
        """A loss that is recorded has to give the same in every replay, and compiled code draws other dropout masks."""
        context = self._context
        is_eager = context.models.is_guarded and self._verifier.is_measured
        may_compile = context.config.compile is True or (context.config.compile and context.ranks.device.type == "cuda")
        return tuple(kind for kind in context.tuner.plan.fused if kind != COMPILED or (may_compile and not is_eager))

    def _follow(self, engine: Engine | None) -> None:
        """Each run of a Trainer has an engine of its own."""
        if (before := self._engine_steps) is not None and before.engine != engine:
            before.remove()
            self._engine_steps = None
        if engine is not None and self._engine_steps is None:
            self._engine_steps, self._context.gradients.optimizers[:] = self._drive(engine), [cast(Any, engine)]

    def _patch_process(self) -> None:
        self.until_removed.callback(weakref.finalize(self, beside_gathers().close))
        self.until_removed.enter_context(metrics_hashed_by_identity())
        # torch.compile assumes that backward runs under autocast, which would overflow an fp32 region.
        self.until_removed.enter_context(compiler_setting("backward_pass_autocast", "off"))
        if self._context.tuner.plan.dtype is not Policy.FP32:
            self.until_removed.callback(weakref.finalize(self, checked_sampling().close))
            self.until_removed.callback(weakref.finalize(self, self._verifier.detect_backward_code().close))

    def _restart_if_changed(self, in_step: bool) -> None:
        """Start again if the models have changed: a library may have cast weights, or the user unfrozen some."""
        context, gradients, masters = self._context, self._context.gradients, self.masters
        if context.ranks.size > 1 and (reason := context.models.backend.unsupported):
            raise context.journal.stop(reason)
        gradients.refresh()
        trainable = [weight for weight in gradients.weights if weight.requires_grad]
        known, halves = self._checked_weights, [id(weight) for weight in trainable if weight.dtype in HALVES]
        if known is not None and len(trainable) <= known and halves == self._checked_halves:
            return
        self.start(training=True, audit=True, saved_plan=None, in_step=in_step)
        self._checked_halves = list(map(id, masters.kept))
        if context.ranks.size > 1:
            context.tuner.join(context.prober)
        masters.describe()
        context.journal.save_plan(context.tuner.plan)
        if known is None:
            announcements.announce(context.journal, context.tuner.plan, context.progress, context.config)
        self._checked_weights = max(known or 0, sum(weight.requires_grad for weight in gradients.weights))


def remove_abandoned(model: nn.Module) -> None:
    """Take off `model` what a run that no longer exists has left on it."""
    model = unwrap(model)
    if PROTECTION not in vars(model) and not any(models.has(model) for models in registry.in_force()):
        regions.remove(model)
        set_stand_ins(model.modules(), lambda module: False)
        plan_saving.take_savers_off(model, None)

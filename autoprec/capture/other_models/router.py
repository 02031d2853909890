"""`AuxiliaryRouter`: deciding, for each call of an auxiliary model, who checks it and whether it is measured."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autoprec._compat.torch_private import in_backward
from autoprec.capture.loss_code import LossCode
from autoprec.capture.other_models import owners
from autoprec.capture.other_models.call import AuxiliaryCall
from autoprec.capture.other_models.guard import AuxiliaryGuard, GuardedModel
from autoprec.capture.other_models.models import only_assists, snapshot_auxiliaries
from autoprec.core import registry
from autoprec.core.code import call_out, outside_code
from autoprec.core.guard import GuardedCall, Handler, for_this_thread, this_thread
from autoprec.core.plan.names import is_found
from autoprec.core.tensors import is_cache, tensors_in
from autoprec.precision.tuning.context import Context


class AuxiliaryRouter:
    """A call inside a repeatable pass is measured and replayed with that pass. Any other is an `AuxiliaryCall`."""

    def __init__(self, context: Context, is_due: Callable[[], bool], loss_code: LossCode) -> None:
        self._context, self._models, self._is_due = context, context.models, is_due
        self._loss_code = loss_code
        # What the guards get in place of `handle`.
        self.handler: Handler = self.handle

    def handle(self, call: GuardedCall) -> Any:
        guard: Any = call.guard
        model: GuardedModel = guard.model
        if not guard.is_called_from_outside() or self._is_another_runs(model):
            return call.run()
        if registry.is_measuring() or in_backward():
            return call_out(call.module, lambda: guard.run(call))
        with outside_code():
            # A region of its host may be showing its weights in fp32.
            if model.host is None and guard.has_moved():
                model.note_move()
                self._models.apply(self._models.policies)
        if not (guard.in_16_bits or (torch.is_grad_enabled() and _needs_gradients(call))):
            # Its outputs are constants, which no plan should change.
            return call_out(call.module, lambda: guard.run(call))
        if any(map(is_cache, call.arguments)):
            # A replay would add to the cache again.
            return call_out(call.module, lambda: self._run(guard, call))
        snapshots = model.snapshots if model.is_training else None
        return self._loss_code.call(call, lambda: self._run(guard, call), snapshots, trains=False, is_auxiliary=True)

    def _run(self, guard: AuxiliaryGuard, call: GuardedCall) -> Any:
        model, thread, models = guard.model, this_thread, self._models
        if not guard.in_16_bits:
            return guard.run(call)
        if is_found(model.prefix) and not guard.is_known:
            found = f"your step also calls the {model}, which is now checked too. The plan calls it {model.prefix}."
            self._context.journal.once("helper", found)
        if model.note_format(models.precision, guard.has_own_autocast):
            models.apply(models.policies)
        if not guard.is_method and models.is_searching:
            self._guard_running_method(model)
        if not model.in_step and (thread.dry_run or (thread.run is models and thread.peaks is not None)):
            model.in_step = True
            models.scan()
            snapshot_auxiliaries(self._context)
        if self._is_checked_elsewhere(guard):
            return guard.run(call)
        with for_this_thread(run=None):
            return self._measured(guard, call).run()

    def _is_another_runs(self, model: GuardedModel) -> bool:
        """Whether a run that has the model too, or is about to find it, deals with this call."""
        if (run := this_thread.run) is not None:
            return run is not self._models and (run.is_searching or run.has(model.root))
        active = registry.active()
        return active is not None and active.is_searching and not (registry.is_measuring() or active.has(model.root))

    def _is_checked_elsewhere(self, guard: AuxiliaryGuard) -> bool:
        model, thread = guard.model, this_thread
        # By the guard on a method.
        if thread.dry_run or (thread.peaks is not None and thread.run is None):
            return True
        if thread.peaks is not None and thread.run is self._models and model.in_step and not self._is_new(guard):
            return True
        # `ModelCalls` checks a model that the run was handed, as long as that does more than assist.
        own = guard.module is model.root and not guard.is_method and model.root in self._models.all
        return own and not only_assists(model.root, self._context)

    def _is_new(self, guard: AuxiliaryGuard) -> bool:
        """Whether nothing behind `guard` has been held against fp32, in this run or in the one that made its plan."""
        if not guard.is_known:
            name = "" if guard.is_method else guard.name
            measured = any(guard.model.has(layer.module, name) for layer in self._context.tuner.plan.layers)
            # A pass that went through a method's modules has not shown the arithmetic between them.
            measured &= not guard.is_method or self._context.config.plan is not None
            guard.is_known = measured or not self._context.config.most_warmup_steps
        return not guard.is_known

    def _measured(self, guard: AuxiliaryGuard, call: GuardedCall) -> AuxiliaryCall:
        """A guard's first few calls are measured, and then one in each step that the run itself measures."""
        checked, progress = AuxiliaryCall(self._context, guard, call), self._context.progress
        early = bool(progress.warmup_left) and guard.checks < self._context.config.most_warmup_steps
        if early or self._is_new(guard) or (self._is_due() and guard.checked_at != progress.steps):
            checked.measure()
            guard.checks, guard.checked_at, guard.is_known = guard.checks + 1, progress.steps, True
        return checked

    def _guard_running_method(self, model: GuardedModel) -> None:
        """A method such as `encode` has arithmetic of its own, between the calls of modules, so it gets a guard too."""
        found = owners.running_method(model.guarded_modules())
        if found is None or (found[0], found[1].f_code.co_name) in model.guards:
            return
        owner, frame = found
        guard = model.guard(self.handler, owner, frame.f_code.co_name)
        self._models.scan()
        self._models.apply(self._models.policies)
        if not this_thread.dry_run:
            with for_this_thread(run=None):
                self._measured(guard, GuardedCall(guard, owners.arguments_of(frame)))
        if guard.is_wide_method:
            # It is too late for this call to go through the guard, but its modules can still hand it fp32.
            model.in_wide_method = functools.partial(owners.is_running, frame)


def _needs_gradients(call: GuardedCall) -> bool:
    return any(tensor.requires_grad for tensor in (*tensors_in(call.inputs), *call.module.parameters()))

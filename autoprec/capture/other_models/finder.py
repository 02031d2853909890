"""`AuxiliaryFinder`: finding the other models of a step, such as an encoder or a teacher, in a run's first steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import in_backward
from autoprec.capture.other_models import owners
from autoprec.capture.other_models.guard import AuxiliaryGuard
from autoprec.capture.other_models.models import AuxiliaryModels
from autoprec.core import observer, registry
from autoprec.core.code import autocast_dtype, call_out, outside_code, suspends_autocast
from autoprec.core.guard import CallGuard, for_this_thread, this_thread
from autoprec.core.own_errors import tolerated
from autoprec.core.plan.policy import Policy
from autoprec.core.tensors import HALVES, to_host
from autoprec.core.trees import device_of, half_dtype, has_weights, outer_modules, unwrap
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.tuning.context import Context


class AuxiliaryFinder:
    """It listens to the observer of module calls for the first steps of a run."""

    def __init__(self, context: Context, auxiliaries: AuxiliaryModels) -> None:
        self.auxiliaries, self._models, self._context = auxiliaries, context.models, context
        # Also told of each call that the observer reports.
        self.on_call: Callable[[nn.Module], None] = lambda module: None
        self._listener = functools.partial(_tell, weakref.ref(self))
        weakref.finalize(self, observer.stop, self._listener)
        self._steps_left = 0
        # The batches of this step that have had their dry run.
        self._tried: set[object] = set()
        # The modules of models that something else trains, as a baseline beside the run.
        self._trained_elsewhere: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def search(self, steps: int | None = None) -> None:
        """Look for so many `steps`, or else for as many as a warm-up has."""
        self._steps_left = max(self._steps_left, steps or self._context.config.most_warmup_steps, 1)
        self._models.is_training = self._models.is_searching = True
        registry.register(self._models)
        observer.listen(self._listener)

    def count_step(self, trained: bool = True) -> None:
        """After an optimizer step, or a call in a run that has no optimizer."""
        self._models.is_training = trained or self._steps_left > 1
        registry.register(self._models)
        self._set_steps(max(self._steps_left - 1, 0))

    def finish(self) -> None:
        """The models that were found stay guarded."""
        self._models.is_training = False
        self._set_steps(0)

    def dry_run(self, batch: Batch, key: object, context: Context) -> None:
        """Run `batch` forward as the run would, so that the passes which measure it know the models in it.

        A pass in fp32 could not tell which of them compute in 16 bits.
        """
        if not self._steps_left or key in self._tried or context.tuner.plan.dtype is Policy.FP32:
            return
        self._tried.add(key)
        # An exception has left the pass on every rank by now. The run's own passes will meet it too, and deal with it.
        with tolerated(), for_this_thread(run=self._models, dry_run=True):
            context.prober.dry_run(batch)

    def repeatable(self, batch: Batch, guarded: bool) -> Batch:
        """`batch` with its loss code under the plan, and with a NaN for a loss if an auxiliary model overflows.

        So a `nan_to_num` in the loss hides nothing, and the step's one sync is enough. Unless the run's own models
        are `guarded`, they get guards that keep them in their formats while the loss code is in fp32.
        """
        models, excused = self._models, False

        def run() -> Any:
            nonlocal excused
            peaks: list[torch.Tensor] = []
            with for_this_thread(run=models, peaks=peaks), contextlib.ExitStack() as guards:
                for module in self._own_modules() if models.loss.wide and not guarded else ():
                    guards.enter_context(CallGuard(module, lambda call: call_out(call.module, call.run)))
                loss = models.loss.forward(batch.run, models.precision.device_type)
            if models.precision.is_reference:
                # What the loss code does about a NaN that fp32 has too is its own business.
                excused = not all(map(math.isfinite, to_host(peaks)))
            for peak in peaks if isinstance(loss, torch.Tensor) and not excused else ():
                loss = torch.add(loss, peak.to(loss.device), alpha=0)
            return loss

        return dataclasses.replace(batch, run=run)

    def notice(self, module: nn.Module) -> bool:
        """Sees a call that is about to be made. True if `module` is of a new model, for `claim`."""
        thread, inner = this_thread, unwrap(module)
        if thread.run not in (None, self._models) or in_backward() or registry.is_measuring():
            return False
        self.on_call(module)
        if (known := self.auxiliaries.holding(inner)) is not None:
            if known.root not in thread.inside and has_weights(module):
                self.auxiliaries.guard_part(known, module)
            return False
        # A protected model joins the run by itself, and brings its plan.
        if inner in self._models.names or registry.PROTECTION in vars(inner) or not self._could_be_auxiliary(inner):
            return False
        borrowed, in_pass = _other_runs_model(inner), thread.dry_run or thread.peaks is not None
        may_train = borrowed is None and torch.is_grad_enabled() and not in_pass
        return self._takes(borrowed) and not (may_train and self._is_trained_elsewhere(inner))

    def claim(self, module: nn.Module) -> None:
        inner, borrowed = unwrap(module), _other_runs_model(unwrap(module))
        if self._takes(borrowed):
            known = {*self._models.all, *(model for run in registry.in_force() for model in run.all)}
            found = self.auxiliaries.add(borrowed or owners.whole_model(inner, known), prepared=borrowed is not None)
            if found is not None and inner in found.members:
                self.auxiliaries.guard_part(found, module)

    def _set_steps(self, steps: int) -> None:
        self._steps_left = steps
        self._tried.clear()
        if not steps and self._models.is_searching:
            self._models.is_searching = False
            observer.stop(self._listener)

    def _own_modules(self) -> list[nn.Module]:
        """Those that loss code is likely to call."""
        return [*self._models.compiled, *(one for model in self._models.all for one in outer_modules(model))]

    def _could_be_auxiliary(self, module: nn.Module) -> bool:
        """False for loss modules, for fp32 code, and for what lies in or around the models that the run knows."""
        if not has_weights(module):
            return False
        under_autocast = autocast_dtype(device_of(module).type) or suspends_autocast()
        if not (under_autocast or half_dtype(module) or _other_runs_model(module)):
            return False
        known = [*self._models.all, *(one.root for one in self._models.auxiliaries)]
        if any(module in model.modules() for model in known) or not set(known).isdisjoint(module.modules()):
            return False
        # As in a slice of a model's layers.
        return not all(self.auxiliaries.holding(one) for one in module.modules() if one._parameters)

    def _is_trained_elsewhere(self, module: nn.Module) -> bool:
        """16-bit weights that no optimizer holds were merely left unfrozen."""
        unfrozen = [] if module in self._trained_elsewhere else [w for w in module.parameters() if w.requires_grad]
        if unfrozen and (any(weight.dtype not in HALVES for weight in unfrozen) or owners.are_optimized(unfrozen)):
            self._trained_elsewhere.update(module.modules())
        return module in self._trained_elsewhere

    def _takes(self, borrowed: nn.Module | None) -> bool:
        """Outside every pass, a model goes to the active run. One that another run trains may need a guard too."""
        if this_thread.run is not None:
            return True
        if borrowed is None:
            return registry.active() is self._models
        # A Trainer's run has fp32 outputs and checks its own passes. A repeat on one rank would upset DDP or FSDP.
        runs = [run for run in registry.in_force() if borrowed in run.all]
        if any(run.is_guarded or run.precision.fp32_outputs or run.backend.accumulates_in_weight_dtype for run in runs):
            return False
        return isinstance(vars(borrowed).get("_call_impl"), AuxiliaryGuard | None)


def _tell(reference: Callable[[], AuxiliaryFinder | None], module: nn.Module) -> None:
    """Holds no finder while abandoned runs are dropped."""
    if (finder := reference()) is not None and finder.notice(module):
        del finder
        registry.drop_abandoned()
        if (finder := reference()) is not None:
            with outside_code():
                finder.claim(module)


def _other_runs_model(module: nn.Module) -> nn.Module | None:
    """The model of another run's that `module` is part of."""
    models = (model for run in registry.in_force() if module in run.names for model in run.all)
    return next((model for model in models if module in model.modules()), None)

"""`ModelCalls`: the calls that the user's own code makes to the run's models."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import in_backward, in_functorch
from autoprec.backends.ddp import has_collectives
from autoprec.capture import generation
from autoprec.capture.checked_call import CheckedCall, for_measuring
from autoprec.capture.loss_code import LossCode
from autoprec.capture.other_models.finder import AuxiliaryFinder
from autoprec.capture.output_checks import OutputChecks
from autoprec.core import registry
from autoprec.core.code import call_out, outside_code
from autoprec.core.guard import CallGuard, GuardedCall, Handler, Inputs, for_this_thread, inside, this_thread
from autoprec.core.own_errors import tolerated
from autoprec.core.plan.policy import Policy
from autoprec.core.sizes import Sizes, sizes_of
from autoprec.core.tensors import copied, is_cache, with_values
from autoprec.core.trees import has_weights, outer_modules, unwrap
from autoprec.precision.profiling.probe import Batch, OutputKey
from autoprec.precision.snapshots.caches import following_the_plan
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.outputs import Use

Around = Callable[[nn.Module, Callable[[], Any], Callable[[], Any]], Any]
"""A front end's say in a call. It gets the module, and the call with and without a check, and makes one of them."""


class ModelCalls:
    """Checks the outputs of each, and records it if it is part of a loss.

    `before_training` is called before one that a backward pass may follow, and `on_failure` after one that failed.
    """

    def __init__(
        self,
        context: Context,
        loss_code: LossCode,
        finder: AuxiliaryFinder,
        before_training: Callable[[Batch], None],
        on_failure: Callable[[CheckedCall], None],
    ) -> None:
        self._context, self._models, self._loss_code, self._finder = context, context.models, loss_code, finder
        self._before_training, self._on_failure = before_training, on_failure
        self._guards: dict[tuple[nn.Module, bool], CallGuard] = {}
        self._around: Around | None = None
        # What the guards get in place of `handle`.
        self.handler: Handler = self.handle
        self._checks: dict[nn.Module | None, OutputChecks] = {}
        self._trained: set[nn.Module | None] = set()
        self._masked_outputs: set[OutputKey] = set()

    def guard(self, model: nn.Module, around: Around | None, calls: bool, parts: bool) -> None:
        """Guard `model.generate(...)`, with `calls` also `model(...)`, and with `parts` the calls of its layers."""
        self._around = around
        self._models.is_guarded |= calls
        for module in [model, *(outer_modules(model) if parts else ())] if calls else ():
            self._guard(module, generates=False)
        if hasattr(type(unwrap(model)), "generate"):
            self._guard(unwrap(model), generates=True)

    def remove(self) -> None:
        self._models.is_guarded = False
        self._loss_code.forget()
        while self._guards:
            self._guards.popitem()[1].remove()

    def notice(self, module: nn.Module) -> None:
        """For the observer: a part of a model that the user's code calls by itself needs a guard too."""
        from_outside = self._models.is_guarded and not self._is_covered and not in_functorch()
        if from_outside and unwrap(module) in self._models.names and has_weights(module):
            self._guard(module, generates=False)

    def handle(self, call: GuardedCall, protects: bool = False) -> Any:
        """Make `call`. `protects` is for a session that never trains, and holds a model's outputs to fp32's."""
        self._loss_code.calls_in_backward |= in_backward()
        if in_functorch() or in_backward() or self in this_thread.inside:
            return call.run()
        if self._is_covered and (registry.is_measuring() or not call.guard.is_method):
            return call_out(call.module, call.run)
        if this_thread.peaks is not None and not call.guard.is_method:
            return self._inside_auxiliary(call)
        checked = functools.partial(self._checked, call, protects)
        return self._around(call.module, checked, call.run) if self._around else checked()

    def infer(self, run: Callable[[], Any], probe: Batch, stored_from: nn.Module | None) -> Any:
        """The outputs of `run`, which can be repeated, and which all ranks make together. See `Session.infer`."""
        context, module = self._context, None if stored_from is None else unwrap(stored_from)
        measured = probe if stored_from is None else _with_outputs_of(stored_from, probe)
        with outside_code(), self._models.in_a_pass(), for_this_thread(run=self._models):
            checked = CheckedCall(context, probe, False, self._masked_outputs)
            sizes = sizes_of(None, ((), dict(probe.inputs)))
            self._prepare(checked, measured, module, sizes, self._use(may_store=module is not None))
            return self._outputs(checked, module, run, run)

    def closure(self, batch: Batch) -> Any:
        """The loss of a closure in a steady step, from a repeat under a wider plan if it has overflowed."""
        if not self._context.tuner.plan.needs_scale:
            return batch.run()
        checked = CheckedCall(self._context, batch, True, self._masked_outputs)
        loss = checked.outputs(batch.run, batch.run)
        if checked.cause:
            self._on_failure(checked)
        return loss

    def without_noise(self, batch: Batch) -> Batch:
        """For a batch whose gradient is zero in fp32. In 16 bits, its errors no longer cancel those of a reference
        that was stored in fp32, and Adam would make a whole step of the difference."""

        def run() -> torch.Tensor:
            loss = batch.run()
            return with_values(loss * 0, loss)

        return dataclasses.replace(batch, run=run) if any(one.in_fp32 for one in self._checks.values()) else batch

    @property
    def _is_covered(self) -> bool:
        """Whether this thread is in something that is checked as a whole, or that only measures."""
        return self in this_thread.inside or this_thread.run is self._models or registry.is_measuring() or in_backward()

    def _guard(self, module: nn.Module, generates: bool) -> None:
        if (module, generates) not in self._guards:
            self._guards[module, generates] = CallGuard(module, self.handler, "generate" if generates else None)

    def _unchecked(self, call: GuardedCall) -> Any:
        with inside(self):
            return call_out(call.module, call.run)

    def _inside_auxiliary(self, call: GuardedCall) -> Any:
        """As of adapters that have taken over a frozen model's layers. That model's call is checked as a whole: it may
        be checkpointed, and a repeat of this call alone would then not match the backward pass."""
        trains = torch.is_grad_enabled() and self._trains(call.module)
        if trains:
            self._before_training(Batch(call.run))
        return self._loss_code.call(call, functools.partial(self._unchecked, call), None, trains)

    def _checked(self, call: GuardedCall, protects: bool) -> Any:
        module, context = call.module, self._context
        if call.guard.is_method:
            with outside_code(), self._models.in_a_pass(), for_this_thread(run=self._models), inside(self):
                return generation.generate(call, functools.partial(self._in_generation, protects=protects))
        if _is_single_use(call):
            return self._unchecked(call)
        with outside_code():
            # In `functional_call` the weights are not the model's, and its operations count as the loss's.
            is_plain = self._finder.auxiliaries.guards(module) or self._models.has_borrowed_weights
        if is_plain:
            return call.run()
        with outside_code(), inside(self):
            trains = torch.is_grad_enabled() and self._trains(module)
            context = context.for_batch() if trains and has_collectives(module) else context.alone()
            checked, again = self._prepared(context, call, trains, protects)
        # The script may have changed weights through `data` since they were cast.
        torch.clear_autocast_cache()

        def run() -> Any:
            with self._models.in_a_pass(), inside(self):
                return self._outputs(checked, module, call.run, again)

        # A replay would add to a cache again. What fp32 has given is a constant, which no plan should change.
        if checked.is_exact or any(map(is_cache, call.arguments)):
            return call_out(module, run)
        return self._loss_code.call(call, run, context.prober.snapshots, trains)

    def _in_generation(self, call: GuardedCall, protects: bool) -> Any:
        if _is_single_use(call):
            return call.run()
        checked, again = self._prepared(self._context.alone(), call, False, protects)
        return self._outputs(checked, call.module, call.run, again)

    def _prepared(
        self, context: Context, call: GuardedCall, trains: bool, protects: bool
    ) -> tuple[CheckedCall, Callable[[], Any]]:
        """The check on `call`, and a function that makes the call again."""
        # The model may change its inputs in place.
        inputs = copied(call.inputs)
        under_autocast = torch.is_autocast_enabled(self._models.precision.device_type)
        probe = Batch(functools.partial(self._measuring_pass, call, inputs, under_autocast), inputs=inputs[1])
        checked = CheckedCall(context, probe, trains, self._masked_outputs, list(filter(is_cache, call.arguments)))
        use = Use.PROTECTED if protects else None if torch.is_grad_enabled() else self._use(may_store=True)
        self._prepare(checked, probe, call.module, sizes_of(None, inputs), use)
        return checked, lambda: call.with_inputs(copied(inputs)).run()

    def _measuring_pass(self, call: GuardedCall, inputs: Inputs, under_autocast: bool) -> Any:
        call = for_measuring(call, inputs)
        # A part of a model may have no region, and run in 16 bits only by its caller's autocast.
        autocast = self._models.autocast() if under_autocast else contextlib.nullcontext()
        with autocast, following_the_plan(filter(is_cache, call.arguments)):
            return call.run()

    def _use(self, may_store: bool) -> Use | None:
        """Of a run's call without gradients. None if the settings ask for no check of it."""
        config, in_warm_up = self._context.config, self._context.progress.warmup_left
        if config.tolerance is None or self._context.tuner.plan.dtype is Policy.FP32:
            return None
        if in_warm_up:
            return Use.STORED if may_store else Use.EVALUATED
        return Use.EVALUATED if config.warmup_steps and config.verify_every is not None else None

    def _prepare(
        self, checked: CheckedCall, probe: Batch, module: nn.Module | None, sizes: Sizes, use: Use | None
    ) -> None:
        """Fit the plan to a new kind of call beforehand. The check on its outputs sees no more than an overflow, and a
        model can hide even that."""
        context, trains = checked.context, checked.trains
        self._models.restore_regions()
        if trains:
            self._before_training(probe)
        progress, is_new = context.progress, module not in self._checks
        checks = self._checks.setdefault(module, OutputChecks("model" if module is None else type(module).__name__))
        is_due = use is not None and checks.is_due(context, sizes, use)
        is_first = use is not Use.PROTECTED and (not progress.profiled or (is_new and progress.warmup_left))
        is_first_to_train = trains and module not in self._trained
        if is_first_to_train:
            self._trained.add(module)
            # Every rank makes such a call, whether or not DDP syncs it.
            context = self._context if module is not None and has_collectives(module) else context
            is_first = any(context.ranks.gather(is_first))
        if is_due or is_first:
            self._finder.dry_run(probe.forward_only(), probe.run, context)
            if use is not None and is_due:
                checks.measure(context, probe.forward_only(), sizes, use)
            else:
                context.tuner.fit_forward(context.prober, probe)
        checked.is_exact = use is Use.STORED and checks.in_fp32
        if use is Use.PROTECTED:
            refit = functools.partial(checks.measure, context, probe.forward_only(), sizes, use)
            checked.review = lambda outputs: refit if checks.first_saturates(outputs) and not is_due else None
        if is_first_to_train and self._loss_code.can_record:
            # A record has to save, from its first call on, the state that such a call changes.
            with tolerated(), for_this_thread(run=self._models, dry_run=True):
                context.prober.dry_run(probe)

    def _outputs(
        self, checked: CheckedCall, module: nn.Module | None, run: Callable[[], Any], again: Callable[[], Any]
    ) -> Any:
        context, raised = self._context, True
        try:
            outputs, raised = checked.outputs(run, again), False
        finally:
            self._checks[module].after_call(context, raised or checked.cause is not None)
        if not context.gradients.optimizers:
            self._finder.count_step(trained=False)
        if checked.cause and checked.trains:
            self._on_failure(checked)
        elif checked.cause and context.config.on_bad_batch == "raise":
            raise context.journal.stop(f"an evaluation batch {checked.cause}")
        elif checked.cause:
            context.journal.once("bad_batch", f"an evaluation batch {checked.cause}", logging.WARNING)
        return outputs

    def _trains(self, model: nn.Module) -> bool:
        """False for a frozen teacher. With nothing to train at all, the audit should see the model."""
        gradients = self._context.gradients
        return bool(gradients.optimizers) and (
            any(weight.requires_grad for weight in model.parameters())
            or not any(weight.requires_grad for weight in gradients.weights)
        )


def _is_single_use(call: GuardedCall) -> bool:
    """Whether a second call would find an iterator empty."""
    return any(isinstance(value, Iterator) for value in call.arguments)


def _with_outputs_of(model: nn.Module, batch: Batch) -> Batch:
    """`batch`, giving what its last call of `model` gives. A sum of log-probabilities hides their errors."""

    def run() -> Any:
        last: dict[str, Any] = {}
        with model.register_forward_hook(lambda module, inputs, outputs: last.update(outputs=outputs)):
            result = batch.run()
        return last or result

    return dataclasses.replace(batch, run=run)

"""`Verifier`: which batches are held against fp32, and what the run may claim afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec._compat.features import Feature, lacking
from autoprec._compat.torch_private import gradient_hooks
from autoprec.core.figures import percent
from autoprec.core.plan.policy import Policy
from autoprec.core.sizes import Sizes, is_much_longer, kind_of, largest, noting_sizes, sizes_of
from autoprec.core.trees import outer_modules
from autoprec.errors import AutoPrecError
from autoprec.precision.backward_code import BackwardCode
from autoprec.precision.planning import schedule
from autoprec.precision.profiling.drift import DriftMonitor, offset_peak
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.regions.models import Role
from autoprec.precision.tuning import announcements, causes
from autoprec.precision.tuning.audit import Audit
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.tuner import Verification

# The key of a batch that is measured after its step's passes.
_CAUGHT_UP = object()


class Verifier:
    """Measures the first batch of each warm-up step, and later of the steps that the schedule picks.

    Between those, it watches the layers' outputs and gradients, and brings the next check forward when they drift.
    A much longer input is measured in its own step, and so is the first batch after the loss scale was given up.
    """

    def __init__(self, context: Context, audit: Audit, shows_scale: bool) -> None:
        self._context, self._audit, self._shows_scale = context, audit, shows_scale
        self._drift: DriftMonitor | None = None
        # Of the step under way, for each model that it has called. None where the batch fails in fp32.
        self._results: dict[object, Verification | None] = {}
        self._backward_code = BackwardCode()
        # Whether the loss scale has been given up since the plan was last fitted.
        self._has_lost_scale = False
        # And whether a pass may have gone backward since.
        self.has_just_lost_scale = False
        # Whether FSDP may have gradients of this step that it has not reduced, and that a replay would upset.
        self._may_hold_gradients = False
        # What the checked sizes go back to once this step is over.
        self._sizes_to_restore: Sizes | None = None
        # The kinds of module that closures are known to call, and those modules.
        self._called: tuple[set[str], list[nn.Module]] = set(), []

    @property
    def is_due(self) -> bool:
        """Whether the step under way is held against fp32."""
        progress = self._context.progress
        is_scheduled = self._checks_later and 0 < progress.next_check <= progress.steps
        # An engine's step cannot be recovered, so the cause is looked for before the next.
        follows_fault = progress.has_just_overflowed and self._context.models.backend.has_engine
        is_due = bool(progress.warmup_left) or is_scheduled or self._has_lost_scale or follows_fault
        return is_due and not self._may_hold_gradients

    @property
    def must_recover(self) -> bool:
        """Whether each batch of the step under way has to be repeatable, so that a failure does not cost the step."""
        progress = self._context.progress
        is_unproven = progress.warmup_left and self._context.tuner.plan.fast is Policy.FP16
        return bool(progress.steps_in_doubt or is_unproven) and not self._may_hold_gradients

    @property
    def is_measured(self) -> bool:
        """False for a steady step. The audit may have to repeat a run's first batch."""
        return self.is_due or self.must_recover or not self._audit.coverage_is_known

    def needs_repeatable(self, is_first: bool) -> bool:
        """Whether a batch has to be ready to run again. `is_first` if no pass of its step came before."""
        return not self._context.models.backend.has_engine and (self.must_recover or (self.is_measured and is_first))

    def is_measured_at_once(self, sizes: Sizes) -> bool:
        """Several ranks learn of each other's sizes only in the step's sync, and then `catch_up`."""
        return self._context.ranks.size == 1 and self.is_longer(sizes)

    def is_longer(self, sizes: Sizes) -> bool:
        """Whether inputs of these sizes call for a check."""
        progress = self._context.progress
        return (bool(progress.warmup_left) or self._checks_later) and is_much_longer(sizes, progress.sizes)

    def wants(self, key: object, sizes: Sizes | None = None) -> bool:
        """Whether a batch is to be measured. `key` tells the different losses of a step apart."""
        context = self._context
        if sizes is not None and context.models.backend.has_engine and context.progress.steps_in_doubt:
            # There is no catching up on such a batch.
            if self.is_longer(largest(context.ranks.gather(sizes))):
                return True
        elif sizes and self.is_measured_at_once(sizes):
            return True
        # Under DDP, only one batch of a step is sure to be on every rank.
        if self._context.models.backend.replicates:
            return self.is_due and not self._results
        return self.is_due and not self._results.get(key)

    def verify(self, batch: Batch, key: object, caveat: str | None = None) -> None:
        """Hold `batch` against fp32, and fit the plan and the loss scale to it. For `caveat`, see `Tuner.verify`."""
        try:
            self._results[key], self.has_just_lost_scale = self._verify(batch, caveat), False
            return
        except AutoPrecError:
            raise
        except Exception as error:
            self._results[key] = Verification(unverified=causes.cannot_measure(error), failed=True)
        self._do_without_measuring()
        # Outside the handler, whose traceback keeps the failed pass's tensors alive. The ranges of the forward pass
        # take far less memory, and may still be had.
        if self._context.progress.warmup_left:
            self._context.tuner.fit_forward(self._context.prober, batch)

    def sized(self, closure: Batch) -> Batch:
        """`closure` with its sizes: those of its inputs, or failing that those of the calls that it makes."""
        if sizes := sizes_of(None, ((), dict(closure.inputs))):
            return dataclasses.replace(closure, sizes=sizes)

        def run() -> Any:
            with noting_sizes(self._modules_called(), sizes):
                return closure.run()

        return dataclasses.replace(closure, run=run, sizes=sizes)

    def needs_catching_up(self, sizes: Sizes) -> bool:
        """Whether this rank needs to `catch_up` on batches of these sizes. The host can tell by itself."""
        progress = self._context.progress
        is_unknown = not (sizes.keys() <= progress.sizes.keys() or progress.warmup_left)
        has_new_hook = self._context.ranks.size > 1 and self._context.scale.scaling and self._has_weight_hooks
        return is_unknown or self.is_longer(sizes) or self.has_just_lost_scale or has_new_hook

    def catch_up(self, sizes: Sizes, batch: Batch | None = None, restore: Callable[[], None] = lambda: None) -> bool:
        """On all ranks, if any needs to. `batch` is the last one if that can be run again, after `restore`.

        True if its gradients will not do, since the plan or the loss scale has changed.
        """
        context, progress, before = self._context, self._context.progress, self._context.conditions
        if context.scale.scaling:
            self._check_for_backward_code()
        lost_scale, self.has_just_lost_scale = self.has_just_lost_scale, False
        if batch and (lost_scale or self.is_longer(largest(context.ranks.gather(batch.sizes)))):
            with context.models.in_a_pass(), torch.enable_grad(), context.prober.snapshots.undone():
                restore()
                self.verify(batch, _CAUGHT_UP)
        if self.is_longer(sizes := largest(context.ranks.gather(sizes))):
            # It is too late for that input, so wait for another like it.
            progress.doubt()
        if not progress.warmup_left:
            progress.sizes = {**sizes, **progress.sizes}
        return before != context.conditions if batch else lost_scale

    def detect_backward_code(self) -> contextlib.ExitStack:
        """Until the result is closed."""
        return self._backward_code.detect() if self._hides_scale else contextlib.ExitStack()

    def before_backward(self, is_first: bool, reads_gradients: bool = False) -> None:
        """Give up a loss scale that the user's code would see. Only a step's first pass is sure to be on all ranks.

        A run that has asked for fp16 spares them that exchange, and leaves a new hook to `catch_up`. Unless the caller
        `reads_gradients`, a steady step leaves it to the script when they are reduced.
        """
        if self._context.scale.scaling and ((is_first and self._hides_scale) or self._context.ranks.size == 1):
            self._check_for_backward_code()
        backend = self._context.models.backend
        if reads_gradients or self.is_measured or self._context.ranks.size == 1:
            backend.before_backward()
        else:
            self._may_hold_gradients = backend.shards_gradients and not backend.has_engine

    def found_zero(self, key: object) -> bool:
        """Whether the batch that was last measured has no gradient in fp32."""
        return (result := self._results.get(key)) is not None and result.is_zero

    def cannot_verify(self, reason: str, key: object = None) -> None:
        """The step counts as measured all the same, or warm-up would never end."""
        self._results[key] = Verification(unverified=f"{reason}.", failed=True)
        self._do_without_measuring()

    def before_forward(self) -> None:
        context, every = self._context, schedule.DRIFT_EVERY
        if self._drift is None and context.progress.steps % every == every - 1 and self._monitors_drift:
            self._drift = DriftMonitor(context.models, context.tuner.plan)

    def after_forward(self) -> None:
        if self._drift is not None:
            self._drift.close()

    def abandon(self) -> None:
        """The real pass has raised too, so a measuring pass that failed was no fault of the measuring."""
        self.after_forward()
        self._results = {key: result for key, result in self._results.items() if not (result and result.failed)}

    def close_step(self, loss: float, had_gradients: bool) -> float | None:
        """Tell what this step has found, and schedule the next check. Returns the gradient error, if it is known."""
        context, progress = self._context, self._context.progress
        if self.is_due and had_gradients and not self._results:
            self.cannot_verify(lacking(Feature.RECORDS) or causes.NO_MODEL_CALL)
        if self._sizes_to_restore is not None:
            progress.sizes, self._sizes_to_restore = self._sizes_to_restore, None
        results, self._results = [result for result in self._results.values() if result], {}
        for result in results:
            self._tell(result)
        if counted := [result for result in results if not result.postponed]:
            progress.cannot_check = any(result.failed for result in counted)
            if progress.cannot_check:
                progress.unconfirmed.clear()
            progress.offset = max(context.ranks.gather(float(offset_peak(context.models))))
            self._schedule(max((result.error for result in counted if result.error is not None), default=None))
            if progress.warmup_left:
                verified = len(counted) == len(results) and not any(one.unverified for one in counted)
                # Each of several optimizers may have a loss of its own, in a step of its own.
                verified &= len(context.gradients.optimizers) == 1
                enough = context.config.warmup_steps == "auto" and verified and context.tuner.is_healthy
                # The plan that the next batch may buy needs as many checks as any other.
                waits = context.config.warmup_steps == "auto" and any(one.is_unconfirmed for one in counted)
                progress.warmup_left = 0 if enough else progress.warmup_left - (not waits)
                if not progress.warmup_left:
                    announcements.show_plan(
                        context.journal, context.tuner.plan, progress, context.config, context.tuner.action_threshold
                    )
            else:
                context.journal.save_plan(context.tuner.plan)
        elif not progress.warmup_left and (results or not progress.next_check):
            # A batch that told nothing is tried again soon. A run that starts from a saved plan has no check behind it.
            progress.next_check = progress.steps + (schedule.DRIFT_EVERY if results else self._usual_interval)
        self._read_drift(loss)
        self._may_hold_gradients = False
        return max((r.error for r in results if r.error is not None and not r.unverified), default=None)

    @property
    def _checks_later(self) -> bool:
        config = self._context.config
        wanted = bool(config.warmup_steps) if config.verify_every == "auto" else config.verify_every is not None
        return wanted and config.tolerance is not None and self._context.tuner.plan.dtype is not Policy.FP32

    @property
    def _hides_scale(self) -> bool:
        context = self._context
        may_scale = context.config.dtype != "fp16" and context.tuner.plan.dtype is not Policy.FP32
        return may_scale and not context.progress.unscaled

    @property
    def _has_weight_hooks(self) -> bool:
        """Those that expect true gradients. No measuring pass runs them, so no check sees what a scale does there."""
        if self._shows_scale and not self._hides_scale:
            return False
        has_engine = self._context.models.backend.has_engine
        return has_engine or any(any(gradient_hooks(weight)) for weight in self._context.gradients.weights)

    @property
    def _monitors_drift(self) -> bool:
        # Where checks fail, the known ranges stay behind, and every watch would call for another.
        able = not self._context.progress.cannot_check
        return able and self._checks_later and self._context.config.verify_every == "auto" and not self.is_due

    @property
    def _usual_interval(self) -> int:
        every = self._context.config.verify_every
        return (
            every
            if isinstance(every, int)
            else schedule.usual_interval(self._context.tuner.plan.estimate, self._context.progress.check_price)
        )

    def _modules_called(self) -> list[nn.Module]:
        """A measuring pass looks at all that a closure is likely to call, and a real one at those that it has."""
        models = self._context.models
        if models.precision.measuring:
            return [*models.compiled, *(module for root in models.roots for module in outer_modules(root))]
        kinds = {key.partition(" ")[0] for key in self._context.progress.sizes}
        if kinds != self._called[0]:
            outer = (module for root in models.roots for module in outer_modules(root))
            self._called = kinds, [module for module in outer if kind_of(module) in kinds]
        return [*models.compiled, *(self._called[1] or models.roots)]

    def _do_without_measuring(self) -> None:
        if self._has_lost_scale:
            self._has_lost_scale = self.has_just_lost_scale = False
            self._context.tuner.rescale_all(self._context.prober)

    def _check_for_backward_code(self) -> None:
        context = self._context
        if self._hides_scale or not (self._shows_scale or context.progress.unscaled):
            exists = self._has_weight_hooks or (self._hides_scale and self._backward_code.exists(context.models.names))
            if context.ranks.largest([exists])[0]:
                self._has_lost_scale = self.has_just_lost_scale = context.scale.scaling
                context.tuner.give_up_scale()

    def _verify(self, batch: Batch, caveat: str | None) -> Verification | None:
        prober, tuner = self._context.prober, self._context.tuner
        if prober.ranks.size > 1:
            tuner.join(prober)
        try:
            reference = prober.reference(batch)
        except Exception:
            # A batch like it would fail in the same way.
            self._note_sizes(batch)
            raise
        self._check_for_backward_code()
        # With several models or optimizers, one batch need not reach any. A script skips one with a loss of zero.
        is_conclusive = (
            len(prober.models.having(Role.TRAINED)) == len(prober.gradients.optimizers) == 1 and reference.loss
        )
        if reference.finite and self._audit.check_coverage(
            batch, reference.without_gradient, lambda: bool(is_conclusive)
        ):
            reference = prober.reference(batch)
        if not reference.finite:
            is_hopeless = not (reference.has_finite_gradients or tuner.progress.steps)
            for broken in filter(None, prober.ranks.gather(is_hopeless and causes.broken_weights(prober.models))):
                raise self._context.journal.stop(str(broken))
            return None
        self._audit.check_reference(reference, in_warm_up=bool(tuner.progress.warmup_left))
        sizes = tuner.progress.sizes
        is_new = reference.has_gradient and (self._note_sizes(batch) or self._has_lost_scale)
        result = tuner.verify(prober, batch, reference, caveat, is_new)
        if is_new and any(key.endswith("long") for key in tuner.progress.unconfirmed):
            # So that the next batch like it is measured too.
            self._sizes_to_restore = sizes
        self._has_lost_scale &= not reference.has_gradient
        return result

    def _note_sizes(self, batch: Batch) -> bool:
        """True if the batch is much longer, on any rank, than those checked before."""
        progress, sizes = self._context.progress, largest(self._context.ranks.gather(batch.sizes))
        is_longer, progress.sizes = self.is_longer(sizes), largest([progress.sizes, sizes])
        return is_longer

    def _tell(self, result: Verification) -> None:
        journal, tuner = self._context.journal, self._context.tuner
        if result.failed:
            # Only now: had the real pass failed in the same way, the fault would have been the user's to see.
            tuner.mark_unverified(str(result.unverified))
            journal.once("unverified", causes.going_on(str(result.unverified)), logging.WARNING, key="unverified")
        elif result.unverified and result.error is not None:
            journal.once("unverified", causes.going_on(result.unverified), logging.WARNING, key="unverified")
        elif result.unverified and not tuner.progress.warmup_left:
            journal.record("verify", message=f"not verified: {result.unverified}")
        elif result.error is not None and not result.unverified:
            message = f"the gradient error against fp32 is {percent(result.error)}."
            journal.record("verify", message=message, error=result.error)

    def _schedule(self, error: float | None) -> None:
        progress, config = self._context.progress, self._context.config
        steps, tolerance = self._usual_interval, self._context.tuner.action_threshold
        is_off = config.demands_tolerance and (error or 0.0) > max(tolerance, 2 * progress.out_of_reach)
        if (is_off and not progress.warmup_left) or progress.unconfirmed.keys() & {"whole", "part"}:
            # No search has followed, since one batch can be erratic. The next one decides.
            steps = 1
        elif error is not None and config.verify_every == "auto" and not progress.out_of_reach:
            steps = schedule.interval(
                steps, tolerance, error, progress.last_error, progress.steps - progress.last_check
            )
        progress.next_check, progress.last_check = progress.steps + steps, progress.steps
        progress.last_error = progress.last_error if error is None else error

    def _read_drift(self, loss: float) -> None:
        drift, self._drift = self._drift, None
        if drift is None:
            return
        drift.close()
        progress, ranks = self._context.progress, self._context.ranks
        limit = schedule.alarming_growth(self._context.tuner.action_threshold, progress.last_error)
        change, has_sunk = drift.read(self._context.scale.get_scale(), progress.offset)
        change, has_gradient = ranks.largest([change, not has_sunk])
        # A loss of zero has no gradient to lose, as when all rewards tie.
        underflow = self._context.tuner.plan.needs_scale and loss != 0 and not has_gradient
        if underflow or change > limit:
            progress.next_check = progress.steps + 1

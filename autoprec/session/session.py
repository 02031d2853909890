"""`Session`: one run, and the facade through which every front end drives it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoprec._compat.features import Feature, lacking
from autoprec._compat.torch_private import compiler_setting
from autoprec.capture.checked_call import CheckedCall
from autoprec.capture.loss_code import LossCode
from autoprec.capture.model_calls import Around, ModelCalls
from autoprec.capture.other_models.finder import AuxiliaryFinder
from autoprec.capture.other_models.models import AuxiliaryModels
from autoprec.capture.other_models.router import AuxiliaryRouter
from autoprec.core import registry
from autoprec.core.code import outside_code
from autoprec.core.config import AutoPrecConfig
from autoprec.core.guard import GuardedCall, Handlers
from autoprec.core.hardware import Hardware
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Entry, Plan
from autoprec.core.plan.policy import Policy
from autoprec.core.progress import Outcome, Tally
from autoprec.core.ranks import Ranks
from autoprec.core.registry import PROTECTION
from autoprec.core.sizes import largest
from autoprec.errors import AutoPrecError
from autoprec.persistence import plan_saving
from autoprec.precision.gradients import Gradients
from autoprec.precision.planning.loss_scale import LossScale
from autoprec.precision.planning.planner import Planner
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.regions.models import Models, Role
from autoprec.precision.regions.resolver import Exported, RunPrecision
from autoprec.precision.snapshots.snapshot import Restore, Snapshots
from autoprec.precision.tuning import announcements
from autoprec.precision.tuning.audit import Audit
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.ladder import cure_exception
from autoprec.precision.tuning.placement import Placement
from autoprec.precision.tuning.tuner import Tuner
from autoprec.precision.tuning.verifier import Verifier
from autoprec.session.engine_steps import EngineSteps
from autoprec.session.installation import Installation, remove_abandoned
from autoprec.session.master_weights import upcast_early
from autoprec.session.passes import Pass, checked_loss, differentiable
from autoprec.session.recorded import RecordedLoss
from autoprec.session.scaler import SessionScaler
from autoprec.session.state import Folder, RunState
from autoprec.session.status import Status
from autoprec.session.step import Step
from autoprec.session.stopwatch import ANNOUNCED_AT, Stopwatch
from autoprec.speedups.skipping import attend
from autoprec.weights.optimizers import unwrapped, weights_in

__all__ = ["PROTECTION", "Batch", "Exported", "Role", "Session", "attend"]
__all__ += ["active_session", "remove_abandoned", "sessions", "upcast_early"]


class Session:
    """One run. docs/architecture.md walks through a step.

    A front end calls `add`, `add_optimizer` and `start`. For each batch it then hands over a closure with `forward`,
    or lets the user's code run with a `guard` on the model, and calls `backward`. Each step ends with `check`,
    `update` for each optimizer, and `close_step`. It reads `plan`, `config`, `scaler`, `journal` and `status`,
    and its checkpoints hold `state`. If a model comes in DeepSpeed's engine, the session follows that engine's own
    `backward` and `step`, and the front end calls neither of these nor `update`.

    Args:
        config: The settings.
        device: Where the run computes.
        folder: Where the plan and the events go, if anywhere.
        fp32_outputs: Whether the models return fp32, as under accelerate.
        snapshot: Saves the state of the front end's own that a closure changes.
        expects_training: Whether to look for auxiliary models before there is an optimizer.
        exported: What an export of the models records. A script that does not name autoprec expects stock's graph.
        shows_scale: Whether a script that asks for fp16 expects a loss scale in its weights' gradients.
    """

    def __init__(
        self,
        config: AutoPrecConfig,
        device: torch.device,
        folder: Folder | None = None,
        fp32_outputs: bool = False,
        snapshot: Callable[[], Restore] | None = None,
        expects_training: bool = False,
        exported: Exported = "plan",
        shows_scale: bool = True,
    ) -> None:
        if reason := lacking(Feature.CORE):
            raise AutoPrecError(f"autoprec cannot work here: {reason}.")
        ranks, hardware = Ranks(device), Hardware.detect(device)
        self.journal = Journal(ranks.is_first, None if folder is None else Path(folder))
        if config.fuse and (reason := lacking(Feature.FUSIONS)):
            self.journal.say(f"nothing is fused: {reason}.")
            config = dataclasses.replace(config, fuse=False)
        self.config = config
        placement = Placement(config, hardware, self.journal)
        plan = placement.first_plan
        self._models = Models(None, RunPrecision(device.type, plan.dtype, fp32_outputs, exported=exported))
        self._gradients, self._scale = Gradients(), LossScale()
        planner = Planner(config.headroom, hardware.allows_bf16(config.allow_bf16))
        self._tuner = Tuner(plan, config, planner, self._scale, self.journal)
        if config.plan is None and plan.dtype is not Policy.FP32:
            self._tuner.progress.warmup_left = config.most_warmup_steps
        self._tuner.progress.profiled = not self._tuner.progress.warmup_left
        if plan.loss_scale:
            self._scale.calibrate(plan.loss_scale)
        prober = Prober(self._models, Snapshots((), snapshot), ranks, self._gradients)
        context = self._context = Context(config, self.journal, prober, self._tuner, self._scale)
        self._audit = Audit(prober, self.journal)
        verifier = self._verifier = Verifier(context, self._audit, shows_scale)
        self._loss_code = LossCode(context, verifier)
        self._router = AuxiliaryRouter(context, lambda: verifier.is_due, self._loss_code)
        self._handlers = Handlers()
        self._router.handler = self._handlers.make(self._router.handle)
        self._auxiliaries = AuxiliaryModels(context, placement, self._router.handler)
        self._finder = AuxiliaryFinder(context, self._auxiliaries)
        drive = functools.partial(EngineSteps, context, begin=self._before_engine, end=self._after_engine)
        self._installation = Installation(
            context, placement, self._audit, verifier, self._auxiliaries, self._finder, drive
        )
        self._masters = self._installation.masters
        self._calls = ModelCalls(context, self._loss_code, self._finder, self._begin_call, self._note_failure)
        self._calls.handler = self._handlers.make(self._calls.handle)
        self._recorded = RecordedLoss(context, self._loss_code, self._finder, verifier, self._audit, self._calls)
        self._step, self._stopwatch = Step(context, verifier), Stopwatch(device)
        # The step that has just closed, while further optimizers may still follow its verdict.
        self._closed: Step | None = None
        self.scaler, self.status = (
            SessionScaler(self, device.type, self._scale, self._scaled),
            Status(context, self._step),
        )
        self.state = RunState(context, self._installation, self._audit)
        self._finder.on_call, self._models.owner = self._calls.notice, self
        registry.register(self._models)
        if expects_training:
            self._finder.search()

    @property
    def plan(self) -> Plan:
        return self._tuner.plan

    # Setting up.

    def add(self, model: nn.Module, role: Role | None = None, plan: Plan | None = None) -> None:
        """Take in a model, or a wrapper around one. Nothing is put on it until `start`.

        Without a `role`, it is trained if an optimizer holds it. With that of the trained model, mistakes in the
        settings show now, and a `plan` for it replaces the session's.
        """
        registry.announce_model(self, model)
        self._auxiliaries.give_up(model)
        self._models.add(model, role)
        self._installation.note_new_model()
        if role is Role.TRAINED:
            self._installation.place(plan or self.plan)

    def add_auxiliary(self, model: nn.Module, prepared: bool = False, entries: Iterable[Entry] = ()) -> None:
        """Guard a model that is not trained, or a frozen part of one that is. See `AuxiliaryModels.add`."""
        self._auxiliaries.add(model, prepared, entries)
        self._finder.search(steps=1)

    def add_optimizer(self, optimizer: Any, only: bool = False) -> bool:
        """True if it is a new one. With `only`, it replaces the others, and may be None."""
        if self._models.backend.has_engine:
            return False
        optimizer = unwrapped(optimizer)
        if only:
            self._gradients.optimizers.clear()
        if is_new := optimizer is not None and optimizer not in self._gradients.optimizers:
            self._gradients.add_optimizer(optimizer)
            self._masters.prepare()
            self._finder.search()
        return is_new

    def start(self, training: bool, audit: bool = False, saved_plan: plan_saving.PlanSource | None = None) -> None:
        """Put the plan in force on the models as they are now. Call it again whenever they may have changed.

        Args:
            training: Whether to upcast the trainable weights that cannot stay in 16 bits.
            audit: Whether to check now that the optimizers hold what trains. The first batch does so anyway, but that
                may add to an optimizer, which has to be done before its state is loaded.
            saved_plan: Has the plan that is saved beside the weights, if that is not the session's.
        """
        self._installation.start(training, audit, saved_plan, in_step=self._step.begun)

    def expect(self, batches: int) -> None:
        """Say how many batches the run is yet to train on, if that is known."""
        self._tuner.planned_batches = batches

    def guard(
        self, model: nn.Module, calls: bool = True, parts: bool = False, around: Around | None = None
    ) -> contextlib.ExitStack:
        """Check the outputs of `model.generate(...)`, and record the losses that come from `model(...)`.

        Closing the result takes all guards off, as `remove` does.

        Args:
            model: One of the run's models, a wrapper around one, or a part of one.
            calls: False leaves `model(...)` alone, for a front end that hands over closures.
            parts: Whether to guard its layers at once. Otherwise warm-up finds those that are called by themselves.
            around: A hook of the front end's that wraps each guarded call.
        """
        if calls and not self._models.is_guarded:
            # A replay may go a second time through a part of the real graph, which torch.compile refuses for these.
            self._installation.until_removed.enter_context(compiler_setting("donated_buffer", False))
        self._calls.guard(model, around, calls, parts)
        guards = contextlib.ExitStack()
        guards.callback(self._calls.remove)
        return guards

    def finish(self, start: Tally | None = None, has_raised: bool = False) -> None:
        """At the end of a run that began when the tally was `start`. The plan stays in force."""
        self._finder.finish()
        self._loss_code.forget()
        if has_raised:
            return
        outcome, progress = self.status.outcome, self._tuner.progress
        run = self.status.tally.since(start or Tally())
        if outcome and run.steps and not run.applied:
            raise self.journal.stop(f"no step changed the weights. The last time, {outcome.cause}")
        if progress.warmup_left and progress.calibrated:
            announcements.show_plan(self.journal, self.plan, progress, self.config, self._tuner.action_threshold)
        self.journal.save_plan(self.plan)

    def release(self) -> None:
        """From now on the run lasts only while the script holds its optimizer. Its models then keep their regions."""
        self._handlers.release()

    def remove(self, merging: bool = False) -> None:
        """Take everything off the models and out of the process. `start` puts the plan in force again.

        Users merge an adapter after its run, so the wrappers on PEFT's merging stay unless `merging` is set.
        """
        self._calls.remove()
        self._installation.remove(merging)

    # A batch.

    @contextlib.contextmanager
    def computing(self, autocast: bool | None = None, in_fp32: bool = False) -> Iterator[None]:
        """Surrounds passes with the settings that they need, and with the run's autocast turned on or off.

        With `in_fp32` the models compute in fp32. An exception in here undoes the closures that are not checked yet.
        """
        models = self._models
        block: Any = contextlib.nullcontext()
        if in_fp32:
            block = models.trying({}, fast=Policy.FP32)
        elif autocast is not None:
            block = models.autocast() if autocast else models.no_autocast()
        is_outermost = not models.in_pass
        try:
            with models.in_a_pass(), block:
                yield
        except BaseException:
            if is_outermost:
                self._verifier.abandon()
                self._step.abandon()
            raise

    def user_code(
        self, inputs: Any = None, trains: bool = True
    ) -> contextlib.AbstractContextManager[Callable[[], Any]]:
        """Surrounds the user's code for one batch of `inputs`, so that all of it is recorded, and held to the plan.

        If it `trains`, the record goes on until `backward`. The block gives a function to call if none will follow.
        """
        self._end_step_if_given_up()
        return self._loss_code.running(inputs, trains)

    def forward(self, batch: Batch, by_itself: bool = False) -> torch.Tensor:
        """The loss of a closure, which may run several times.

        With `by_itself`, the batch can always be replayed and is checked in its own `backward`. It then gives inputs
        true gradients too, and reduces FSDP's.
        """
        self._end_step_if_given_up()
        step, verifier, context = self._step, self._verifier, self._context
        batch = self._finder.repeatable(verifier.sized(batch), guarded=self._models.is_guarded)
        self._models.restore_regions()
        self._begin_pass()
        if verifier.wants(None, batch.sizes):
            self._finder.dry_run(batch, None, context)
            verifier.verify(batch, None)
            batch = self._calls.without_noise(batch) if verifier.found_zero(None) else batch

        def cure(problem: torch.Tensor | Exception) -> bool:
            if isinstance(problem, torch.Tensor):
                return self._audit.check_coverage(
                    batch, set(map(id, self._gradients.held)), lambda: bool(problem.any())
                )
            return cure_exception(context, batch, problem)

        self._before_real_pass(batch)
        if by_itself or verifier.needs_repeatable(is_first=not step.has_passes):
            step.repeatable = Pass(context, batch, not step.has_passes, is_record=False, by_itself=by_itself)
            loss = step.repeatable.run(cure)
        else:
            loss = differentiable(checked_loss(self._calls.closure(batch)))
        step.closures.add(loss.grad_fn)
        step.sizes, step.inputs = largest([step.sizes, batch.sizes]), batch.inputs
        return loss

    def backward(self, loss: torch.Tensor, scaled: bool = True, **kwargs: Any) -> torch.Tensor | None:
        """Add the gradients of any loss, with the keywords of `Tensor.backward`. Returns it as it was last computed.

        With `scaled`, the gradients keep the loss scale until `check`. Otherwise they are unscaled before this returns.
        Nothing is run again once it has.
        """
        self._end_step_if_given_up()
        self._audit.check_clipping()
        self._closed = None
        step, has_kept_graph, checked = self._step, False, None
        reads_gradients = step.repeatable is not None or (self._scale.scaling and not scaled)
        self._verifier.before_backward(not step.has_passes, reads_gradients)
        self._masters.count_pass(is_first=not step.has_passes)
        if step.comes_from_closures(loss):
            self._verifier.after_forward()
            step.backward(loss, **kwargs)
        else:
            has_kept_graph = self._recorded.backward(step, loss, scaled, kwargs)
        with outside_code():
            if (repeatable := step.repeatable) or (self._scale.scaling and not scaled):
                checked = self._check()
            if repeatable and not repeatable.by_itself:
                # The script may still change the gradients, so the step is decided where a steady one is.
                step.reopen()
            if has_kept_graph and not kwargs.get("retain_graph"):
                self._recorded.free(loss)
            if scaled and self._scale.scaling:
                self._gradients.rescale(self._scale.get_scale())
                if self._tuner.progress.warmup_left and not step.is_of_closures:
                    self._audit.note_scaled_gradients()
        return checked

    def call(self, call: GuardedCall) -> Any:
        """Make a call that has come to a protected model's guard. One of a new kind is compared with fp32 first."""
        return self._calls.handle(call, protects=True)

    def infer(self, run: Callable[[], Any], probe: Batch | None = None, stored_from: nn.Module | None = None) -> Any:
        """The outputs of `run`, from a repeat under a wider plan if they overflowed. All ranks call this together.

        `probe` is a cheaper pass through the same modules, to profile in its place. `stored_from` is the model that
        `run` calls, if a later loss uses the outputs.
        """
        if not self._models.in_force:
            self.start(training=False)
        return self._calls.infer(run, probe or Batch(run), stored_from)

    # A step.

    def check(self, are_final: bool = False) -> None:
        """Unscale the gradients, and decide whether to apply the step. This is the one host sync."""
        self._loss_code.stop()
        if self._step.has_passes or self._gradients.exist:
            self._check(are_final)

    def update(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step `optimizer`, with any closure, unless the step is skipped. All optimizers follow one verdict."""
        if closure := next(filter(callable, (*args, *kwargs.values())), None):
            return self._update_through(optimizer, closure, {k: v for k, v in kwargs.items() if v is not closure})
        self._loss_code.stop()
        is_new = self.add_optimizer(optimizer)
        step = self._closed if self._closed and optimizer not in self._closed.updated else self._step
        if not step.is_checked:
            self._check(are_final=True)
        elif is_new:
            step.reopen()
            step.check(together=True, are_final=True)
        # They may carry the loss scale again, after an early check.
        self._gradients.rescale(1.0)
        step.updated.append(optimizer)
        self._loss_code.forget(weights_in(optimizer) if len(self._gradients.optimizers) > 1 else None)
        # A fused optimizer could skip by itself, but nobody would learn of it and the scheduler would move.
        if not step.applies() and (self._gradients.exist or not step.nothing_failed):
            return self._gradients.skip(optimizer)
        no_autocast = self._models.no_autocast() if self._models.in_pass else contextlib.nullcontext()
        # An autocast block around the whole loop would go on with its casts of the old weights.
        torch.clear_autocast_cache()
        with no_autocast, self._masters.updating(optimizer):
            return optimizer.step(*args, **kwargs)

    def close_step(self, clear: bool = False) -> Outcome | None:
        """End the step that `update` has decided, and with `clear` drop its gradients.

        For the further optimizers of that step, this does nothing.
        """
        step, status, progress, journal = self._step, self.status, self._tuner.progress, self.journal
        if not step.updated:
            return status.outcome
        if clear:
            self._gradients.clear()
        was_verified = self._verifier.is_measured
        # A scale that was fitted to an outlier would let the next batch underflow.
        has_doubtful_scale = bool(progress.warmup_left) and self._scale.is_pushed_down
        outcome = step.outcome(self._verifier.close_step(step.loss, step.applies()))
        outcome = status.outcome = dataclasses.replace(outcome, update_error=self._masters.close_step())
        self._closed, self._step = step, Step(self._context, self._verifier)
        self._step.is_of_closures = step.is_of_closures
        status._step, status.tally = self._step, status.tally.with_step(outcome)
        journal.record_step(outcome, self._scale.get_scale())
        if measured := self._stopwatch.lap(steady=outcome.applied and not (was_verified or outcome.replayed)):
            self._tuner.note(measured=measured)
            if self._stopwatch.steady_steps == ANNOUNCED_AT:
                journal.note("measured", f"{measured}.")
                journal.save_plan(self.plan)
        progress.count(outcome)
        progress.passed_audit = self._audit.coverage_is_known and not self._audit.repairs
        if step.leaves_doubt or has_doubtful_scale:
            progress.doubt()
        self._finder.count_step()
        self._installation.after_step(step.updated)
        if outcome.applied:
            self._scale.count_good_step()
        if progress.has_failed(self.config.max_consecutive_skips):
            count, progress.consecutive_skips = progress.consecutive_skips, 0
            raise journal.stop(
                f"{count} steps in a row have failed (max_consecutive_skips), so the run stops here with its "
                f"weights intact. The last time, {outcome.cause}"
            )
        self.state.count_from(progress.steps)
        return outcome

    def _update_through(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any], kwargs: Any) -> Any:
        """Each evaluation is checked before the optimizer sees it. Only the first can cost the step: a line search
        has its own way with a trial point that fails."""
        self.add_optimizer(optimizer)
        step, evaluations = self._step, 0

        def checked() -> Any:
            nonlocal evaluations
            loss, evaluations = closure(), evaluations + 1
            self.check(are_final=True)
            self._gradients.rescale(1.0)
            self._loss_code.forget()
            restart_clock()
            if evaluations == 1 and not (step.applies() or step.nothing_failed):
                raise _SkippedStep
            return loss

        try:
            with self._masters.updating(optimizer) as restart_clock:
                return optimizer.step(closure=checked, **kwargs)
        except _SkippedStep:
            return self._gradients.skip(optimizer)
        finally:
            if step.is_checked:
                step.updated.append(optimizer)

    def _before_engine(self, loss: torch.Tensor) -> tuple[Step, torch.Tensor]:
        step = self._step
        self._verifier.before_backward(is_first=not step.has_passes)
        if not step.comes_from_closures(loss):
            return step, self._recorded.for_engine(step, loss)
        self._verifier.after_forward()
        return step, loss

    def _after_engine(self, has_applied: bool) -> None:
        self._loss_code.forget()
        # Only a check against fp32 could have told, since the gradients are gone.
        self._audit.coverage_is_known = True
        with outside_code():
            self._step.follow_engine(has_applied)
        self._step.updated += self._gradients.optimizers
        self.close_step()

    def _end_step_if_given_up(self) -> None:
        """A script may see for itself that the gradients are not finite, and drop them without calling `step`."""
        if self._step.failed_on_all_ranks and not self._step.updated and self._gradients.are_zero():
            self._step.updated += self._gradients.optimizers
            self.close_step()

    def _begin_call(self, batch: Batch) -> None:
        self._end_step_if_given_up()
        self._begin_pass()
        self._before_real_pass(batch)

    def _begin_pass(self) -> None:
        self._installation.before_pass(in_step=self._step.begun, adds_to_gradients=self._step.has_passes)
        self._step.begun = True

    def _before_real_pass(self, batch: Batch) -> None:
        self._verifier.before_forward()
        self._context.prober.snapshots.before_training_pass(batch.run)

    def _note_failure(self, call: CheckedCall) -> None:
        """The loss may not depend on that call, so its backward pass decides."""
        self._step.failed_call = call.cause

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """For a caller that may run the backward pass itself."""
        self._closed = None
        with outside_code():
            self._gradients.rescale(self._scale.get_scale())
        self._step.reopen()
        return loss.float() * self._scale.get_scale()

    def _check(self, are_final: bool = False) -> torch.Tensor | None:
        """All ranks make the step's last check together."""
        repeatable = self._step.repeatable
        self._audit.check_clipping()
        # Trainer gives every rank as many batches, and a library's loss may have collectives of its own.
        is_trainers = repeatable is not None and not (repeatable.is_record or repeatable.by_itself)
        together = are_final or is_trainers or self._context.for_batch().ranks.together
        if self._step.has_passes and together and not self._audit.coverage_is_known:
            self._audit_coverage()
        return self._step.check(together, are_final)

    def _audit_coverage(self) -> None:
        """Check that the loss gives the optimizers' weights a gradient, and run the batch again after a repair."""
        step, repeatable = self._step, self._step.repeatable

        def is_conclusive() -> bool:
            # Each of several optimizers may have its own steps. A script skips a batch with a loss of zero.
            return len(self._gradients.optimizers) == 1 and step.has_no_fault and step.has_nonzero_loss()

        if self._audit.check_coverage(repeatable.batch if repeatable else None, None, is_conclusive) and repeatable:
            with self._models.in_a_pass(), repeatable.keeping_state():
                repeatable.rerun()


class _SkippedStep(Exception):
    pass


def sessions() -> list[Session]:
    """All in this process, from the one that was last at work."""
    return [models.owner for models in registry.runs() if models.owner is not None]


def active_session(certain: bool = True) -> Session | None:
    """The run to which a model belongs that is called outside every run's passes.

    A run is active from when it is set up for training until it finishes or is removed. Of several, the one that was
    last at work counts. To be `certain` that it has not been dropped takes a garbage collection.
    """
    if certain and registry.active() is not None:
        registry.drop_abandoned()
    return getattr(registry.active(), "owner", None)

"""`AutoPrec`, the life of a run: audit, master weights, warm-up, steady state and recovery."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from autoprec.config import ConfigSource, load_config
from autoprec.errors import AutoPrecError
from autoprec.hardware import Hardware
from autoprec.planning.plan import Plan
from autoprec.planning.planner import Planner
from autoprec.planning.policy import Policy
from autoprec.profiling.probe import Batch, Prober
from autoprec.runtime import master
from autoprec.runtime.models import Models
from autoprec.runtime.ranks import Ranks
from autoprec.runtime.regions import RunPrecision
from autoprec.runtime.scaler import LossScaler
from autoprec.runtime.snapshot import Restore, Snapshots
from autoprec.runtime.tensors import HALVES
from autoprec.session import audit, causes, checkpoint, setup
from autoprec.session.forward import Forward, attempt
from autoprec.session.journal import Journal
from autoprec.session.open_loop import OpenLoop
from autoprec.session.run import Run
from autoprec.session.tuner import Progress, Tuner
from autoprec.session.window import Window


@dataclasses.dataclass(frozen=True)
class Host:
    """What a front end brings to the engine."""

    scaler: LossScaler
    other_models: Sequence[nn.Module] = ()
    # Saves state of the front end that computing a loss changes.
    snapshot: Callable[[], Restore] | None = None


class AutoPrec:
    """Mixed precision for a plain PyTorch loop, and the engine behind every front end.

    Without an optimizer it only puts a plan in force, for inference. The public members are those down
    to `remove`; the rest serve autoprec's own front ends.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        config: ConfigSource = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        _host: Host | None = None,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer] if optimizer else []
        if not isinstance(model, nn.Module) or not all(hasattr(one, "param_groups") for one in optimizers):
            raise AutoPrecError("AutoPrec takes a torch module, then its optimizer or None, then the config.")
        self.config = load_config(config)
        self._host = _host or Host(LossScaler(Ranks(setup.device_of(model))))
        self.scaler = self._host.scaler
        ranks = self.scaler.ranks
        self.journal = Journal(ranks.is_first, None if output_dir is None else Path(output_dir))
        self._hardware = Hardware.detect(ranks.device)
        saved = setup.saved_plan(self.config)
        fast = setup.fast_format(self.config, saved, self._hardware, self.journal)

        self.models = Models(model, RunPrecision(ranks.device.type, fast, fp32_outputs=_host is not None))
        for other in self._host.other_models:
            self.models.add(other)
        planner = Planner(self.config.headroom, self._hardware.allows_bf16(self.config.allow_bf16))
        plan = self._settled(saved or Plan(fast, self.models.identity()))
        self._tuner = Tuner(plan, self.config, planner, self.scaler, self.journal)
        if saved is None and fast is not Policy.FP32:
            self.progress.warmup_left = self.config.warmup_steps
        self.progress.profiled = not self.progress.warmup_left

        self.scaler.scaling = Policy.FP16 in (fast, *plan.policies.values())
        self.scaler.set_scale(plan.loss_scale or self.scaler.get_scale())
        for one in optimizers:
            self.scaler.track(one)
        self.scaler.weights, self._most_trainable = [], 0
        self._run = Run(self.config, self._new_prober(), self._tuner, self.scaler, self.journal)
        self.open_loop = OpenLoop(self._run)
        self.scaler.before_step, self.scaler.after_step = self._before_step, self._after_step
        self._window: Window | None = None
        self._checked: list[tuple[int, int]] = []
        self._started = self._reach_checked = self.removed = False
        # The models that the step under way has profiled; None between steps.
        self._warmed: set[object] | None = None
        # torch.compile assumes that backward runs under autocast, which would overflow an fp32 region.
        torch._functorch.config.backward_pass_autocast = "off"
        if _host is None:
            self.prepare(training=bool(optimizers))

    @property
    def plan(self) -> Plan:
        """The plan that is in force."""
        return self._tuner.plan

    def backward(self, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Add the gradients of the loss that `closure` computes, and return that loss, detached.

        The closure may run several times, so it must not fetch data. Afterwards `grad` holds true,
        unscaled gradients. A batch that fails in fp32 too adds nothing, and its loss is NaN.
        """
        if not callable(closure):
            raise AutoPrecError("backward takes a function that computes the loss: `lambda: model(**batch).loss`.")
        if self.removed or not self.scaler.optimizers:
            raise AutoPrecError("this AutoPrec was removed or has no optimizer. Make a new one with an optimizer.")

        def run() -> torch.Tensor:
            with self.models.autocast():
                loss = closure()
            # Inside another autocast block the cached 16-bit weights would stay through backward.
            torch.clear_autocast_cache()
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise AutoPrecError(f"the closure must return the loss as a tensor of one element, not {found}.")
            return loss

        # The closure's variables may change after this call, so each call is checked by itself.
        with self.running(), self.models.no_autocast():
            self.models.reduce_every_backward()
            self.scaler.scale(self.forward(Batch(run))).backward()
            loss = self.settle()
        self._checked = self._gradient_versions()
        return loss

    def step(self, max_grad_norm: float | None = None) -> bool:
        """Clip, update the weights and clear the gradients. False if the step was skipped."""
        weights = [weight for weight in self.scaler.parameters() if weight.grad is not None]
        if self._warmed is None:
            raise AutoPrecError("step() has no gradients to apply. Call backward(closure) first.")
        # A second sync only if the user has changed the gradients since `backward` checked them.
        if self._checked != self._gradient_versions():
            self.scaler.reset_round()
        stepped = bool(weights) and not self.scaler.overflowed()
        self.scaler.decide(skip=not stepped)
        if stepped and max_grad_norm:
            nn.utils.clip_grad_norm_(weights, max_grad_norm)
        for optimizer in self.scaler.optimizers:
            self.scaler.step(optimizer)
        for weight in self.scaler.everything():
            weight.grad = None
        self.scaler.update()
        return stepped

    def state_dict(self) -> dict[str, Any]:
        """The plan, the scaler and the run's progress, as plain values."""
        return checkpoint.pack(self.plan, self.scaler.state_dict(), self.progress)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            plan, scaler, progress = checkpoint.unpack(state)
        except AutoPrecError as error:
            raise AutoPrecError(f"the saved state cannot be used: {error}") from None
        if plan.dtype is not self.plan.dtype:
            raise AutoPrecError(f"the saved state is from a run in {plan.dtype}, and this one is in {self.plan.dtype}.")
        self._tuner.plan, self._tuner.progress = self._settled(plan), progress
        self.scaler.load_state_dict(scaler)
        self.count_from(progress.steps)
        self.models.apply(self.plan.policies)

    def remove(self) -> None:
        """Take the plan off the model. Upcast weights stay in fp32."""
        self.removed = True
        self.models.remove()

    # For front ends.

    @property
    def progress(self) -> Progress:
        return self._tuner.progress

    def add_model(self, model: nn.Module, twin: bool = False) -> None:
        """A further model, a wrapper around one, or with `twin` a copy of the first that shares its plan."""
        self.models.add(model, twin)
        self._started = False

    def prepare(self, training: bool) -> None:
        """Put the plan in force on the models as they are now. For training, upcast the master weights."""
        self.models.scan()
        self.scaler.weights = list(self.models.named_parameters().values())
        if training:
            master.upcast(self.scaler.everything(), self.scaler.optimizers)
        for model in self.models.all:
            master.upcast_statistics(model)
        self._tuner.plan = self._settled(self.plan)
        self._run.prober = self._new_prober()
        self.models.apply(self.plan.policies)
        self._started = self.removed = False

    def audit(self) -> None:
        """The checks that need no batch. Run them before loading optimizer state, as they may add to it."""
        weights = self.models.named_parameters().values()
        trains = any(weight.requires_grad for weight in self.scaler.parameters())
        audit.check_frozen(self.models.roots[0], trains, self.journal)
        for model in self.models.roots if self.scaler.optimizers else ():
            audit.check_optimizers(model, weights, self.scaler.optimizers, self.journal)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds passes. An exception in here undoes the batches that are not settled yet."""
        try:
            with self.models.rehearsal():
                yield
        except BaseException:
            window, self._window = self._window, None
            if window is not None:
                window.abandon()
            raise

    def begin(self, batch: Batch, key: object = None, true_loss: Callable[[], bool] = lambda: True) -> None:
        """Before a training forward pass. Warm-up profiles each step's first batch, for each model `key`."""
        if self._warmed is None:
            self._warmed = set()
            # Another library may have cast the weights, or the user unfrozen some.
            trainable = [weight for weight in self.scaler.everything() if weight.requires_grad]
            if len(trainable) > self._most_trainable or any(weight.dtype in HALVES for weight in trainable):
                self._started, self._most_trainable = False, max(len(trainable), self._most_trainable)
        if not self._started:
            self._start()
        if self.progress.warmup_left and key not in self._warmed:
            prober = self._run.prober
            reference = prober.reference(batch)
            # With several models, one batch need not reach all that trains.
            alone = len(self.models.roots) == 1
            if reference.finite and alone and self._check_reach(batch, reference.without_gradient, true_loss()):
                reference = prober.reference(batch)
            if reference.finite:
                self._tuner.warm_up(prober, batch, reference, true_loss())
                self._warmed.add(key)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The batch's loss, for the caller to scale and differentiate before it calls `settle`."""
        self.begin(batch)
        self._window = self._window or Window(self._run)
        everything = [id(weight) for weight in self._trainable().values()] if not self._reach_checked else []
        return self._window.forward(batch, lambda: self._check_reach(batch, everything))

    @property
    def window(self) -> Window | None:
        return self._window

    def settle(self) -> torch.Tensor:
        """Check the batches since the last call, replay them if need be, and return their loss."""
        window, self._window = self._window, None
        assert window is not None
        loss = window.settle(lambda: not self._reach_checked and self._check_reach(window.first_batch, self._idle()))
        self.scaler.decide(skip=self._run.lacks_gradients())
        return loss

    def differentiate(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """A front end's backward pass. A loss with terms that no replay would have makes the loop an open one."""
        if self._window is not None and self._window.accounts_for(loss):
            self.scaler.scale(loss).backward(**kwargs)
            return
        self._window = None
        if not loss.requires_grad and not self._reach_checked:
            audit.check_reach(self._trainable(), set(map(id, self._trainable().values())), self.journal)
        if self._warmed is None and self.progress.warmup_left:
            self._warmed = {None}
            self.journal.once(
                "audit",
                "no call of a prepared model led to this loss, so nothing is profiled or replayed. Call "
                "model(...) itself, not its forward, a method or a part of it, and prepare the optimizer too.",
                logging.WARNING,
            )
        self.open_loop.backward(loss, **kwargs)

    def guard(self, probe: Batch, together: bool, training: bool = False, first: bool = False) -> Forward:
        """Begin a pass whose outputs go to the user. `first` marks the first call of a further model."""
        if not self.scaler.weights:
            self.prepare(training=False)
        forward = Forward(self._run, probe, together, training)
        if not training and (not self.progress.profiled or (first and self.progress.warmup_left)):
            if broken := causes.broken_weights(self.models):
                raise self.journal.stop(broken)
            forward.profile()
        return forward

    def infer(self, run: Callable[[], Any], probe: Batch | None = None, together: bool = True) -> Any:
        """The outputs of `run`, from a replay under a wider plan if they overflowed."""
        with self.models.rehearsal():
            return self.guard(probe or Batch(run), together).finish(attempt(run), run)

    def trains(self, model: nn.Module) -> bool:
        """False for a frozen teacher. With nothing to train at all, the audit should see the model."""
        return bool(self.scaler.optimizers) and (
            any(weight.requires_grad for weight in model.parameters())
            or not any(weight.requires_grad for weight in self.scaler.everything())
        )

    def count_from(self, steps: int) -> None:
        self.progress.steps, self.journal.step = steps, steps + 1

    def save(self, folder: str | os.PathLike[str]) -> None:
        if self.journal.active:
            checkpoint.write(Path(folder), self.state_dict())

    def resume(self, folder: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint. Without a usable state of autoprec's in it, warm up as a new run does."""
        try:
            state = checkpoint.read(Path(folder))
            if state is not None:
                self.load_state_dict(state)
                self.journal.note("resume", f"resuming after step {self.progress.steps} with the saved plan.")
                return
            problem = "it was written without autoprec."
        except AutoPrecError as error:
            problem = str(error)
        if self.plan.dtype is not Policy.FP32:
            self.progress.warmup_left, self.progress.calibrated = max(self.config.warmup_steps, 1), False
        self.journal.warn(
            "resume",
            f"no plan or loss scale is taken from {folder}: {problem} Its weights and optimizer state are "
            "loaded as usual; the plan is profiled and the loss scale calibrated anew.",
        )

    def finish(self, steps: int, skipped: int) -> None:
        """At the end of a run of `steps` steps."""
        if steps and skipped == steps:
            raise self.journal.stop(f"no step changed the weights. The last time, {self._run.last_cause}")
        if self.progress.warmup_left and self.progress.calibrated:
            self._tuner.show_plan()
        self.journal.save_plan(self.plan)

    def _start(self) -> None:
        self.models.scan()
        self.audit()
        self.prepare(training=True)
        for broken in self.scaler.ranks.gather(causes.broken_weights(self.models)):
            if broken:
                raise self.journal.stop(broken)
        if self.scaler.ranks.size > 1:
            self._tuner.join(self._run.prober)
        self.journal.save_plan(self.plan)
        self._started = True

    def _check_reach(self, batch: Batch, missing: Collection[int], true_loss: bool = True) -> bool:
        """The audit's second half, once: which parameters get no gradient? True if it repaired something."""
        if self._reach_checked:
            return False
        repaired = bool(missing) and audit.reconnect(self._run.prober, batch, missing, self.journal)
        if repaired:
            missing = self._run.prober.reference(batch).without_gradient
        # What a stand-in loss misses says nothing. The first step's real gradients are checked instead.
        if true_loss:
            audit.check_reach(self._trainable(), missing, self.journal)
            self._reach_checked = True
        return repaired

    def _before_step(self) -> None:
        if not self._reach_checked and len(self.scaler.optimizers) == 1 and self._run.cause is None:
            audit.check_reach(self._trainable(), self._idle(), self.journal)
            self._reach_checked = True
        self.open_loop.check()

    def _after_step(self, stepped: bool) -> None:
        warmed, self._warmed = self._warmed, None
        if warmed and self.progress.warmup_left:
            self.progress.warmup_left -= 1
            if not self.progress.warmup_left:
                self._tuner.show_plan()
        self._run.close_step(stepped)

    def _gradient_versions(self) -> list[tuple[int, int]]:
        return [(id(w.grad), w.grad._version) for w in self.scaler.parameters() if w.grad is not None]

    def _trainable(self) -> dict[str, torch.Tensor]:
        held = set(self.scaler.parameters())
        return {name: w for name, w in self.models.named_parameters().items() if w.requires_grad and w in held}

    def _idle(self) -> set[int]:
        weights = list(self._trainable().values())
        found = self.scaler.ranks.gather({index for index, w in enumerate(weights) if w.grad is None})
        return {id(weights[index]) for index in set.intersection(*found)}

    def _settled(self, plan: Plan) -> Plan:
        return setup.settled_plan(plan, self.models, self.config, self._hardware, self.journal)

    def _new_prober(self) -> Prober:
        snapshots = Snapshots(self.models.all, self._host.snapshot)
        return Prober(self.models, snapshots, self.scaler.ranks, self.scaler.everything)

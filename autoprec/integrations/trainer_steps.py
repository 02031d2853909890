"""Trainer's training steps, routed through the engine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.engine import AutoPrec
from autoprec.integrations.calls import CallGuard, guard_generation
from autoprec.profiling.probe import Batch
from autoprec.runtime.patching import replaced
from autoprec.runtime.tensors import copied


class GuardedSteps:
    """Stands in for `training_step` during one run.

    Only `compute_loss` is ever repeated: the rest of a step may generate, as GRPO's does. All batches of
    an optimizer step are checked together, after the last one.
    """

    def __init__(self, trainer: Any, engine: AutoPrec) -> None:
        self._trainer, self._engine, self._step = trainer, engine, trainer.training_step
        self._started = False
        # What Trainer has added to its logged loss for the batches that are not checked yet.
        self._reported: list[torch.Tensor] = []
        self._guard: CallGuard | None = None
        self._open_loop = False
        owners = [cls for cls in type(trainer).__mro__ if "training_step" in vars(cls)]
        self._may_bypass_loss = any(not cls.__module__.startswith(("transformers.", "trl.")) for cls in owners)

    def __call__(self, model: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        trainer, engine = self._trainer, self._engine
        if not self._started:
            self._started = True
            engine.add_model(model)
            engine.scaler.track(trainer.optimizer)
            engine.count_from(trainer.state.global_step)
        # A user's own step may call the model itself. It is then guarded as an open loop is.
        self._guard = CallGuard(model, lambda: engine) if self._may_bypass_loss else None
        guarded = self._guard or contextlib.nullcontext()
        with guarded, guard_generation(model, lambda: engine), intercepting_loss(trainer, self._loss):
            loss: torch.Tensor = self._step(model, *args, **kwargs)
        window = engine.window
        # The step has bypassed `compute_loss`, or added to it.
        if window is None:
            self._open_loop = self._may_bypass_loss = True
        if not trainer.accelerator.sync_gradients:
            if window is not None:
                self._reported.append(loss := loss.nan_to_num(0.0, 0.0, 0.0))
            return loss
        reported, self._reported = self._reported, []
        total = loss if window is None else engine.settle()
        trainer._count_step(skipped=window is not None and not window.has_batches)
        if window is None or not window.replayed:
            return loss
        return total.nan_to_num(0.0, math.inf, -math.inf).to(loss.device) - sum(reported)

    def _loss(self, batch: Batch) -> Any:
        if self._open_loop or not torch.is_grad_enabled():
            return batch.run()
        self._may_bypass_loss = False
        if self._guard is not None:
            self._guard.remove()
        return self._engine.forward(batch)


@contextlib.contextmanager
def intercepting_loss(trainer: Any, handle: Callable[[Batch], Any]) -> Iterator[None]:
    """Each call of `compute_loss` goes to `handle`, as a batch that can be repeated."""
    compute_loss = trainer.compute_loss

    def intercept(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer._computing_loss:
            return compute_loss(model, inputs, *args, **kwargs)
        outputs: list[Any] = []

        def compute() -> Any:
            with replaced(trainer, "_computing_loss", True):
                # A copy, as `compute_loss` may pop the labels, or change a tensor in place.
                result = compute_loss(model, copied(inputs), *args, **kwargs)
            if not (isinstance(result, tuple) and torch.is_grad_enabled()):
                return result
            outputs[:] = result[1:]
            return result[0]

        loss = handle(Batch(compute, inputs=inputs if isinstance(inputs, Mapping) else {}))
        # The closure lives until the step is checked, and should not keep the outputs alive.
        extra, outputs[:] = tuple(outputs), []
        return (loss, *extra) if extra else loss

    with replaced(trainer, "compute_loss", intercept):
        yield

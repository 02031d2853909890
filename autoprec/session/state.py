"""`RunState`: what a checkpoint keeps of a run, and going on from it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn

from autoprec.core.plan.policy import Policy
from autoprec.core.trees import unwrap
from autoprec.errors import AutoPrecError
from autoprec.persistence import plan_saving, state
from autoprec.precision.tuning.audit import Audit
from autoprec.precision.tuning.context import Context
from autoprec.session.installation import Installation

Folder = str | os.PathLike[str]


class RunState:
    """The plan, the loss scale and the run's progress."""

    def __init__(self, context: Context, installation: Installation, audit: Audit) -> None:
        self._context, self._installation, self._audit = context, installation, audit

    def as_dict(self) -> dict[str, Any]:
        context = self._context
        return state.pack(context.tuner.plan, context.scale.state_dict(), context.progress)

    def save(self, folder: Folder) -> None:
        if self._context.journal.active:
            state.write(Path(folder), self.as_dict())

    def save_plan(self, folder: Folder, model: nn.Module) -> None:
        """Beside a model that was saved without its `save_pretrained`."""
        models, model = self._context.models, unwrap(model)
        if models.in_force and model in models.names:
            plan_saving.save_beside(folder, self._context.tuner.plan, model, models.names[model])

    def has_extra_bits(self, folder: Path) -> bool:
        """Whether the checkpoint there is that of a run whose trained weights were in 16 bits."""
        try:
            plan, _, _ = state.unpack(state.read(folder), self._context.tuner.plan.dtype)
        except AutoPrecError:
            return False
        return any(one.weight is not Policy.FP32 for one in plan.storage)

    def resume(self, source: Any, strict: bool = False) -> None:
        """Go on from a checkpoint.

        Args:
            source: Its folder as a `Path`, or the dict in it.
            strict: Whether a state that cannot be used raises. Otherwise the run warms up as a new one does.
        """
        context, tuner = self._context, self._context.tuner
        try:
            saved = state.read(source) if isinstance(source, Path) else source
            plan, scale, progress = state.unpack(saved, tuner.plan.dtype)
            self._installation.place(plan)
        except AutoPrecError as error:
            if strict:
                raise
            return self._warm_up_anew(source, error)
        self._installation.apply()
        tuner.progress, context.scale.scaling = progress, tuner.plan.needs_scale and not progress.unscaled
        context.scale.load_state_dict(scale)
        # The audit would have FSDP reduce each batch of a step, which rounds otherwise than the run did.
        self._audit.coverage_is_known |= progress.passed_audit and context.models.backend.shards_gradients
        self.count_from(progress.steps)
        if not strict:
            context.journal.once("resume", f"resuming after step {progress.steps} with the saved plan.")

    def count_from(self, steps: int) -> None:
        """Number the next step as the front end does, which has counted `steps`."""
        self._context.progress.renumber(steps)
        self._context.journal.step = steps + 1

    def _warm_up_anew(self, source: Any, error: AutoPrecError) -> None:
        context, progress = self._context, self._context.progress
        if context.tuner.plan.dtype is not Policy.FP32:
            progress.warmup_left, progress.calibrated = max(context.config.most_warmup_steps, 1), False
        context.journal.warn(
            "resume",
            f"no plan or loss scale is taken from {source if isinstance(source, Path) else 'the checkpoint'}: {error} "
            "Its weights and optimizer state are loaded as usual; the plan is profiled and the loss scale "
            "calibrated anew.",
        )

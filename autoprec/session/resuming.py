"""Going on from a checkpoint's state, or warming up anew where that cannot be used."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from autoprec.errors import AutoPrecError
from autoprec.planning.policy import Policy
from autoprec.session.installation import Installation
from autoprec.storage import state
from autoprec.tuning.context import Context


def resume(context: Context, installation: Installation, source: Any, strict: bool) -> None:
    """See `Session.resume`."""
    tuner = context.tuner
    try:
        saved = state.read(source) if isinstance(source, Path) else source
        plan, scale, progress = state.unpack(saved, tuner.plan.dtype)
        installation.place(plan)
    except AutoPrecError as error:
        if strict:
            raise
        return _warm_up_anew(context, source, error)
    installation.apply()
    tuner.progress, context.scale.scaling = progress, tuner.plan.needs_scale and not progress.unscaled
    context.scale.load_state_dict(scale)
    count_from(context, progress.steps)
    if not strict:
        context.journal.once("resume", f"resuming after step {progress.steps} with the saved plan.")


def count_from(context: Context, steps: int) -> None:
    context.progress.renumber(steps)
    context.journal.step = steps + 1


def _warm_up_anew(context: Context, source: Any, error: AutoPrecError) -> None:
    if context.tuner.plan.dtype is not Policy.FP32:
        context.progress.warmup_left, context.progress.calibrated = max(context.config.most_warmup_steps, 1), False
    context.journal.warn(
        "resume",
        f"no plan or loss scale is taken from {source if isinstance(source, Path) else 'the checkpoint'}: {error} "
        "Its weights and optimizer state are loaded as usual; the plan is profiled and the loss scale "
        "calibrated anew.",
    )
